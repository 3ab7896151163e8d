"""A session's memory: its weights, and the regions and pinned buffers that all its plans share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from cpu_ep import errors

from ..device.protocol import Device, Memory
from ..plan import faults
from ..plan.arena import aligned
from ..plan.tensor import ABSOLUTE, ARENA, Buffer, Tensor, scalar_bits
from .planner import Plan
from .program import Weight

Allocation = TypeVar("Allocation")


def _allocate(allocate: Callable[[int], Allocation], what: str, needed: int, had: int = 0) -> Allocation:
    """Grows by half at least, so that steadily growing inputs move it only a few times."""
    for nbytes in sorted({max(needed, had * 3 // 2), needed}, reverse=True):
        try:
            return allocate(nbytes)
        except MemoryError:
            continue
    raise errors.Fail(f"out of memory: cannot allocate {needed:,} bytes for {what}")


def upload_weights(device: Device, weights: Mapping[int, Weight]) -> tuple[Memory, dict[int, Tensor]]:
    """One allocation holds them all, since the driver rounds each large one up to 2 MB."""
    total = sum(aligned(weight.array.nbytes) for weight in weights.values())
    memory = _allocate(device.allocate, "the weights", max(total, 1))
    tensors, address = {}, memory.address
    for register, weight in weights.items():
        order = weight.order or range(weight.array.ndim)
        stored = np.asarray(weight.array.transpose(order), order="C")
        buffer = Buffer(stored.nbytes, ABSOLUTE, address)
        buffer.scalar = scalar_bits(stored)
        tensors[register] = Tensor(buffer, stored.dtype, stored.shape).unpermute(order)
        if stored.nbytes:
            device.upload(address, stored.ctypes.data, stored.nbytes)
            device.wait()  # `stored` may be a temporary
        address += aligned(stored.nbytes)
    return memory, tensors


class Workspace:
    """Grows to fit each plan. A captured graph holds its addresses, so `before_moving` must drop them all."""

    def __init__(self, device: Device, before_moving: Callable[[], None]) -> None:
        self._device, self._before_moving = device, before_moving
        self._regions: dict[int, Memory] = {}
        self.bases = [0, 0]
        self.incoming = self.outgoing = np.empty(0, np.uint8)

    @property
    def device_bytes(self) -> int:
        return sum(memory.nbytes for memory in self._regions.values())

    def fit(self, plan: Plan) -> None:
        for region, nbytes in plan.region_bytes.items():
            if region not in self._regions or self._regions[region].nbytes < nbytes:
                self._grow(region, max(nbytes, 1))
        for name, nbytes in (("incoming", plan.upload_bytes), ("outgoing", plan.download_bytes)):
            if (had := len(getattr(self, name))) < nbytes:
                self._before_moving()
                setattr(self, name, _allocate(self._device.allocate_pinned, "pinned host memory", nbytes, had))

    def _grow(self, region: int, nbytes: int) -> None:
        """Its contents are dead: a segment asks only for the arena, and for the slots that it is about to fill."""
        self._before_moving()
        had = self._regions.pop(region).nbytes if region in self._regions else 0  # freed first, to lower the peak
        self._regions[region] = _allocate(self._device.allocate, "intermediate values", nbytes, had)
        self.bases += [0] * (region + 1 - len(self.bases))
        self.bases[region] = self._regions[region].address
        if region == ARENA:
            self.clear_fault()

    def clear_fault(self) -> None:
        if ARENA in self._regions:
            self._device.zero(self.bases[ARENA], faults.HEADER_BYTES)
