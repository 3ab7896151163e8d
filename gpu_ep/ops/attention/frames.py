"""Lines attention's tensors up with its scores, which may be reshaped between the two MatMuls.

A Reshape moves no element. So if the scores end as matrices of the product's shape, each tensor is a stack of
matrices in the order of theirs, however the batch axes were cut on the way.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from cpu_ep.dtypes import Array, Shape
from cpu_ep.shapes.axes import broadcast, extents, reshaped, same_shape
from cpu_ep.shapes.matmul import multiplied
from partitioner.fusion.attention_masks import BY_GRID
from partitioner.fusion.attention_scores import Arrangement

from ...lowering.in_place import behind_copy, split_batch
from ...lowering.recorder import Recorder
from ...lowering.tensor import Tensor


class Stack(NamedTuple):
    """One item for each matrix of scores, in row-major order."""

    x: Tensor
    axes: int = 2  # of an item. A grid has two for the queries and two for the keys.

    @property
    def batch(self) -> Shape:
        return self.x.shape[: -self.axes]

    def with_batch(self, recorder: Recorder, batch: Shape) -> Tensor:
        item = self.x.shape[-self.axes :]
        return self.x if same_shape(batch, self.batch) else recorder.reshape(self.x, batch + item)


class Frames:
    """The shapes of an arrangement's frames in one plan."""

    def __init__(
        self,
        arrangement: Arrangement,
        q: Tensor,
        turned_k: Tensor,
        v: Tensor,
        by_row: Sequence[Tensor],
        operands: Sequence[Shape],
        targets: Sequence[Array],
    ) -> None:
        self.arrangement, frames = arrangement, arrangement.frames
        members = [[extents(targets[n]) for n in frame.expansions] for frame in frames]
        members[arrangement.product].insert(0, multiplied(q.shape, turned_k.shape))
        members[0] += [x.shape for x in by_row]
        for reading, shape in zip(arrangement.operands, operands):
            members[reading.frame].append(shape)
        self.shapes: list[Shape] = [()] * len(frames)
        self.reshaped = list(self.shapes)  # what each frame's Reshape makes of it
        for number, frame in reversed(list(enumerate(frames))):
            self.shapes[number] = shape = broadcast(*members[number])
            if number:
                self.reshaped[number] = reshaped(shape, targets[frame.target], frame.allowzero)
                members[frame.parent].insert(0, self.reshaped[number])
        self.result, self.matrix = multiplied(self.shapes[0], v.shape), self.shapes[0][-2:]
        self._widened = [self.result[:-2] + self.matrix, *self.shapes[1:]]  # the values may add to the batch

    def _has_matrices(self, shape: Shape) -> bool:
        return same_shape(shape[-2:], self.matrix)

    def _fits(self, frame: int, is_grid: bool) -> bool:
        """Whether an operand there has an item for each matrix."""
        shape = self._widened[frame]
        return prod(shape) % prod(self.matrix) == 0 if is_grid else self._has_matrices(shape)

    def _widens(self, inner: int, outer: int) -> bool:
        return prod(self.shapes[inner]) != prod(self._widened[outer])

    def keep_matrices(self, operands: Sequence[Tensor]) -> bool:
        """Whether every tensor can be made a Stack."""
        arrangement, shapes = self.arrangement, self._widened
        if not self._has_matrices(shapes[arrangement.product]) or shapes[arrangement.softmax][-1:] != self.matrix[1:]:
            return False
        starts = {arrangement.product}
        for x, reading in zip(operands, arrangement.operands):
            if x.ndim and self._fits(reading.frame, reading.kind == BY_GRID):
                starts.add(reading.frame)
            elif x.size != 1:
                return False
        return all(
            self._has_matrices(self.reshaped[inner]) and self._has_matrices(shapes[outer])
            for start in sorted(starts)
            for inner, outer in pairwise(arrangement.path(start))
            if self._widens(inner, outer)
        )

    def stack(self, recorder: Recorder, x: Tensor, frame: int, is_grid: bool = False) -> Stack:
        """x enters at that frame. Its last two axes stay as they are, unless it is a grid."""
        if frame and not (x.ndim and self._fits(frame, is_grid)):
            frame, x = 0, x.view(())  # a single number
        shape = self._widened[frame]
        if is_grid:
            stack = self._grid(recorder, x.broadcast_to(shape))
        else:
            stack = Stack(x.broadcast_to(shape[:-2] + (1, 1, *x.shape)[-2:]))
        for inner, outer in pairwise(self.arrangement.path(frame)):
            if self._widens(inner, outer):
                x = stack.with_batch(recorder, self.reshaped[inner][:-2])
                stack = stack._replace(x=x.broadcast_to(self._widened[outer][:-2] + x.shape[-stack.axes :]))
        return stack

    def _grid(self, recorder: Recorder, x: Tensor) -> Stack:
        shape, item = x.shape, list[int]()
        for count in reversed(self.matrix):
            if len(shape) > 1 and shape[-2] * shape[-1] == count:
                shape, item = shape[:-2], [*shape[-2:], *item]
            elif shape and shape[-1] == count:
                shape, item = shape[:-1], [1, count, *item]
            else:
                shape, item = (prod(shape) // count,), [1, count, *item]
        return Stack(recorder.reshape(x, (*shape, *item)), 4)


def with_one_batch(recorder: Recorder, stacks: Sequence[Stack]) -> list[Tensor]:
    """With the batch cut as finely as any has it. That saves the copy that folding heads into the batch would take."""
    hidden = [split_batch(x) for x, axes in stacks if axes == 2]
    cuts = [*[each.batch for each in stacks], *filter(None, hidden)]
    batch = cuts[0]
    for cut in cuts:
        if not same_shape(cut, batch) and _long_axes(cut) > _long_axes(batch):
            batch = cut
    return [behind_copy(each.with_batch(recorder, batch)) for each in stacks]


def _long_axes(shape: Shape) -> int:
    return sum(extent != 1 for extent in shape)
