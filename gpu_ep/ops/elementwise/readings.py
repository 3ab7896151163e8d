"""Terms as a plan sees them: the strides and the arguments of the structs in terms.cuh.

A term that is not stored has a stand-in: a tensor laid out as its result would be, which gets no memory. Views apply
to that like any other, and give the offsets at which the term is asked for its elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cpu_ep.dtypes import DType, Shape
from cpu_ep.shapes.axes import Span, broadcast, same_shape
from cpu_ep.shapes.size import ceil_div, derived

from ...lowering.formula import pass_inputs
from ...lowering.steps import Operand
from ...lowering.strides import Axis, collapse
from ...lowering.structs import Padded, struct
from ...lowering.tensor import VECTOR_BYTES, Buffer, Tensor

_NO_VECTORS = (1,)


@struct("terms.cuh")
class _Extent:
    size: int
    inverse: int


def _extent(size: int) -> _Extent:
    return _Extent(size=size, inverse=_inverse(size))


@derived
def _inverse(size: int) -> int:
    """As a signed word."""
    return (2**64 - 1) // size if size > 1 else -1


def walk(axes: Sequence[Axis], rank: int) -> Operand:
    """A TermWalk. Nothing is divided by the outermost extent."""
    extents = [*[_extent(axis[0]) for axis in axes[:-1]], _extent(1)]
    return len(axes), Padded([(extent, axis[1:]) for extent, axis in zip(extents, axes)], rank)


@struct("terms.cuh")
class _PickedAxis:
    extent: int
    stride: int


@struct("terms.cuh")
class _PlacedAxis:
    outputs: _Extent
    step: _Extent
    before: int
    extent: int
    inner_stride: int
    around_stride: int


class _Window(NamedTuple):
    """A PlacedAxis, while axes are merged."""

    outputs: int
    span: Span
    strides: tuple[int, int]  # of the inner term, and of the one around it

    def encode(self) -> _PlacedAxis:
        return _PlacedAxis(
            outputs=_extent(self.outputs),
            step=_extent(self.span.step),
            before=self.span.start,
            extent=self.span.length,
            inner_stride=self.strides[0],
            around_stride=self.strides[1],
        )

    def joined(self, outer: _Window) -> _Window | None:
        """The two as one axis, if the inner term fills this one, and both terms' rows lie end to end."""
        width, (start, length, step) = self.outputs, outer.span
        if (step, self.span.step, self.span.length) != (1, 1, width):
            return None
        if outer.strides != (width * self.strides[0], width * self.strides[1]):
            return None
        return _Window(outer.outputs * width, Span(start * width, length * width), self.strides)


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
    fields = (walk(axes, rank), formula, [x.operand for x in operands])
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
    fields = (walk(axes, rank), check, picks.index_step, indexed, indices.operand, data.operand)
    order = range(len(picks.shape))
    return Reading(stand_in(picks.shape, x.dtype, order), fields, multiples, order)


def placed(
    inner: Reading,
    spans: Sequence[Span],
    around: Reading,
    order: Sequence[int],
    rank: int,
    lanes: int,
    is_fixed: bool = True,
) -> Reading:
    """`inner` takes those indices of `around`. Their steps are positive.

    Unless the margins are fixed, only the innermost axis is asked whether it has any: each that is doubles the plans.
    """
    shape, axes = around.tensor.shape, list[_Window]()
    for depth, axis in enumerate(reversed(order)):
        new = _Window(shape[axis], spans[axis], (inner.tensor.strides[axis], around.tensor.strides[axis]))
        if new.outputs == 1 and new.span.length == 1:
            continue
        if axes and (is_fixed or depth == 1) and (joined := axes[-1].joined(new)):
            axes[-1] = joined
        else:
            axes.append(new)
    axes = axes or [_Window(1, Span(0, 1), (0, 0))]
    outputs, (start, length, step), _ = axes[0]
    multiples = [
        *(_NO_VECTORS if step != 1 else (outputs, start, length)),
        *inner.needs(lanes, [axis.strides[0] for axis in axes]),
        *around.needs(lanes, [axis.strides[1] for axis in axes]),
    ]
    fields = (len(axes), Padded([axis.encode() for axis in axes], rank), inner.operand, around.operand)
    return Reading(stand_in(shape, inner.tensor.dtype, order), fields, multiples, order)
