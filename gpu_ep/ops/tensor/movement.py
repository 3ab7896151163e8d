"""Operators that rearrange elements. All but Concat and Tile are views, which cost nothing until they are read."""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np

from cpu_ep.shapes import axes as rules
from cpu_ep.shapes.axes import Ints, Span

from ...lowering import copying
from ...lowering.caches import is_cache, present_of
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, Update, lowering
from ...lowering.tensor import Tensor


@lowering("Identity", since=1)
def identity(node: NodeInfo) -> Lower:
    return lambda recorder, x: x


@lowering("Dropout", since=7)
def dropout(node: NodeInfo, *, ratio: float = 0.5) -> Lower:
    masks = [np.ones((), dtype) for dtype in node.output_types[1:]]
    return lambda recorder, x, *unused: [x, *(recorder.literal(mask).broadcast_to(x.shape) for mask in masks)]


@lowering("Reshape", since=5, host=(1,))
def reshape(node: NodeInfo, *, allowzero: int) -> Lower:
    return lambda recorder, x, target: recorder.reshape(x, rules.reshaped(x.shape, target, allowzero))


@lowering("Flatten", since=1)
def flatten(node: NodeInfo, *, axis: int) -> Lower:
    return lambda recorder, x: recorder.reshape(x, rules.flattened(x.shape, axis))


@lowering("Squeeze", since=13, host=(1,))
def squeeze(node: NodeInfo) -> Lower:
    return lambda recorder, x, axes=None: recorder.reshape(x, rules.squeezed(x.shape, axes))


@lowering("Unsqueeze", since=13, host=(1,))
def unsqueeze(node: NodeInfo) -> Lower:
    return lambda recorder, x, axes: recorder.reshape(x, rules.unsqueezed(x.shape, axes))


@lowering("Transpose", since=1)
def transpose(node: NodeInfo, *, perm: Ints | None) -> Lower:
    return lambda recorder, x: x.permute(rules.permutation(perm, x.ndim))


@lowering("Expand", since=8, host=(1,))
def expand(node: NodeInfo) -> Lower:
    return lambda recorder, x, shape: x.broadcast_to(rules.broadcast(x.shape, rules.extents(shape)))


@lowering("Tile", since=6, host=(1,))
def tile(node: NodeInfo) -> Lower:
    def lower(recorder: Recorder, x: Tensor, repeats: Ints) -> Tensor:
        counts = rules.tile_counts(x.shape, repeats)
        repeated = x.view(tuple(chain(*zip(counts, x.shape))), tuple(chain(*((0, step) for step in x.strides))))
        return recorder.reshape(repeated, tuple(count * extent for count, extent in zip(counts, x.shape)))

    return lower


@lowering("Slice", since=10, host=(1, 2, 3, 4))
def strided_slice(node: NodeInfo) -> Lower:
    def lower(
        recorder: Recorder, x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
    ) -> Tensor:
        for axis, taken in rules.slice_ranges(x.shape, starts, ends, axes, steps).items():
            x = _taken(recorder, x, axis, taken)
        return x

    return lower


def _taken(recorder: Recorder, x: Tensor, axis: int, indices: Span) -> Tensor:
    """Part of a copy that is still to be made is a smaller copy, which its reader may do without."""
    if not axis and (source := x.uncopied()) and source.shape[0] == x.shape[0]:
        return recorder.reshape(source.take(0, indices), (indices.length, *x.shape[1:]))
    return x.take(axis, indices)


def _parts(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    before, after, stride = x.shape[:axis], x.shape[axis + 1 :], x.strides[axis]
    return [x.view((*before, n, *after), x.strides, (end - n) * stride) for n, end in zip(sizes, accumulate(sizes))]


@lowering("Split", since=13, host=(1,))
def split_along(node: NodeInfo, *, axis: int, num_outputs: int | None) -> Lower:
    outputs = len(node.output_types)

    def lower(recorder: Recorder, x: Tensor, sizes: Ints | None = None) -> list[Tensor]:
        along = rules.normal_axis(axis, x.ndim)
        lengths = rules.split_sizes(x.shape[along], sizes, outputs)
        if along or not x.uncopied():
            return _parts(x, along, lengths)
        return [_taken(recorder, x, 0, Span(end - n, n)) for n, end in zip(lengths, accumulate(lengths))]

    return lower


@lowering("Concat", since=4)
def concat(node: NodeInfo, *, axis: int) -> Lower:
    dims = node.dims(0)
    if dims and -len(dims) <= axis < len(dims) and dims[axis] is None:  # it may be a cache that grows
        node.updates.append(Update(input=0, output=0, axis=axis % len(dims)))

    return lambda recorder, *inputs: concatenate(recorder, inputs, axis)


def concatenate(recorder: Recorder, inputs: Sequence[Tensor], axis: int) -> Tensor:
    axis = rules.normal_axis(axis, inputs[0].ndim)
    shape = rules.concatenated([x.shape for x in inputs], axis)
    if is_cache(recorder, inputs[0]):
        return _append(recorder, inputs, axis, shape[axis])
    filled = [x for x in inputs if x.size]
    if len(filled) <= 1:
        return filled[0] if filled else recorder.empty(shape, inputs[0].dtype)
    order = max(filled, key=lambda x: x.size).memory_order()
    y = recorder.empty(tuple(shape[each] for each in order), filled[0].dtype).unpermute(order)
    targets = _parts(y, axis, [x.shape[axis] for x in filled])
    recorder.move(*[(to.permute(order), x.permute(order)) for to, x in zip(targets, filled)])
    return y


def _append(recorder: Recorder, inputs: Sequence[Tensor], axis: int, length: int) -> Tensor:
    y, holds_past, _ = present_of(recorder, inputs[0], axis, length)
    parts = list(zip(_parts(y, axis, [x.shape[axis] for x in inputs]), inputs))
    if missing := [(to, x) for to, x in (parts[1:] if holds_past else parts) if x.size]:
        recorder.extend(copying.copy_together(missing))
    return y
