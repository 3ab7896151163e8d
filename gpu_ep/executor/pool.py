"""Device values that outlive a segment, and the pool that their memory comes from."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable
from math import prod

from cpu_ep.dtypes import DType, Shape

from ..device.protocol import Device, Memory
from ..plan.arena import ALIGNMENT, aligned
from .memory import allocate

_Idle = list[tuple[int, Memory]]  # a heap, by age
_IDLE_BYTES_ALWAYS_KEPT, _IDLE_TO_BUSY = 64 << 20, 3


class DeviceArray:
    """A dense tensor, written once. Its memory goes back when nothing refers to it, which one stream makes safe."""

    __slots__ = ("_block", "_home", "address", "dtype", "shape")

    def __init__(self, block: tuple[int, Memory], home: _Idle, shape: Shape, dtype: DType) -> None:
        self._block, self._home, self.address, self.shape, self.dtype = block, home, block[1].address, shape, dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __del__(self) -> None:
        heapq.heappush(self._home, self._block)


@functools.lru_cache(256)
def _block_size(nbytes: int) -> int:
    """At most a quarter more."""
    return aligned(nbytes or 1, max(ALIGNMENT, 1 << nbytes.bit_length() >> 3))


class Pool:
    """Hands out the oldest idle block of a size, so that a repeated run gets the addresses that its graphs hold."""

    def __init__(self, device: Device, before_freeing: Callable[[], None]) -> None:
        self._device, self._before_freeing = device, before_freeing
        self._idle: dict[int, _Idle] = defaultdict(list)
        self._made = self._most_busy_bytes = self.device_bytes = 0

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        idle = self._idle[size := _block_size(prod(shape) * dtype.itemsize)]
        return DeviceArray(heapq.heappop(idle) if idle else self._new_block(size), idle, shape, dtype)

    def _new_block(self, size: int) -> tuple[int, Memory]:
        idle_bytes = sum(each * len(blocks) for each, blocks in self._idle.items())
        self._most_busy_bytes = max(self._most_busy_bytes, self.device_bytes - idle_bytes + size)
        if idle_bytes > _IDLE_BYTES_ALWAYS_KEPT + _IDLE_TO_BUSY * self._most_busy_bytes:
            self._free_idle()
        try:
            memory = self._device.allocate(size)
        except MemoryError:
            self._free_idle()
            memory = allocate(self._device.allocate, "intermediate values", size)
        self._made, self.device_bytes = self._made + 1, self.device_bytes + size
        return self._made, memory

    def _free_idle(self) -> None:
        self._device.wait()
        self._before_freeing()
        for size, blocks in self._idle.items():
            self.device_bytes -= size * len(blocks)
            blocks.clear()
