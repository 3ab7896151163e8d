"""Batched matmuls, for MatMul, Gemm and Conv: the device's library, with matmul.cu behind it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Self

from cpu_ep.dtypes import FLOAT64, FLOATS, INT8, INT32, DType
from cpu_ep.shapes.axes import Span
from cpu_ep.shapes.size import ceil_div, smallest

from ...device.protocol import ACTIVATIONS, Matmul, Matrix
from ...lowering.recorder import Recorder
from ...lowering.registry import NodeInfo
from ...lowering.steps import Fallback, Launch, LibraryCall, Operand, Output
from ...lowering.structs import struct
from ...lowering.tensor import Tensor

_TILE, _SIDE = 64, 16
_MOST_INTEGER_ROWS = 1 << 16  # NVIDIA's release notes: more may be refused
_UNREAD = Matrix(transposed=False, leading=0, batch_stride=0, alignment=0)  # an operand with no elements


@struct("matmul.cu")
class _Strides:
    batch: int
    row: int
    column: int

    @classmethod
    def of(cls, x: Matrix) -> Self:
        row, column = (1, x.leading) if x.transposed else (x.leading, 1)
        return cls(batch=x.batch_stride, row=row, column=column)


@struct("matmul.cu")
class _Problem:
    m: int
    n: int
    k: int
    activation: int
    y: _Strides
    a: _Strides
    b: _Strides
    c: _Strides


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


def _readable(recorder: Recorder, x: Tensor, row_major: bool = False) -> tuple[Tensor, Matrix]:
    matrix = describe_matrix(x)
    if matrix is None or (row_major and matrix.transposed):
        x = recorder.dense(x)
        matrix = describe_matrix(x)
        assert matrix is not None
    return x, matrix


def _for_tensor_cores(recorder: Recorder, x: Tensor) -> Tensor:
    """Both operands of an int8 matmul must be contiguous along the axis that is summed."""
    return x if x.strides[2] == 1 and x.has_aligned_rows else recorder.dense(x)


def _writing_to(
    matmul: Matmul, operands: Sequence[Tensor | None], fallback: Fallback, to: Tensor
) -> LibraryCall | None:
    """The library's fast kernels need aligned rows."""
    if (matrix := describe_matrix(to)) is None or matrix.transposed or not to.has_aligned_rows:
        return None
    return LibraryCall(matmul._replace(y=matrix), (to, *operands[1:]), fallback)


class Gemm:
    def __init__(self, node: NodeInfo, activation: str = "", integers: DType | None = None) -> None:
        """With `integers`, the operands have that type and the result is int32."""
        self._activation = activation
        self._module = node.module("matmul.cu", T=integers or node.dtype, Out=INT32 if integers else node.dtype)
        self._tf32 = node.multiplies_in_tf32

    def __call__(
        self,
        recorder: Recorder,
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
        (batch, m, _), (_, k, n) = y.shape, b.shape
        if y.dtype != a.dtype == INT8 and k:
            a, b = _for_tensor_cores(recorder, a), _for_tensor_cores(recorder, b.permute((0, 2, 1))).permute((0, 2, 1))
            if m > _MOST_INTEGER_ROWS:
                for number in range(ceil_div(m, _MOST_INTEGER_ROWS)):
                    first = number * _MOST_INTEGER_ROWS
                    rows = Span(first, smallest(m - first, _MOST_INTEGER_ROWS))
                    self(recorder, y.take(1, rows), a.take(1, rows), b)
                return
        has_epilogues = y.dtype in FLOATS and y.dtype != FLOAT64
        if c and not bias and has_epilogues and beta == 1 and batch == 1 and (m == 1 or c.strides[1] == 0):
            bias, c = c.view((n,), c.strides[2:]), None
        bias = bias and recorder.dense(bias)
        (a, a_matrix), (b, b_matrix) = (_readable(recorder, x) if k else (x, _UNREAD) for x in (a, b))
        _, y_matrix = _readable(recorder, y)
        # c is never broadcast: the library can be wrong when a leading dimension is 0.
        c, c_matrix = _readable(recorder, c, row_major=True) if c else (None, None)
        matmul = Matmul(
            a.dtype, batch, m, n, k, y_matrix, a_matrix, b_matrix, c_matrix,
            bias.alignment if bias else 0, alpha, beta, self._tf32, self._activation,
        )  # fmt: skip
        operands = (y, a, b, c, bias)
        if k and matmul.result_type == y.dtype:
            call = LibraryCall(matmul, operands, self._own_kernel)
            call.output = Output(y, functools.partial(_writing_to, matmul, operands, self._own_kernel))
            recorder.add(call)
        else:
            recorder.add(self._own_kernel(matmul, operands))

    def _own_kernel(self, matmul: Matmul, operands: Sequence[Operand]) -> Launch:
        y, a, b, c = map(_Strides.of, (matmul.y, matmul.a, matmul.b, matmul.c or matmul.y))
        problem = _Problem(
            m=matmul.m, n=matmul.n, k=matmul.k, activation=ACTIVATIONS.index(self._activation), y=y, a=a, b=b, c=c
        )
        scales = float(matmul.alpha), float(matmul.beta if matmul.c else 0)
        tiles = matmul.batch * ceil_div(matmul.m, _TILE) * ceil_div(matmul.n, _TILE)
        return Launch(self._module, "matmul", (*operands, problem, *scales), (tiles,), (_SIDE, _SIDE))
