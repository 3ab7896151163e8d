"""Lets a graph, whose addresses are fixed, serve a caller whose addresses change: by copies to and from the arena."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..memory.device_tensor import DeviceTensor
from ..plan.arena import aligned
from ..plan.planner import Plan
from ..program.program import Registers
from ..program.schedule import Segment

_BYTES_WORTH_A_LAUNCH = 4 << 20  # a GPU copies about this much in the time that the host takes for one launch


class Slot(NamedTuple):
    """The place in the arena of one of the caller's tensors."""

    region: int  # counted from FIRST_SLOT
    address: int  # the caller's
    offset: int
    nbytes: int
    is_input: bool


def plan_slots(segment: Segment, plan: Plan, registers: Registers) -> Sequence[Slot]:
    """They follow the plan's own buffers. There are none if direct launches would cost less than the copies."""
    slots, end = [], plan.arena_bytes
    for region, register in enumerate(segment.regions):
        if type(tensor := registers[register]) is DeviceTensor:
            slots.append(Slot(region, tensor.address, aligned(end), tensor.nbytes, region < len(segment.live_in)))
            end = aligned(end) + tensor.nbytes
    return slots if end - plan.arena_bytes <= _BYTES_WORTH_A_LAUNCH * len(plan.steps) else ()
