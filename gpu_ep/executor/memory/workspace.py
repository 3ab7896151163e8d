"""The memory that a run uses and no result stays in. Sessions on a GPU take turns with it, one run at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ...device.protocol import Device, Memory, Pinned
from ...lowering import faults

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


class Generation:
    """Lasts as long as a workspace's device memory stays where it is, which a captured graph depends on."""

    has_ended = False


class Workspace:
    """Grows to fit each plan. Only its keeper, the session that last grew its arena, keeps it alive between runs."""

    def __init__(self) -> None:
        self._tenancy: dict[None, object] = {}
        self._keeper: Callable[[], set[Workspace] | None] = lambda: None
        self.generation = Generation()
        self.empty()

    def __del__(self) -> None:
        if hasattr(self, "generation"):  # Ctrl-C can stop __init__
            self.generation.has_ended = True

    def lease(self, token: object) -> bool:
        """One atomic step, which may be repeated, so that neither a thread nor Ctrl-C can come between."""
        return self._tenancy.setdefault(None, token) is token

    def release(self, token: object) -> None:
        if self._tenancy.get(None) is token:
            self._tenancy.clear()

    def _move(self) -> None:
        self.generation.has_ended, self.generation = True, Generation()

    def empty(self) -> None:
        self._move()
        self.arena = self.scratch = _NOTHING
        self.incoming = self.outgoing = Pinned(0, 0, np.empty(0, np.uint8))

    @property
    def device_bytes(self) -> int:
        return self.arena.nbytes + self.scratch.nbytes

    def fits(self, arena_bytes: int, upload_bytes: int, download_bytes: int, device: Device) -> bool:
        pinned = upload_bytes <= self.incoming.nbytes and download_bytes <= self.outgoing.nbytes
        return pinned and arena_bytes <= self.arena.nbytes and device.scratch_bytes <= self.scratch.nbytes

    def fit(self, arena_bytes: int, device: Device, allocator: Callable[[int], Memory], kept: set[Workspace]) -> None:
        """The device must be idle. The arena's contents are dead between segments."""
        if self.scratch.nbytes < device.scratch_bytes:
            self._move()
            self.scratch = allocate(allocator, "the workspace of cuBLASLt", device.scratch_bytes)
        if (had := self.arena.nbytes) < arena_bytes:
            self._move()
            self.arena = _NOTHING  # freed first, to lower the peak
            (self._keeper() or set()).discard(self)
            self._keeper = weakref.ref(kept)
            kept.add(self)
            self.arena = allocate(allocator, "intermediate values", arena_bytes, had)
            self.clear_fault(device)

    def fit_pinned(self, upload_bytes: int, download_bytes: int, device: Device) -> None:
        """The device must be idle."""
        for name, nbytes in (("incoming", upload_bytes), ("outgoing", download_bytes)):
            if (had := getattr(self, name).nbytes) < nbytes:
                setattr(self, name, allocate(device.allocate_pinned, "pinned host memory", nbytes, had))

    def clear_fault(self, device: Device) -> None:
        if self.arena.nbytes:
            device.zero(self.arena.address, faults.HEADER_BYTES)
