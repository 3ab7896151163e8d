"""Lays out a plan's temporaries once, for every shape that it serves.

Buffers whose lifetimes do not meet share a slot, which is as large as the largest of them. That is right for any sizes.
A slot keeps its room from run to run, and grows in steps, so addresses seldom move.
"""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from cpu_ep.shapes.size import aligned, is_size, largest, parts, peek, power_of_two_above

from ...lowering.tensor import ALIGNMENT, Buffer

_TRIED_SLOTS = 48  # of the largest, and as many of the smallest, or a wide graph would take quadratic time
_LEAST_ROOM, _LARGEST_DOUBLED = 4 << 10, 2 << 20


class _Slot:
    def __init__(self, buffer: Buffer) -> None:
        self.buffers, self.size = [buffer], peek(buffer.room)
        self._uses = [buffer.first_use, buffer.last_use]  # of each buffer, in order

    def _is_free_for(self, buffer: Buffer) -> bool:
        at = bisect.bisect_left(self._uses, buffer.first_use)
        return at % 2 == 0 and (at == len(self._uses) or self._uses[at] > buffer.last_use)

    def take_in(self, other: _Slot) -> bool:
        """False if the two are ever in use together."""
        if not all(map(self._is_free_for, other.buffers)):
            return False
        for buffer in other.buffers:
            at = bisect.bisect_left(self._uses, buffer.first_use)
            self._uses[at:at] = buffer.first_use, buffer.last_use
        self.buffers += other.buffers
        return True


def _merged(slots: Iterable[_Slot]) -> list[_Slot]:
    """From the largest down, each joins the first that has no use for its room meanwhile."""
    kept: list[_Slot] = []
    for slot in sorted(slots, key=lambda each: -each.size):
        tried = kept if len(kept) <= 2 * _TRIED_SLOTS else kept[:_TRIED_SLOTS] + kept[-_TRIED_SLOTS:]
        if not any(each.take_in(slot) for each in tried):
            kept.append(slot)
    return kept


def assign_slots(buffers: Sequence[Buffer], first_region: int) -> list[int]:
    """Gives each buffer a slot as its region, and returns the bytes that each slot needs.

    Buffers that grow in proportion share slots first. Otherwise those that are small now, such as the attention scores
    of a short sentence, would be scattered over many slots, and make them all large later.
    """
    proportional = defaultdict[object, list[_Slot]](list)
    for buffer in buffers:
        proportional[parts(buffer.nbytes)[1]].append(_Slot(buffer))
    slots = _merged(slot for alike in proportional.values() for slot in _merged(alike))
    for region, slot in enumerate(slots, first_region):
        for buffer in slot.buffers:
            buffer.region = region
    return [largest(*[buffer.room for buffer in slot.buffers]) for slot in slots]


class Arena:
    """The room that each slot has now. The first holds the fault record and the results that are downloaded."""

    def __init__(self, needs: Sequence[int]) -> None:
        self._may_grow = list(map(is_size, needs))
        self.empty()

    def empty(self) -> None:
        self._set([0] * len(self._may_grow))

    def holds(self, needs: Sequence[int]) -> bool:
        return all(map(operator.le, needs, self._rooms))

    def grow(self, needs: Sequence[int], spare: bool = True) -> None:
        rooms = [_with_spare(need) if spare and may_grow else need for need, may_grow in zip(needs, self._may_grow)]
        self._set(list(map(max, rooms, self._rooms)))

    def _set(self, needs: Sequence[int]) -> None:
        rooms = [aligned(need, ALIGNMENT) for need in needs]
        _, *starts, nbytes = accumulate(rooms, initial=0)
        self._rooms, self.starts, self.nbytes = rooms, tuple(starts), nbytes  # those after the first


def _with_spare(nbytes: int) -> int:
    """Twice as much at most, and an eighth more at most for a large slot."""
    above = power_of_two_above(nbytes)
    return max(above, _LEAST_ROOM) if nbytes <= _LARGEST_DOUBLED else aligned(nbytes, above // 16)
