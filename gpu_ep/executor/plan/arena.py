"""Lays out a plan's temporaries once, for every shape that it serves.

Buffers whose lifetimes do not meet share a slot, which is as large as the largest of them. That is right for any sizes.
A slot keeps its room from run to run, and grows in steps, so addresses seldom move.
"""

from __future__ import annotations

import bisect
import operator
from collections.abc import Sequence
from itertools import accumulate

from cpu_ep.shapes.size import aligned, is_size, largest, peek, power_of_two_above

from ...lowering.tensor import ALIGNMENT, Buffer

_TRIED_SLOTS = 48  # of the largest, and as many of the smallest, or a wide graph would take quadratic time
_LEAST_ROOM, _LARGEST_DOUBLED = 4 << 10, 2 << 20


class _Slot:
    def __init__(self, region: int) -> None:
        self.region, self.sizes = region, list[int]()
        self._uses: list[int] = []  # each buffer's first and last, in order

    def take(self, buffer: Buffer) -> bool:
        """False if it is in use while the buffer lives."""
        uses = self._uses
        at = bisect.bisect_left(uses, buffer.first_use)
        if at % 2 or (at < len(uses) and uses[at] <= buffer.last_use):
            return False
        uses[at:at] = buffer.first_use, buffer.last_use
        self.sizes.append(buffer.room)
        buffer.region = self.region
        return True


def assign_slots(buffers: Sequence[Buffer], first_region: int) -> list[int]:
    """Gives each buffer a slot as its region, and returns the bytes that each slot needs."""
    slots: list[_Slot] = []
    for buffer in sorted(buffers, key=lambda each: -peek(each.room)):
        tried = slots if len(slots) <= 2 * _TRIED_SLOTS else slots[:_TRIED_SLOTS] + slots[-_TRIED_SLOTS:]
        if not any(slot.take(buffer) for slot in tried):
            slots.append(_Slot(first_region + len(slots)))
            slots[-1].take(buffer)
    return [largest(*slot.sizes) for slot in slots]


class Arena:
    """The room that each slot has now. The first holds the fault record and the results that are downloaded."""

    def __init__(self, needs: Sequence[int]) -> None:
        self._may_grow = list(map(is_size, needs))
        self.fit_tightly([0] * len(needs))

    def holds(self, needs: Sequence[int]) -> bool:
        return all(map(operator.le, needs, self._rooms))

    def grow(self, needs: Sequence[int]) -> None:
        rooms = [_with_spare(need) if may_grow else need for need, may_grow in zip(needs, self._may_grow)]
        self.fit_tightly(list(map(max, rooms, self._rooms)))

    def fit_tightly(self, needs: Sequence[int]) -> None:
        rooms = [aligned(need, ALIGNMENT) for need in needs]
        _, *starts, nbytes = accumulate(rooms, initial=0)
        self._rooms, self.starts, self.nbytes = rooms, tuple(starts), nbytes  # those after the first


def _with_spare(nbytes: int) -> int:
    """Twice as much at most, and an eighth more at most for a large slot."""
    above = power_of_two_above(nbytes)
    return max(above, _LEAST_ROOM) if nbytes <= _LARGEST_DOUBLED else aligned(nbytes, above // 16)
