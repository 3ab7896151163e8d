"""Softmax and the normalisations."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import FLOAT32, FLOATS, DType
from cpu_ep.registry import Operator
from cpu_ep.shapes.axes import broadcast, flattened, normal_axis
from cpu_ep.type_rules import Dims, Typed, broadcast_dims
from partitioner.fusion.chain import Input, Step
from partitioner.fusion.norm_stages import CARRIED, FIRST_OPERAND, Arithmetic, Measure, Stage, affine
from partitioner.fusion.norms import NORM_NAMES

from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, Unsupported, lowering
from ...lowering.steps import by_lanes
from ...lowering.tensor import Tensor
from ..common.rows import lanes_of, row_geometry
from .norm_generator import Norm, shape_of
from .stages import stored_types


def _register_softmax(op_type: str, logarithm: bool) -> None:
    def over_rows(node: NodeInfo) -> Callable[[Recorder, Tensor, list[int], int], Tensor]:
        result = node.result_type  # under precision float16, it need not be the input's
        module = node.module("softmax.cu", f"constexpr bool LOGARITHM = {int(logarithm)};\n", T=node.dtype, Out=result)

        def lower(recorder: Recorder, x: Tensor, order: list[int], width: int) -> Tensor:
            """With x's axes in `order`, each run of `width` elements is a row."""
            x = recorder.dense(x.permute(order))
            y = recorder.empty(x.shape, result)
            if y.size:
                rows, lanes = y.size // width, lanes_of(x, width)
                recorder.launch(
                    module, by_lanes("softmax", lanes), (y, x, rows, width), *row_geometry(rows, width, lanes)
                )
            return y.unpermute(order)

        return lower

    @lowering(op_type, since=13, dtypes=FLOATS)
    def along_axis(node: NodeInfo, *, axis: int) -> Lower:
        rows = over_rows(node)

        def lower(recorder: Recorder, x: Tensor) -> Tensor:
            along = normal_axis(axis, x.ndim)
            return rows(recorder, x, x.memory_order(last=along), x.shape[along])

        return lower

    @lowering(op_type, since=1, dtypes=FLOATS)
    def flattening(node: NodeInfo, *, axis: int) -> Lower:
        """Before opset 13, all dimensions from `axis` onwards form one row."""
        rows = over_rows(node)
        return lambda recorder, x: rows(recorder, x, list(range(x.ndim)), flattened(x.shape, axis)[1])


_register_softmax("Softmax", logarithm=False)
_register_softmax("LogSoftmax", logarithm=True)


def _norm_of_sum(
    node: NodeInfo, lookups: Sequence[str], parameters: Sequence[DType | None], summed: DType | None, centred: bool,
    epsilon: float, **options: Any,
) -> Norm:  # fmt: skip
    """Its operands are the terms, and then the scale and the bias if they are there."""
    present = [dtype for dtype in parameters if dtype]
    types = [*filter(None, node.input_types[: 2 * len(lookups) : 2]), *present]
    inputs = (Input(FIRST_OPERAND + n) for n in range(len(types)))
    total = Step(Arithmetic.SUM, [next(inputs) for _ in lookups], FLOAT32)
    scale, bias = (next(inputs) if dtype else None for dtype in parameters)
    stages = [
        Stage([total], summed, Measure.VARIANCE if centred else Measure.MEAN_SQUARE, epsilon),
        Stage([affine(CARRIED, scale, bias, node.result_type)], node.result_type),
    ]
    return Norm(node, stages, types, [*lookups, *[""] * len(present)], **options)


def _plain_norm(node: NodeInfo, centred: bool, axis: int, epsilon: float) -> Lower:
    statistics = node.output_types[1:]
    if any(dtype is not None and dtype != FLOAT32 for dtype in statistics):
        raise Unsupported("gives the mean and deviation in float32 only")
    parameters = [*node.input_types[1:], None][:2]
    norm = _norm_of_sum(node, [""], parameters, None, centred, epsilon, axis=axis, statistics=len(statistics))
    return lambda recorder, *inputs: norm(recorder, [(x.broadcast_to(inputs[0].shape), None) for x in inputs if x])


@lowering("LayerNormalization", since=17, dtypes=FLOATS)
def layer_norm(node: NodeInfo, *, axis: int, epsilon: float, stash_type: int) -> Lower:
    return _plain_norm(node, True, axis, epsilon)


@lowering("RMSNormalization", since=23, dtypes=FLOATS)
def rms_norm(node: NodeInfo, *, axis: int, epsilon: float, stash_type: int) -> Lower:
    return _plain_norm(node, False, axis, epsilon)


def _norm_types(*inputs: ir.Value | None, to: Sequence[ir.DataType]) -> list[Typed]:
    """The results' types are free, since Casts are fused too."""
    shapes: list[Dims] = []
    for term, indices in zip(inputs[:-2:2], inputs[1:-2:2]):
        assert term is not None
        if indices is None:
            shapes.append(term.shape)
        else:
            shapes.append(None if indices.shape is None or not term.shape else [*indices.shape, term.shape[1]])
    return [*((each, broadcast_dims(*shapes)) for each in to), (ir.DataType.FLOAT, [None, 2])]


def fused_norm(
    node: NodeInfo, *, centred: bool, axis: int, epsilon: float, lookups: Sequence[str], to: object,
    reports: bool = False,
) -> Lower:  # fmt: skip
    """The inputs are each term with its indices, if any, and then the scale and the bias. Output 1 is the sum.

    If it `reports`, a last output has the ranges of the result, for dynamic quantisation.
    """
    summed = node.output_types[1] if len(node.output_types) - reports > 1 else None
    norm = _norm_of_sum(node, lookups, node.input_types[-2:], summed, centred, epsilon, axis=axis, reports=reports)

    def lower(recorder: Recorder, *inputs: Any) -> list[Tensor]:
        terms, parameters = list(zip(inputs[:-2:2], inputs[1:-2:2])), list(filter(None, inputs[-2:]))
        shape = broadcast(*map(shape_of, terms))
        # As a Mul and an Add, they may widen a row of one element. Repeating it changes neither of its moments.
        if 1 not in shape[normal_axis(axis, len(shape)) :]:
            parameters = [x.broadcast_to(shape) for x in parameters]
        results = norm(recorder, [*terms, *[(x, None) for x in parameters]])
        return [results[1], results[0], *results[2:]] if summed else results

    return lower


for _name in NORM_NAMES:
    lowering(_name, since=1, domain=OWN, dtypes=FLOATS, operator=Operator(infer=_norm_types))(fused_norm)


@lowering("FusedNormalization", since=1, domain=OWN, operator=Operator(infer=stored_types))
def staged_norm(node: NodeInfo, *, stages: Sequence[Stage], lookups: Sequence[str]) -> Lower:
    """Over the last axis. The inputs are each operand with its indices, if any. The outputs are the stored stages."""
    shapes = [None if lookup else node.dims(2 * n) for n, lookup in enumerate(lookups)]
    singles = [n for n, dims in enumerate(shapes) if dims is not None and dims[-1:] in ((), (1,))]
    norm = Norm(node, stages, list(filter(None, node.input_types[::2])), lookups, singles=singles)
    return lambda recorder, *inputs: norm(recorder, list(zip_longest(inputs[::2], inputs[1::2])))
