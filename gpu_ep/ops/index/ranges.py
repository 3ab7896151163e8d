"""Indices that step evenly along each axis, as those made of Ranges do.

Sums and multiples of such indices are views of one Range, and what they gather is a view of the data, so neither takes
a launch. Each lowering here computes its result in the plain way if the plan cannot see that its indices are such.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import INT64, Array, DType, Shape
from cpu_ep.registry import Operator
from cpu_ep.shapes.axes import OUT_OF_RANGE, broadcast, concatenated, gathered_nd, normal_axis
from cpu_ep.shapes.size_array import array_of
from cpu_ep.traits import MOVEMENT
from cpu_ep.type_rules import Typed, broadcast_dims
from partitioner.fusion.ranges import steps_of

from ...lowering.formula import Formula
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.tensor import Tensor
from ..elementwise.map_generator import Map
from ..tensor.creation import arange
from ..tensor.movement import concatenate
from .indexing import gather_slices

_FORMULAS = {"Add": "plus<true>(x0, x1)", "Sub": "plus<true>(x0, negated(x1))", "Mul": "times(x0, x1)"}
_WIDEST_SPAN = 1 << 24  # the whole Range is written if a kernel needs its address
_FARTHEST = 1 << 62


class Progression(NamedTuple):
    """The element at (i, j, ...) is `first + i * steps[0] + j * steps[1] + ...`."""

    first: int
    steps: Shape

    def bounds(self, shape: Shape) -> tuple[int, int]:
        """Its least and its greatest element."""
        moves = [(step < 0, step * (extent - 1)) for step, extent in zip(self.steps, shape)]
        down, up = (sum(move for falls, move in moves if falls is wanted) for wanted in (True, False))
        return self.first + down, self.first + up


def _progression(x: Tensor, shape: Shape, fixed: Array | None) -> Progression | None:
    """Of x, broadcast to `shape`. `fixed` is its value, if it is a constant."""
    if x.buffer.scalar is not None:
        return Progression(x.buffer.scalar, (0,) * len(shape))
    if x.first_count is not None:
        return Progression(x.first_count, x.broadcast_strides(shape))
    if fixed is not None and (steps := steps_of(fixed)) is not None:
        return Progression(int(fixed.flat[0]), x.view(x.shape, steps).broadcast_strides(shape))
    return None


def _combined(operator: str, a: Progression, b: Progression, b_is_number: bool) -> Progression:
    if operator == "Mul":
        x, factor = (a, b.first) if b_is_number else (b, a.first)
        return Progression(x.first * factor, tuple(step * factor for step in x.steps))
    sign = 1 if operator == "Add" else -1
    return Progression(a.first + sign * b.first, tuple(x + sign * y for x, y in zip(a.steps, b.steps)))


def counter(node: NodeInfo, dtype: DType = INT64) -> Callable[[Recorder, int, int], Tensor]:
    """Gives the integers from one to another."""
    lower = arange(replace(node, input_types=[dtype]), stash_type=1)

    def count(recorder: Recorder, low: int, high: int) -> Tensor:
        counted = lower(recorder, *[array_of([each], (), dtype) for each in (low, high + 1, 1)])
        assert isinstance(counted, Tensor)
        return counted

    return count


def _arithmetic_type(a: ir.Value, b: ir.Value) -> Typed:
    return a.dtype, broadcast_dims(a.shape, b.shape)


@lowering("RangeArithmetic", since=1, domain=OWN, operator=Operator(infer=_arithmetic_type))
def range_arithmetic(node: NodeInfo, *, operator: str) -> Lower:
    """Add, Sub or Mul."""
    compute, count = Map.of(node, Formula(_FORMULAS[operator]), [INT64, INT64], INT64), counter(node)
    constants = [node.constant(0), node.constant(1)]

    def lower(recorder: Recorder, a: Tensor, b: Tensor) -> Tensor:
        shape = broadcast(a.shape, b.shape)
        if 0 in shape:
            return recorder.empty(shape, INT64)
        left, right = (_progression(x, shape, fixed) for x, fixed in zip((a, b), constants))
        is_number = [x.buffer.scalar is not None for x in (a, b)]
        if left and right and (operator != "Mul" or any(is_number)):
            result = _combined(operator, left, right, is_number[1])
            low, high = result.bounds(shape)
            if high - low < _WIDEST_SPAN and -_FARTHEST < low < _FARTHEST:
                return count(recorder, low, high).view(shape, result.steps, result.first - low)
        return compute(recorder, a, b)

    return lower


def _distances_types(a: ir.Value, b: ir.Value) -> list[Typed]:
    return [(a.dtype, [None]), _arithmetic_type(a, b)]


@lowering("Distances", since=1, domain=OWN, operator=Operator(infer=_distances_types))
def distances(node: NodeInfo) -> Lower:
    """For two Ranges along different axes, a line of their differences, and the place in it of each pair's."""
    subtract, count = Map.of(node, Formula(_FORMULAS["Sub"]), [INT64, INT64], INT64), counter(node)

    def lower(recorder: Recorder, a: Tensor, b: Tensor) -> list[Tensor]:
        shape = broadcast(a.shape, b.shape)
        left, right = _progression(a, shape, None), _progression(b, shape, None)
        if 0 not in shape and left and right:
            result = _combined("Sub", left, right, b_is_number=False)
            low, high = result.bounds(shape)
            if -_FARTHEST < low < _FARTHEST:
                places = count(recorder, 0, high - low).view(shape, result.steps, result.first - low)
                return [count(recorder, low, high), places]
        each = subtract(recorder, a, b)
        return [recorder.reshape(each, (each.size,)), count(recorder, 0, each.size - 1).view(shape)]

    return lower


def _picked(data: Tensor, axis: int, indices: Sequence[Progression], shape: Shape) -> Tensor | None:
    """`indices` are for the axes from `axis` on. None if some count from the end of an axis and some from its start."""
    skip, strides = 0, [0] * len(shape)
    for index, extent, stride in zip(indices, data.shape[axis:], data.strides[axis:]):
        low, high = index.bounds(shape)
        if high >= extent or low < -extent:
            raise ValueError(OUT_OF_RANGE.format(value=high if high >= extent else low, limit=extent))
        if low < 0 <= high:
            return None
        skip += (index.first + extent if low < 0 else index.first) * stride
        strides = [total + step * stride for total, step in zip(strides, index.steps)]
    end = axis + len(indices)
    return data.view(
        data.shape[:axis] + shape + data.shape[end:], (*data.strides[:axis], *strides, *data.strides[end:]), skip
    )


def _gather_type(data: ir.Value, *indices: ir.Value) -> Typed:
    return data.dtype, None


@lowering("StridedGather", since=1, domain=OWN, operator=Operator(traits=MOVEMENT, infer=_gather_type))
def strided_gather(node: NodeInfo, *, axis: int, joined: int) -> Lower:
    """A Gather; or, if `joined`, a GatherND of indices that are one wide, and would be joined along their last axis."""
    module = node.module("gather.cu")
    constants = [node.constant(n) for n in range(1, len(node.input_types))]

    def lower(recorder: Recorder, data: Tensor, *indices: Tensor) -> Tensor:
        along, full = normal_axis(axis, data.ndim), indices[0].shape
        if joined:
            shape = gathered_nd(data.shape, concatenated([x.shape for x in indices], len(full) - 1), 0)
        else:
            shape = data.shape[:along] + full + data.shape[along + 1 :]
        if 0 in shape:
            return recorder.empty(shape, data.dtype)
        found = [each for x, fixed in zip(indices, constants) if (each := _progression(x, full, fixed))]
        if len(found) == len(indices) and (view := _picked(data, along, found, full[:-1] if joined else full)):
            return view
        together = concatenate(recorder, indices, -1) if joined else indices[0]
        return gather_slices(recorder, module, data, together, range(along, along + len(indices)), shape, batched=False)

    return lower
