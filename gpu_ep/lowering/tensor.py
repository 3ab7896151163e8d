"""Device tensors as a plan sees them: strided views of buffers that have no address yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import Array, DType, Shape
from cpu_ep.shapes.axes import Span, same_shape
from cpu_ep.shapes.size import gcd
from cpu_ep.shapes.size_array import SizeArray

BYTE = np.dtype(np.uint8)
_IMPOSSIBLE_BYTES = 1 << 48
VECTOR_BYTES = 16  # the widest load, and the alignment that every buffer has at least
ALIGNMENT = 256  # of slots and allocations

# A buffer's address is its region's plus its offset. KEPT holds the results of a plan's prologue. From FIRST_VALUE on
# come the values that enter and leave a segment on the device, and then the slots of its temporaries.
ABSOLUTE, ARENA, KEPT, FIRST_VALUE = 0, 1, 2, 3


class Buffer:
    """Bytes that are written once. One without a region is given a slot of the arena when its plan is complete."""

    first_use = last_use = -1
    # Some are written only if a kernel needs their address, since many readers can do without.
    write_later: Callable[[Buffer], Iterable[Any]] | None = None  # gives the steps
    scalar: int | None = None  # the bits of its only element, if the host knows them
    counts_from: int | None = None  # it holds this integer and those that follow
    copy_of: Tensor | None = None  # it is this view made dense
    original: Tensor | None = None  # the same, also once the copy has been made
    copies_owed = 0  # that one, and those behind it

    def __init__(self, nbytes: int, region: int | None = None, offset: int = 0) -> None:
        if nbytes >= _IMPOSSIBLE_BYTES:
            raise errors.InvalidArgument(f"a tensor of {nbytes:,} bytes is too large for any device")
        self.nbytes, self.region, self.offset = nbytes, region, offset
        self.room = nbytes  # or more, if a library reaches beyond its end


def scalar_bits(array: Array) -> int | None:
    if array.size != 1:
        return None
    return array.bits[0] if isinstance(array, SizeArray) else int.from_bytes(array.tobytes(), "little", signed=True)


def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


class Tensor:
    """`strides` are in elements, and may be zero or negative. `offset` is in bytes."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(self, buffer: Buffer, dtype: DType, shape: Shape, strides: Shape | None = None, offset: int = 0):
        self.buffer, self.dtype, self.shape, self.offset = buffer, dtype, shape, offset
        self.strides = dense_strides(shape) if strides is None else strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def alignment(self) -> int:
        return gcd(self.offset, VECTOR_BYTES)

    @property
    def has_aligned_rows(self) -> bool:
        """Every run along the last axis starts on a multiple of 16 bytes."""
        steps = [stride for extent, stride in zip(self.shape[:-1], self.strides) if extent != 1]
        return gcd(self.offset, self.dtype.itemsize * gcd(*steps)) % VECTOR_BYTES == 0

    @property
    def is_dense(self) -> bool:
        """Row-major, with no gaps."""
        wanted = dense_strides(self.shape)
        return (
            self.strides == wanted
            or 0 in self.shape
            or all(have == want or extent == 1 for have, want, extent in zip(self.strides, wanted, self.shape))
        )

    @property
    def first_count(self) -> int | None:
        """Its first element, if it is a view of a Range with step 1."""
        start = self.buffer.counts_from
        return None if start is None else start + self.offset // self.dtype.itemsize

    def uncopied(self) -> Tensor | None:
        """If this is the whole of a dense copy that has not been made yet, the view that it would be made from."""
        source = self.buffer.copy_of
        return source if source and (source.dtype, source.size) == (self.dtype, self.size) and self.is_dense else None

    def view(self, shape: Shape, strides: Shape | None = None, skip: int = 0) -> Tensor:
        """Other elements of the same buffer, starting `skip` elements further on."""
        return Tensor(self.buffer, self.dtype, shape, strides, self.offset + skip * self.dtype.itemsize)

    def permute(self, order: Sequence[int]) -> Tensor:
        return self.view(tuple([self.shape[axis] for axis in order]), tuple([self.strides[axis] for axis in order]))

    def unpermute(self, order: Sequence[int]) -> Tensor:
        return self.permute(sorted(range(len(order)), key=order.__getitem__))

    def take(self, axis: int, indices: Span) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        skip = indices.start * strides[axis] if indices.length else 0
        shape[axis] = indices.length
        if indices.step != 1 and indices.length > 1:  # a lone element's step may be enormous
            strides[axis] *= indices.step
        return self.view(tuple(shape), tuple(strides), skip)

    def broadcast_strides(self, shape: Shape) -> Shape:
        if same_shape(shape, self.shape):
            return self.strides
        added = len(shape) - len(self.shape)
        if added < 0 or any(have != 1 and have != want for have, want in zip(self.shape, shape[added:])):
            raise ValueError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        return (0,) * added + tuple([0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides)])

    def broadcast_to(self, shape: Shape) -> Tensor:
        return self.view(shape, self.broadcast_strides(shape))

    def memory_order(self, last: int | None = None) -> list[int]:
        """The axes from the largest stride to the smallest. Axes of size 1 and broadcast ones keep their place.

        The axis `last`, if given, is moved to the end.
        """
        order = list(range(self.ndim))
        moving = [axis for axis in order if self.shape[axis] > 1 and self.strides[axis]]
        for place, axis in zip(moving, sorted(moving, key=lambda axis: -abs(self.strides[axis]))):
            order[place] = axis
        return order if last is None else [*(axis for axis in order if axis != last), last]

    def try_reshape(self, shape: Shape) -> Tensor | None:
        """None if the elements would have to move."""
        if self.is_dense:
            return self.view(shape)
        old = [(extent, stride) for extent, stride in zip(self.shape, self.strides) if extent != 1]
        strides, left, step = [], 1, 1  # `left` elements, `step` apart, remain of the old axes taken so far
        for extent in reversed(shape):
            while left % extent:
                outer_extent, outer_stride = old.pop()
                if left == 1:
                    step = outer_stride
                elif outer_stride != left * step:
                    return None
                left *= outer_extent
            strides.append(step)
            left, step = left // extent, step * extent
        return self.view(shape, tuple(reversed(strides)))
