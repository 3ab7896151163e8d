"""The memory that a run uses and no result stays in. Sessions on a GPU take turns with it, one run at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ...device.protocol import Device, Memory
from ...lowering import faults
from ..plan.planner import Plan

Allocation = TypeVar("Allocation")
_NOTHING = Memory(0, 0, None)


class OutOfMemory(MemoryError):
    def __init__(self, nbytes: int, what: str) -> None:
        super().__init__(f"out of memory: cannot allocate {nbytes:,} bytes for {what}")
        self.nbytes = nbytes


def allocate(allocator: Callable[[int], Allocation], what: str, needed: int, had: int = 0) -> Allocation:
    """Grows by half at least, so that steadily growing inputs move it only a few times."""
    for nbytes in sorted({max(needed, had * 3 // 2), needed}, reverse=True):
        try:
            return allocator(nbytes)
        except MemoryError:
            continue
    raise OutOfMemory(needed, what)


class Placement:
    """Lives for as long as a workspace's buffers stay where they are, which a captured graph depends on."""


class Workspace:
    """Grows to fit each plan. Only its keeper, the session that last grew its arena, keeps it alive between runs."""

    def __init__(self) -> None:
        self._tenancy: dict[None, object] = {}
        self._keeper: Callable[[], set[Workspace] | None] = lambda: None
        self.empty()

    def lease(self, token: object) -> bool:
        """One atomic step, which may be repeated, so that neither a thread nor Ctrl-C can come between."""
        return self._tenancy.setdefault(None, token) is token

    def release(self, token: object) -> None:
        if self._tenancy.get(None) is token:
            self._tenancy.clear()

    def _move(self) -> None:
        self._placement = placement = Placement()
        self.placement = weakref.ref(placement)

    def empty(self) -> None:
        self._move()
        self._arena = self.scratch = _NOTHING
        self.incoming = self.outgoing = np.empty(0, np.uint8)

    @property
    def bases(self) -> tuple[int, int]:
        """Of the regions ABSOLUTE and ARENA."""
        return 0, self._arena.address

    @property
    def device_bytes(self) -> int:
        return self._arena.nbytes + self.scratch.nbytes

    def fits(self, plan: Plan, arena_bytes: int, device: Device) -> bool:
        pinned = plan.upload_bytes <= len(self.incoming) and plan.download_bytes <= len(self.outgoing)
        return pinned and arena_bytes <= self._arena.nbytes and device.scratch_bytes <= self.scratch.nbytes

    def fit(
        self, plan: Plan, arena_bytes: int, device: Device, allocator: Callable[[int], Memory], kept: set[Workspace]
    ) -> None:
        """The device must be idle. The arena's contents are dead between segments."""
        self._move()
        if self.scratch.nbytes < device.scratch_bytes:
            self.scratch = allocate(allocator, "the workspace of cuBLASLt", device.scratch_bytes)
        if (had := self._arena.nbytes) < arena_bytes:
            self._arena = _NOTHING  # freed first, to lower the peak
            (self._keeper() or set()).discard(self)
            self._keeper = weakref.ref(kept)
            kept.add(self)
            self._arena = allocate(allocator, "intermediate values", arena_bytes, had)
            self.clear_fault(device)
        for name, nbytes in (("incoming", plan.upload_bytes), ("outgoing", plan.download_bytes)):
            if (had := len(getattr(self, name))) < nbytes:
                setattr(self, name, allocate(device.allocate_pinned, "pinned host memory", nbytes, had))

    def clear_fault(self, device: Device) -> None:
        if self._arena.nbytes:
            device.zero(self._arena.address, faults.HEADER_BYTES)
