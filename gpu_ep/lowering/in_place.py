"""Reads through a dense copy that has not been made yet, to the view behind it.

A Reshape that merges axes needs such a copy. It is saved whenever the reader can take the axes apart again, as
attention can with heads that were folded into the batch, or repeated for a group of queries.
"""

from itertools import pairwise
from math import prod

from cpu_ep.dtypes import Shape

from .strides import collapse
from .tensor import Tensor


def _source(x: Tensor) -> Tensor | None:
    """A copy that another reader has had made is passed over only if the view behind it has contiguous rows."""
    original = x.buffer.original
    return x.buffer.copy_of or (original if original and original.strides[-1] == 1 else None)


def _runs(x: Tensor) -> list[list[tuple[int, int]]] | None:
    """For each of x's axes, the (extent, stride) runs of the source that it passes through, outermost first."""
    source = _source(x)
    if source is None or x.offset:
        return None
    spans = sorted((stride, stride * extent) for extent, stride in zip(x.shape, x.strides) if extent != 1 and stride)
    if any(low < 0 for low, _ in spans) or any(outer[0] % inner[1] for inner, outer in pairwise(spans)):
        return None
    source_axes, result = collapse(source.shape, source.strides), []
    for extent, stride in zip(x.shape, x.strides):
        runs, begin = [], 1
        for source_extent, source_stride in source_axes:
            end = begin * source_extent  # this source axis fills the copy's strides from `begin` to `end`
            low, high = max(stride, begin), min(stride * extent, end)
            if low < high:
                if low % begin or high % low or end % high:
                    return None
                runs.append((high // low, source_stride * (low // begin)))
            begin = end
        runs = runs[::-1] or [(extent, 0)]
        if prod(run for run, _ in runs) != extent:
            return None
        result.append(runs)
    return result


def split_batch(x: Tensor) -> Shape | None:
    """The batch axes, those before the last two, split so that `behind_copy` succeeds."""
    runs = _runs(x)
    if runs is None or len(runs[-1]) > 1 or len(runs[-2]) > 1:
        return None
    return tuple(extent for axis in runs[:-2] for extent, _ in axis)


def behind_copy(x: Tensor) -> Tensor:
    """The same elements as a view of the source, if they are one; else x."""
    runs, source = _runs(x), _source(x)
    if runs is None or source is None or any(len(axis) > 1 for axis in runs):
        return x
    return source.view(x.shape, tuple(axis[0][1] for axis in runs))
