"""Batched matrix products, for MatMul, Gemm and Conv: the device's library, with kernels/matmul.cu behind it."""

from __future__ import annotations

from cpu_ep.dtypes import FLOAT64, FLOATS, INT8, INT32, DType

from ..device.protocol import ACTIVATIONS, Matrix, Product
from ..lowering.recorder import Recorder
from ..lowering.steps import Launch, LibraryProduct
from ..lowering.strides import ceil_div, words
from ..lowering.tensor import Tensor
from .registry import Site

_TILE, _SIDE = 64, 16
_MOST_INTEGER_ROWS = 1 << 16  # NVIDIA's release notes: more may be refused


def describe_matrix(x: Tensor) -> Matrix | None:
    """None if a library cannot read x, [batch, rows, columns], in place."""
    (batch, rows, columns), (batch_stride, row_stride, column_stride) = x.shape, x.strides
    if batch == 1:
        batch_stride = 0
    if batch_stride >= 0:
        if (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1):
            return Matrix(False, row_stride if rows > 1 else columns, batch_stride, x.alignment)
        if (row_stride == 1 or rows == 1) and column_stride >= rows:
            return Matrix(True, column_stride, batch_stride, x.alignment)
    return None


def _readable(plan: Recorder, x: Tensor, row_major: bool = False) -> tuple[Tensor, Matrix]:
    matrix = describe_matrix(x)
    if matrix is None or (row_major and matrix.transposed):
        x = plan.dense(x)
        matrix = describe_matrix(x)
        assert matrix is not None
    return x, matrix


def _for_tensor_cores(plan: Recorder, x: Tensor) -> Tensor:
    """Both operands of an int8 product must be contiguous along the axis that is summed."""
    return x if x.strides[2] == 1 and x.has_aligned_rows else plan.dense(x)


class Multiplier:
    def __init__(self, site: Site, activation: str = "", integers: DType | None = None) -> None:
        """With `integers`, the operands have that type and the result is int32."""
        self._activation = activation
        self._module = site.module("matmul.cu", T=integers or site.dtype, Out=INT32 if integers else site.dtype)
        self._tf32 = site.multiplies_in_tf32

    def __call__(
        self,
        plan: Recorder,
        y: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        bias: Tensor | None = None,
    ) -> None:
        """y = activation(alpha * a b + beta * c + bias). Matrices are [batch, rows, columns]; y is row-major."""
        if not y.size:
            return
        (batch, m, n), k = y.shape, a.shape[2]
        if y.dtype != a.dtype == INT8 and k:
            a, b = _for_tensor_cores(plan, a), _for_tensor_cores(plan, b.permute((0, 2, 1))).permute((0, 2, 1))
            if m > _MOST_INTEGER_ROWS:
                for first in range(0, m, _MOST_INTEGER_ROWS):
                    rows = range(m)[first : first + _MOST_INTEGER_ROWS]
                    self(plan, y.take(1, rows), a.take(1, rows), b)
                return
        has_epilogues = y.dtype in FLOATS and y.dtype != FLOAT64
        if c and not bias and has_epilogues and beta == 1 and batch == 1 and (m == 1 or c.strides[1] == 0):
            bias, c = c.view((n,), c.strides[2:]), None
        bias = bias and plan.dense(bias)
        if not k:
            return plan.add(self._own_kernel(y, a, b, c, bias, alpha, beta))
        (a, a_matrix), (b, b_matrix), (_, y_matrix) = _readable(plan, a), _readable(plan, b), _readable(plan, y)
        # c is never broadcast: the library can be wrong when a leading dimension is 0.
        c, c_matrix = _readable(plan, c, row_major=True) if c else (None, None)
        product = Product(
            a.dtype, batch, m, n, k, y_matrix, a_matrix, b_matrix, c_matrix,
            bias.alignment if bias else 0, alpha, beta, self._tf32, self._activation,
        )  # fmt: skip
        multiply = plan.libraries.prepare_product(product) if product.result_type == y.dtype else None
        operands = (y, a, b, c, bias)
        plan.add(LibraryProduct(multiply, operands, lambda: self._own_kernel(*operands, alpha, beta)))

    def _own_kernel(
        self, y: Tensor, a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, alpha: float, beta: float
    ) -> Launch:
        batch, m, n = y.shape
        problem = words(
            m, n, a.shape[2], ACTIVATIONS.index(self._activation), *y.strides, *a.strides, *b.strides, *(c or y).strides
        )
        operands = (y, a, b, c, bias, problem, float(alpha), float(beta if c else 0))
        return Launch(
            self._module, "matmul", operands, (batch * ceil_div(m, _TILE) * ceil_div(n, _TILE),), (_SIDE, _SIDE)
        )
