"""The generator of elementwise kernels (elementwise.cu)."""

from __future__ import annotations

from collections.abc import Sequence

from cpu_ep.dtypes import INT64, DType, Shape
from cpu_ep.shapes.axes import broadcast, same_shape
from cpu_ep.shapes.size import ceil_div, derived

from ...lowering.formula import Formula, Link, alone, generate, lanes_for, listed, pass_inputs
from ...lowering.recorder import Recorder
from ...lowering.registry import NodeInfo
from ...lowering.steps import Launch, Operand, Output, Variant, by_lanes, only
from ...lowering.strides import BLOCK, Axis, Layout, collapse, count, lanes_dividing, pieces
from ...lowering.tensor import VECTOR_BYTES, Tensor

_VARIANTS = ("scalar", "vectorized", "rows")
_PLAIN: dict[object, Map] = {}  # of one formula, by that and its types


class Map:
    """A chain of formulas over broadcast inputs, in one launch."""

    def __init__(self, node: NodeInfo, chain: Sequence[Link], inputs: Sequence[DType]) -> None:
        self._result = chain[-1].dtype
        self._complaint = next((link.formula.complaint for link in chain if link.formula.complaint), "")
        self._lanes = lanes_for([*inputs, self._result])
        code, self._numbers = generate(chain, inputs)
        code += f"{listed('INPUTS', inputs)}constexpr int MAX_LANES = {self._lanes};\n"
        self._module = node.module("elementwise.cu", code, Out=self._result)

    @staticmethod
    def of(node: NodeInfo, formula: Formula, inputs: Sequence[DType], result: DType) -> Map:
        """Most nodes are asked for one, and few differ. Numbers are not compared, since 0.0 would equal -0.0."""
        if formula.numbers or (found := _PLAIN.get(key := (formula, result, *inputs))) is None:
            found = Map(node, alone(formula, len(inputs), result), inputs)
            return found if formula.numbers else _PLAIN.setdefault(key, found)
        node.modules.append(found._module)
        return found

    def __call__(self, recorder: Recorder, *inputs: Tensor) -> Tensor:
        shape = broadcast(*[x.shape for x in inputs])
        if 0 in shape:
            return recorder.empty(shape, self._result)
        leader = next((x for x in inputs if same_shape(x.shape, shape)), None)
        if leader is None or leader.is_dense:
            return self._launch(recorder, shape, inputs)
        # The result is laid out like its input, so that channels-last data stays so and reads coalesce.
        order = leader.memory_order()
        turned = [x.broadcast_to(shape).permute(order) for x in inputs]
        return self._launch(recorder, turned[0].shape, turned).unpermute(order)

    def _launch(self, recorder: Recorder, shape: Shape, inputs: Sequence[Tensor]) -> Tensor:
        y = recorder.empty(shape, self._result)
        check = recorder.check(self._complaint) if self._complaint else (None, 0)
        launches = self._launches(y, inputs, check)
        if len(launches) == 1:
            launches[0].output = Output(y, lambda to: only(self._launches(to, inputs, check)))
        recorder.extend(launches)
        return y

    def _launches(self, y: Tensor, inputs: Sequence[Tensor], check: Sequence[Operand]) -> list[Launch]:
        launches, walk = [], collapse(y.shape, y.strides, *[x.broadcast_strides(y.shape) for x in inputs])
        for axes, tensors in pieces(walk, (y, *inputs)):
            sources, passed = pass_inputs(tensors[1:])
            lanes = _usable_lanes(axes, tensors, self._lanes)
            kernel, inverse_width = by_lanes("map", lanes), 0
            if not sources and _are_near_rows(axes):
                kernel = Variant("map", _VARIANTS.__getitem__, _variant(lanes, count(axes)))
                inverse_width = _inverse(axes[0][0]) if len(axes) > 1 else 0
            operands = (*check, Layout.of(axes), inverse_width, self._numbers, sources, tensors[0], *passed)
            blocks = ceil_div(ceil_div(count(axes), lanes), BLOCK)
            launches.append(Launch(self._module, kernel, operands, (blocks,), (BLOCK,)))
        return launches


def positions(recorder: Recorder, shape: Shape) -> Tensor:
    """0, 1, 2 and so on, for a Map, which reads them without memory."""
    counting = recorder.empty(shape, INT64)
    counting.buffer.counts_from = 0
    return counting


def _are_near_rows(axes: Sequence[Axis]) -> bool:
    """At most two axes, along the inner of which every tensor is contiguous, with offsets that fit in 31 bits."""
    (width, *steps), *outer = axes
    if len(outer) > 1 or any(step != 1 for step in steps):
        return False
    rows, *strides = outer[0] if outer else (1, width)
    return all(0 <= rows * stride < 2**31 - width for stride in strides)


@derived
def _variant(lanes: int, elements: int) -> int:
    return 0 if lanes == 1 else 1 if elements % lanes else 2


@derived
def _inverse(width: int) -> int:
    """As a signed word. A width of 1 has none, and takes another kernel."""
    return (-(-(2**64) // width) + 2**63) % 2**64 - 2**63


def _usable_lanes(axes: Sequence[Axis], tensors: Sequence[Tensor], lanes: int) -> int:
    """`lanes` if every tensor can be read in whole, aligned vectors; else 1."""
    inner, *outer = axes
    multiples = [inner[0]] if outer else []
    for number, tensor in enumerate(tensors, 1):
        if not inner[number]:
            continue
        if inner[number] != 1:
            return 1
        itemsize = tensor.dtype.itemsize
        loads = ceil_div(lanes * itemsize, VECTOR_BYTES)  # of one vector, which need only be aligned for each
        multiples += [tensor.offset // itemsize * loads, *[axis[number] for axis in outer]]
    return lanes_dividing(lanes, *multiples)
