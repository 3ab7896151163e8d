"""A session's memory: its weights, and the arena and pinned buffers that all its plans share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import Array
from partitioner.weights import Deferred, Stored, apply, computed, pieces

from ..device.protocol import Device, Memory
from ..plan import faults
from ..plan.arena import aligned
from ..plan.tensor import ABSOLUTE, Buffer, Tensor, scalar_bits
from .planner import Plan
from .program import Weight

Allocation = TypeVar("Allocation")
_SAMPLED = 64  # elements, by which weights are told apart before they are compared whole
_MOST_COMPARED = 8  # of those whose samples agree, or the time would be quadratic


def allocate(allocator: Callable[[int], Allocation], what: str, needed: int, had: int = 0) -> Allocation:
    """Grows by half at least, so that steadily growing inputs move it only a few times."""
    for nbytes in sorted({max(needed, had * 3 // 2), needed}, reverse=True):
        try:
            return allocator(nbytes)
        except MemoryError:
            continue
    raise errors.Fail(f"out of memory: cannot allocate {needed:,} bytes for {what}")


def _first_twins(weights: Sequence[Weight]) -> list[Weight]:
    """For each, the first that is stored alike. Branches and bodies often have their own copy of one weight."""
    alike, firsts = defaultdict[object, list[Weight]](list), []
    for weight in weights:
        x = weight.array
        sample = x if isinstance(x, Deferred) else apply(_sample, [x]) if weight.shared else weight
        earlier = alike[x.shape, x.dtype, weight.order, sample]
        first = next((each for each in earlier if each.array is x or _are_equal(each.array, x)), None)
        if first is None and len(earlier) < _MOST_COMPARED:
            earlier.append(weight)
        firsts.append(first or weight)
    return firsts


def _sample(x: Array) -> bytes:
    return x.flat[:: x.size // _SAMPLED + 1].tobytes()


def _are_equal(a: Stored, b: Stored) -> bool:
    return all(x.tobytes() == y.tobytes() for x, y in zip(pieces(computed(a)), pieces(computed(b))))


def upload_weights(device: Device, weights: Sequence[Weight]) -> tuple[Memory, list[Tensor]]:
    """One allocation holds them all, since the driver rounds each large one up to 2 MB."""
    firsts = _first_twins(weights)
    total = sum(aligned(weight.array.nbytes) for weight in set(firsts))
    memory = allocate(device.allocate, "the weights", max(total, 1))
    tensors, address = {}, memory.address
    for weight in dict.fromkeys(firsts):
        tensors[weight] = _upload(device, weight, address)
        address += aligned(weight.array.nbytes)
    return memory, [tensors[weight] for weight in firsts]


def _upload(device: Device, weight: Weight, address: int) -> Tensor:
    order = weight.order or range(weight.array.ndim)
    array = computed(weight.array).transpose(order)
    buffer = Buffer(array.nbytes, ABSOLUTE, address)
    buffer.scalar = scalar_bits(array)
    for piece in pieces(array) if array.size else ():
        device.upload(address, piece.ctypes.data, piece.nbytes)
        device.wait()  # the piece may be a temporary
        address += piece.nbytes
    return Tensor(buffer, array.dtype, array.shape).unpermute(order)


class Workspace:
    """Grows to fit each plan. A captured graph holds its addresses, so `before_moving` must drop them all."""

    def __init__(self, device: Device, before_moving: Callable[[], None]) -> None:
        self._device, self._before_moving = device, before_moving
        self._arena: Memory | None = None
        self.bases = (0, 0)  # of the regions ABSOLUTE and ARENA
        self.device_bytes = 0
        self.incoming = self.outgoing = np.empty(0, np.uint8)

    def fits(self, plan: Plan) -> bool:
        pinned = plan.upload_bytes <= len(self.incoming) and plan.download_bytes <= len(self.outgoing)
        return pinned and plan.arena_bytes <= self.device_bytes

    def fit(self, plan: Plan) -> None:
        """The device must be idle. The arena's contents are dead between segments."""
        self._before_moving()
        if (had := self.device_bytes) < plan.arena_bytes:
            self._arena, self.device_bytes = None, 0  # freed first, to lower the peak
            self._arena = allocate(self._device.allocate, "intermediate values", plan.arena_bytes, had)
            self.bases, self.device_bytes = (0, self._arena.address), self._arena.nbytes
            self.clear_fault()
        for name, nbytes in (("incoming", plan.upload_bytes), ("outgoing", plan.download_bytes)):
            if (had := len(getattr(self, name))) < nbytes:
                setattr(self, name, allocate(self._device.allocate_pinned, "pinned host memory", nbytes, had))

    def clear_fault(self) -> None:
        if self._arena is not None:
            self._device.zero(self._arena.address, faults.HEADER_BYTES)
