"""Reads in place a tensor whose first axis merges the batch with the heads.

No strides describe that merge where the heads are inner in memory, so the Reshape has left a copy that is not yet made.
With the axis split again, they do.
"""

from collections.abc import Iterable, Sequence

from cpu_ep.shapes.size import ceil_div

from ...lowering.strides import Axis, collapse
from ...lowering.tensor import Tensor, dense_strides


def count_heads(tensors: Iterable[Tensor], merged: int) -> int:
    """How many steps along the first axis are evenly spaced in what the first such copy is made from."""
    for x in tensors:
        if (axes := _source_axes(x)) and x.strides[0] > 0:
            extent, step, _ = axes[_axis_of(axes, x.strides[0])]
            if (heads := ceil_div(extent * step, x.strides[0])) < merged and merged % heads == 0:
                return heads
    return merged


def by_head(x: Tensor, heads: int) -> Tensor:
    """x as [batch, heads, ...], from behind as many copies as strides allow."""
    x = x.view((x.shape[0] // heads, heads, *x.shape[1:]), (heads * x.strides[0], *x.strides))
    while earlier := _in_source(x):
        x = earlier
    return x


def _source_axes(x: Tensor) -> Sequence[Axis]:
    """Innermost first: the extent, the stride in the copy, and that in its source."""
    source = x.buffer.copy_of
    if source is None or source.dtype != x.dtype:
        return ()
    return collapse(source.shape, dense_strides(source.shape), source.strides)


def _axis_of(axes: Sequence[Axis], stride: int) -> int:
    return sum(step <= stride for _, step, _ in axes[1:])


def _in_source(x: Tensor) -> Tensor | None:
    """Possible if each of x's axes moves along one of the source's, and never carries into the next."""
    source, axes = x.buffer.copy_of, _source_axes(x)
    if source is None or not axes:
        return None
    first = [x.offset // x.dtype.itemsize // step % extent for extent, step, _ in axes]
    last, strides = list(first), [0] * x.ndim
    for axis, (extent, stride) in enumerate(zip(x.shape, x.strides)):
        if stride and extent != 1:
            _, step, source_step = axes[along := _axis_of(axes, stride)]
            if stride < 0 or stride % step:
                return None
            last[along] += (extent - 1) * (stride // step)
            strides[axis] = stride // step * source_step
    if any(index >= extent for index, (extent, _, _) in zip(last, axes)):
        return None
    return source.view(x.shape, tuple(strides), sum(index * axis[2] for index, axis in zip(first, axes)))
