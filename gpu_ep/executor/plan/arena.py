"""Gives each temporary buffer an offset in the arena, reusing the room of those that have died."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Sequence

from ...lowering.tensor import ARENA, Buffer

ALIGNMENT = 256
# Packing tightly takes quadratic time, which only a large arena repays.
_WORTH_PACKING, _MOST_PACKED = 32 << 20, 1000


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment


class _Gaps:
    """The free ranges below `top`, sorted."""

    def __init__(self, top: int) -> None:
        self.top = top
        self._gaps: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        """The tightest gap that fits, or else room at the top."""
        gaps = self._gaps
        if fitting := [(end - start, index) for index, (start, end) in enumerate(gaps) if end - start >= nbytes]:
            size, index = min(fitting)
            start, end = gaps[index]
            gaps[index : index + 1] = [(start + nbytes, end)] if size > nbytes else []
            return start
        start = gaps.pop()[0] if gaps and gaps[-1][1] == self.top else self.top
        self.top = start + nbytes
        return start

    def give_back(self, start: int, end: int) -> None:
        gaps = self._gaps
        index = bisect.bisect(gaps, (start, end))
        if index < len(gaps) and gaps[index][0] == end:
            end = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        gaps.insert(index, (start, end))


def lay_out(buffers: Sequence[Buffer], start: int) -> int:
    """Places the buffers, which come in order of first use, from `start` on. Returns the arena's size."""
    size = _in_order_of_use(buffers, start)
    if size > _WORTH_PACKING and len(buffers) <= _MOST_PACKED:
        offsets, packed_size = _largest_first(buffers, start)
        if packed_size < size:
            for buffer, offset in offsets.items():
                buffer.offset = offset
            return packed_size
    return size


def _largest_first(buffers: Sequence[Buffer], start: int) -> tuple[dict[Buffer, int], int]:
    """Each goes as low as it can. Small buffers then cannot split the room that large ones take turns in."""
    offsets, placed, top = {}, list[tuple[int, int, int, int]](), aligned(start)
    for buffer in sorted(buffers, key=lambda each: -each.nbytes):
        offset, nbytes, first, last = aligned(start), aligned(buffer.nbytes), buffer.first_use, buffer.last_use
        for low, high in [(low, high) for low, high, since, until in placed if since <= last and first <= until]:
            if offset + nbytes <= low:
                break
            offset = max(offset, high)
        bisect.insort(placed, (offset, offset + nbytes, first, last))
        offsets[buffer], top = offset, max(top, offset + nbytes)
    return offsets, top


def _in_order_of_use(buffers: Sequence[Buffer], start: int) -> int:
    gaps = _Gaps(aligned(start))
    alive: list[tuple[int, int, int]] = []
    for buffer in buffers:
        while alive and alive[0][0] < buffer.first_use:
            gaps.give_back(*heapq.heappop(alive)[1:])
        nbytes = aligned(max(buffer.nbytes, 1))
        buffer.region, buffer.offset = ARENA, gaps.take(nbytes)
        heapq.heappush(alive, (buffer.last_use, buffer.offset, buffer.offset + nbytes))
    return gaps.top
