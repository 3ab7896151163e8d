"""Device values that outlive a segment, and the pool that their memory comes from."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections import defaultdict
from math import prod

from cpu_ep.dtypes import DType, Shape

from ...device.protocol import Memory
from ..plan.arena import ALIGNMENT, aligned

Idle = list[tuple[int, Memory]]  # a heap, by age
_IDLE_BYTES_ALWAYS_KEPT, _IDLE_TO_BUSY = 64 << 20, 3


class DeviceArray:
    """A dense tensor, written once. Its memory goes `home` when nothing refers to it, which one stream makes safe."""

    __slots__ = ("_block", "address", "dtype", "home", "shape")

    def __init__(self, block: tuple[int, Memory], home: Idle, shape: Shape, dtype: DType) -> None:
        self._block, self.home, self.address, self.shape, self.dtype = block, home, block[1].address, shape, dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __del__(self) -> None:
        if hasattr(self, "home"):  # Ctrl-C can stop __init__
            heapq.heappush(self.home, self._block)


@functools.lru_cache(256)
def block_size(nbytes: int) -> int:
    """At most a quarter more."""
    return aligned(nbytes or 1, max(ALIGNMENT, 1 << nbytes.bit_length() >> 3))


class Pool:
    """Hands out the oldest idle block of a size, so that a repeated run gets the addresses that its graphs hold."""

    def __init__(self) -> None:
        self._idle: dict[int, Idle] = defaultdict(list)
        self._ages = itertools.count()
        self._most_busy_bytes = self.device_bytes = 0

    def take(self, size: int, shape: Shape, dtype: DType) -> DeviceArray | None:
        idle = self._idle[size]
        return DeviceArray(heapq.heappop(idle), idle, shape, dtype) if idle else None

    def add(self, memory: Memory, shape: Shape, dtype: DType) -> DeviceArray:
        self.device_bytes += memory.nbytes
        return DeviceArray((next(self._ages), memory), self._idle[memory.nbytes], shape, dtype)

    def put_back(self, block: tuple[int, Memory]) -> None:
        heapq.heappush(self._idle[block[1].nbytes], block)

    def should_free_before(self, size: int) -> bool:
        """Whether so much lies idle that it should go before a new block is added."""
        idle_bytes = sum(each * len(blocks) for each, blocks in self._idle.items())
        self._most_busy_bytes = max(self._most_busy_bytes, self.device_bytes - idle_bytes + size)
        return idle_bytes > _IDLE_BYTES_ALWAYS_KEPT + _IDLE_TO_BUSY * self._most_busy_bytes

    def free_idle(self) -> None:
        """No work may be pending on it. Other threads can return blocks meanwhile."""
        for size, blocks in self._idle.items():
            while blocks:
                self.device_bytes -= size
                blocks.pop()
