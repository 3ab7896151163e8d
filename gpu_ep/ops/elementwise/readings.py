"""Terms as a plan sees them: the strides and the arguments of the structs in terms.cuh.

A term that is not stored has a stand-in: a tensor laid out as its result would be, which gets no memory. Views apply
to that like any other, and give the offsets at which the term is asked for its elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cpu_ep.dtypes import DType, Shape
from cpu_ep.shapes.axes import Span, broadcast, same_shape
from cpu_ep.shapes.size import ceil_div

from ...lowering.formula import pass_inputs
from ...lowering.steps import Operand
from ...lowering.strides import Axis, Layout, collapse
from ...lowering.structs import Padded, struct
from ...lowering.tensor import VECTOR_BYTES, Buffer, Tensor

_NO_VECTORS = (1,)


@struct("terms.cuh")
class _PickedAxis:
    extent: int
    stride: int


@struct("terms.cuh")
class _PlacedAxis:
    outputs: int
    before: int
    extent: int
    step: int
    inner_stride: int
    around_stride: int


class Reading(NamedTuple):
    tensor: Tensor
    fields: Operand = None  # those after `base`. None: the tensor is stored.
    multiples: Sequence[int] = ()  # it can be read in vectors whose lanes divide all of these
    order: Sequence[int] = ()  # of a stand-in's axes in memory, until a view is taken

    @property
    def operand(self) -> Operand:
        if self.fields is not None:
            return self._start, self.fields
        source, (passed,) = pass_inputs([self.tensor])
        return passed if self.tensor.size else None, source

    @property
    def _start(self) -> int:
        return self.tensor.offset // self.tensor.dtype.itemsize

    def seen_as(self, view: Tensor) -> Reading:
        return self._replace(tensor=view)

    def needs(self, lanes: int, strides: Sequence[int]) -> Sequence[int]:
        """The multiples for a reader that walks it with these strides, innermost first."""
        if not strides[0]:
            return ()
        if strides[0] != 1:
            return _NO_VECTORS
        loads = ceil_div(lanes * self.tensor.dtype.itemsize, VECTOR_BYTES) if self.fields is None else 1
        return [self._start * loads, *strides[1:], *self.multiples]


def _ordered(sizes: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple([sizes[axis] for axis in order])


def stand_in(shape: Shape, dtype: DType, order: Sequence[int]) -> Tensor:
    dense = Tensor(Buffer(0), dtype, _ordered(shape, order))
    return dense.unpermute(order)


def _column(axes: Sequence[Axis], number: int) -> list[int]:
    return [axis[1 + number] for axis in axes]


def _row_length(axes: Sequence[Sequence[int]]) -> list[int]:
    """A vector must not reach into the next row."""
    return [axes[0][0]] if len(axes) > 1 else []


def leading_order(shape: Shape, tensors: Sequence[Tensor]) -> Sequence[int]:
    """A result is laid out like its input, so that channels-last data stays so and reads coalesce."""
    leader = next((x for x in tensors if same_shape(x.shape, shape)), None)
    return range(len(shape)) if leader is None or leader.is_dense else leader.memory_order()


def computed(
    operands: Sequence[Reading], formula: Operand, dtype: DType, rank: int, lanes: int, row_major: bool = False
) -> Reading:
    shape = broadcast(*[x.tensor.shape for x in operands])
    order = range(len(shape)) if row_major else leading_order(shape, [x.tensor for x in operands])
    axes = collapse(_ordered(shape, order), *[_ordered(x.tensor.broadcast_strides(shape), order) for x in operands])
    needs = [each for number, x in enumerate(operands) for each in x.needs(lanes, _column(axes, number))]
    fields = (Layout.of(axes, rank), formula, [x.operand for x in operands])
    return Reading(stand_in(shape, dtype, order), fields, [*_row_length(axes), *needs], order)


class Picks(NamedTuple):
    """A gather. The strides are for each axis of its result."""

    shape: Shape
    index_strides: Shape
    data_strides: Shape
    indexed: range  # axes of the data
    index_step: int = 0  # from the index for one of those to the next


def picked(data: Reading, indices: Reading, picks: Picks, check: int, rank: int, lanes: int) -> Reading:
    x, axes = data.tensor, collapse(picks.shape, picks.index_strides, picks.data_strides)
    indexed = [_PickedAxis(extent=x.shape[axis], stride=x.strides[axis]) for axis in picks.indexed]
    strides = [*_column(axes, 1), *[each.stride for each in indexed]]
    multiples = _NO_VECTORS if axes[0][1] else [*_row_length(axes), *data.needs(lanes, strides)]
    fields = (Layout.of(axes, rank), check, picks.index_step, indexed, indices.operand, data.operand)
    order = range(len(picks.shape))
    return Reading(stand_in(picks.shape, x.dtype, order), fields, multiples, order)


def placed(
    inner: Reading, spans: Sequence[Span], around: Reading, order: Sequence[int], rank: int, lanes: int
) -> Reading:
    """`inner` takes those indices of `around`. Their steps are positive."""
    shape, axes = around.tensor.shape, list[_PlacedAxis]()
    for axis in reversed(order):
        (before, extent, step), strides = spans[axis], (inner.tensor.strides[axis], around.tensor.strides[axis])
        new = _PlacedAxis(
            outputs=shape[axis],
            before=before,
            extent=extent,
            step=step,
            inner_stride=strides[0],
            around_stride=strides[1],
        )
        if new.outputs == 1 and extent == 1:
            continue
        if axes and step == 1 and _continues(axes[-1], new):
            row = axes[-1]
            row.outputs, row.before, row.extent = new.outputs * row.extent, before * row.extent, extent * row.extent
        else:
            axes.append(new)
    axes = axes or [_PlacedAxis(outputs=1, before=0, extent=1, step=1, inner_stride=0, around_stride=0)]
    row = axes[0]
    multiples = [
        *(_NO_VECTORS if row.step != 1 else (row.outputs, row.before, row.extent)),
        *inner.needs(lanes, [axis.inner_stride for axis in axes]),
        *around.needs(lanes, [axis.around_stride for axis in axes]),
    ]
    fields = (len(axes), Padded(axes, rank), inner.operand, around.operand)
    return Reading(stand_in(shape, inner.tensor.dtype, order), fields, multiples, order)


def _continues(row: _PlacedAxis, outer: _PlacedAxis) -> bool:
    """Whether the two are one axis: the inner term fills the row, and both terms' rows lie end to end."""
    strides = (row.extent * row.inner_stride, row.extent * row.around_stride)
    return row.extent == row.outputs and row.step == 1 and (outer.inner_stride, outer.around_stride) == strides
