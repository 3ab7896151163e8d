"""MatMul and Gemm."""

from math import prod

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import BFLOAT16, FLOAT16, FLOAT32, NUMBERS, DType, Shape
from cpu_ep.registry import ALL, Operator
from cpu_ep.shapes.axes import broadcast
from cpu_ep.shapes.matmul import gemm_order, gemm_result, multiplied
from cpu_ep.traits import MATMUL
from cpu_ep.type_rules import Typed, with_last

from ...lowering.formula import Formula
from ...lowering.in_place import behind_copy, split_batch
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.tensor import Tensor
from ..elementwise.elementwise import RELU
from ..elementwise.map_generator import Map
from .gemm import Gemm

BY_OUTPUT = (1, 0)  # a weight stored [n, k] is what tensor cores read best, and an odd n misaligns no row


def _stacked(recorder: Recorder, x: Tensor, batch: Shape) -> Tensor:
    """x's matrices along one batch axis. If that takes a copy, they keep their orientation, so it is a plain one."""
    rows, columns = x.shape[-2:]
    x = x.broadcast_to((*batch, rows, columns))
    if x.strides[-2] == 1 and x.strides[-1] != 1:
        swapped = x.permute([*range(len(batch)), x.ndim - 1, x.ndim - 2])
        return recorder.reshape(swapped, (prod(batch), columns, rows)).permute((0, 2, 1))
    return recorder.reshape(x, (prod(batch), rows, columns))


def _with_shared_axes_as_rows(
    recorder: Recorder, multiply: Gemm, a: Tensor, b: Tensor, batch: Shape, result: DType
) -> Tensor | None:
    """Batch axes along which b repeats join a's rows, if a can be read so in place. b is then not copied."""
    a, b = (x.broadcast_to((*batch, *x.shape[-2:])) for x in (a, b))
    shared = [axis for axis, extent in enumerate(batch) if not b.strides[axis] and extent != 1]
    own = [axis for axis in range(len(batch)) if axis not in shared]
    count, order = prod(batch[axis] for axis in own), [*own, *shared, a.ndim - 2, a.ndim - 1]
    if not shared or count == 1 or not a.size:
        return None
    turned = a.permute(order)
    if not (left := turned.try_reshape((count, prod(turned.shape[len(own) : -1]), a.shape[-1]))):
        return None
    kept = [*own, b.ndim - 2, b.ndim - 1]
    right = b.view(tuple(b.shape[axis] for axis in kept), tuple(b.strides[axis] for axis in kept))
    y = recorder.empty((*turned.shape[:-1], b.shape[-1]), result)
    multiply(recorder, y.view((*left.shape[:2], b.shape[-1])), left, _stacked(recorder, right, right.shape[:-2]))
    return y.unpermute(order)


def _unfolded(recorder: Recorder, a: Tensor, b: Tensor, batch: Shape) -> tuple[Tensor, Tensor, Shape]:
    """With the batch taken apart again, if b is a copy that only repeats its matrices, as a Tile's is."""
    if b.buffer.copy_of is None or (split := split_batch(b.broadcast_to((*batch, *b.shape[-2:])))) is None:
        return a, b, batch
    a, b = (
        behind_copy(recorder.reshape(x.broadcast_to((*batch, *x.shape[-2:])), split + x.shape[-2:])) for x in (a, b)
    )
    return a, b, split


def batched_matmul(recorder: Recorder, multiply: Gemm, a: Tensor, b: Tensor, result: DType) -> Tensor:
    """With MatMul's broadcasting."""
    y = recorder.empty(multiplied(a.shape, b.shape), result)
    if a.ndim == 1:
        a = a.broadcast_to((1, *a.shape))
    if b.ndim == 1:
        b = b.view((*b.shape, 1), (*b.strides, 1))
    if prod(b.shape[:-2]) == 1:  # a weight: one large product is faster than a batch of small ones
        a = recorder.reshape(a, (1, prod(a.shape[:-1]), a.shape[-1]))
        b = b.view((1, *b.shape[-2:]), (0, *b.strides[-2:]))
    else:
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        if y.size and (
            folded := _with_shared_axes_as_rows(recorder, multiply, *_unfolded(recorder, a, b, batch), result)
        ):
            return recorder.reshape(folded, y.shape)
        a, b = _stacked(recorder, a, batch), _stacked(recorder, b, batch)
    multiply(recorder, y.view((*a.shape[:2], b.shape[2])), a, b)
    return y


@lowering("MatMul", since=1, dtypes=NUMBERS)
def matmul(node: NodeInfo) -> Lower:
    multiply = Gemm(node)
    if node.input_ranks[1] == 2:
        node.store_as(1, BY_OUTPUT)
    return lambda recorder, a, b: batched_matmul(recorder, multiply, a, b, a.dtype)


def _fused_type(x: ir.Value, weight: ir.Value, *addends: ir.Value | None) -> Typed:
    return x.dtype, with_last(x.shape, weight.shape[1] if weight.shape else None)


@lowering(
    "FusedMatMul",
    since=1,
    domain=OWN,
    dtypes=frozenset({FLOAT32, FLOAT16, BFLOAT16}),
    operator=Operator(traits=MATMUL, data=ALL, infer=_fused_type),
)
def fused_matmul(node: NodeInfo, *, activation: str) -> Lower:
    """activation(x weight + bias), for a matrix and a vector. One with no activation may add a residual."""
    fusing, plain, node.drops_nans = Gemm(node, activation), Gemm(node), activation == "relu"
    relu = Map.of(node, Formula(RELU), [node.dtype], node.dtype) if node.drops_nans else None
    add = Map.of(node, Formula("x0 + x1"), [node.dtype] * 2, node.dtype) if node.has_input(3) else None
    node.store_as(1, BY_OUTPUT)

    def lower(
        recorder: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        shape = multiplied(x.shape, weight.shape)
        rows, (depth, columns) = prod(shape[:-1]), weight.shape
        y = recorder.empty((1, rows, columns), x.dtype)
        addend = bias and bias.view(y.shape, (0, 0, 1))
        factors = recorder.reshape(x, (1, rows, depth)), weight.view((1, depth, columns), (0, *weight.strides))
        if relu and recorder.keeps_nans:
            plain(recorder, y, *factors, addend)
            return relu(recorder, y.view(shape))
        if residual and y.size and residual.shape == shape and residual.is_dense:
            plain(recorder, y, *factors, residual.view(y.shape), bias=bias and bias.view((columns,)))
            return y.view(shape)
        fusing(recorder, y, *factors, addend)
        return add(recorder, y.view(shape), residual) if add and residual else y.view(shape)

    return lower


@lowering("Gemm", since=7, dtypes=NUMBERS)
def gemm(node: NodeInfo, *, alpha: float, beta: float, transA: int, transB: int) -> Lower:
    multiply = Gemm(node)

    def lower(recorder: Recorder, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        a, b = a.permute(gemm_order(a.ndim, transA)), b.permute(gemm_order(b.ndim, transB))
        shape = gemm_result(a.shape, b.shape, c.shape if c else None)
        y = recorder.empty((1, prod(shape[:-1]), shape[-1]), a.dtype)
        addend = recorder.reshape(c.broadcast_to(shape), y.shape) if c and beta else None
        multiply(
            recorder,
            y,
            recorder.reshape(a, (*y.shape[:2], b.shape[0])),
            b.broadcast_to((1, *b.shape)),
            addend,
            alpha,
            beta,
        )
        return y.view(shape)

    return lower
