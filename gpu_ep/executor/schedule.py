"""A program as a sequence of host phases and segments, with what enters and leaves each."""

from __future__ import annotations

import heapq
from collections.abc import Collection
from dataclasses import dataclass, field

from partitioner.placement import Role

from ..plan.recorder import Recorder
from ..plan.tensor import FIRST_SLOT
from .blocks import Block, cut_blocks
from .phases import assign_phases, needed_operations
from .program import ABSENT, Crossing, Operation, Program


@dataclass(eq=False)
class HostPhase:
    steps: list[tuple[Operation, list[int]]]  # each with the registers that die there
    cpu_nodes: int


@dataclass(eq=False)
class Segment:
    """A longest stretch of GPU work whose results the host does not need. Registers come as (host, device)."""

    blocks: list[Block] = field(default_factory=list)  # GPU nodes, and the shape arithmetic among them

    # A plan is keyed by these, and is made from its key alone, so it cannot be stale.
    measured: list[int] = field(default_factory=list)  # host values of which only the shape matters
    read: list[int] = field(default_factory=list)  # host values whose contents matter
    resident: dict[int, int] = field(default_factory=dict)  # device values of earlier segments, and their slots

    feeds: list[tuple[int, int]] = field(default_factory=list)
    uploads: list[tuple[int, int]] = field(default_factory=list)

    fetches: list[int] = field(default_factory=list)  # after the run, these device registers hold arrays
    downloads: list[tuple[int, int]] = field(default_factory=list)
    kept: dict[int, int] = field(default_factory=dict)  # device values for later segments, and their slots
    exported: list[int] = field(default_factory=list)  # results of its shape arithmetic that are needed later

    dying: list[int] = field(default_factory=list)  # host values that nothing reads afterwards


Stage = HostPhase | Segment


def build_schedule(program: Program, outputs: Collection[int]) -> list[Stage]:
    """Only the work that `outputs` depend on."""
    phases = assign_phases(program, needed_operations(program, outputs))
    grouped: list[list[Operation]] = [[] for _ in range(max(phases.values(), default=-1) + 1)]
    for operation, phase in phases.items():
        if operation.role is not Role.UPLOAD:  # the first segment that reads the value makes the copy
            grouped[phase].append(operation)

    last_read = _last_reads(program, grouped)
    slots = _Slots()
    stages: list[Stage] = []
    for phase, operations in enumerate(grouped):
        if not operations:
            continue
        if phase % 2 == 0:
            stages.append(_host_phase(operations, phase, last_read, outputs))
            continue
        segment, work = _find_entries(program, operations, slots.assigned)
        _find_exits(program, segment, operations, phase, last_read, outputs, slots)
        leaving = {*segment.fetches, *(device for _, device in segment.downloads), *segment.kept, *segment.exported}
        segment.blocks = cut_blocks(work, program.constants, leaving)
        stages.append(segment)
    return stages


def _last_reads(program: Program, grouped: list[list[Operation]]) -> dict[int, int]:
    last: dict[int, int] = {}
    for phase, operations in enumerate(grouped):
        for register in (register for operation in operations for register in operation.inputs):
            if register in program.sources:
                source, crossing = program.sources[register]
                if crossing is Crossing.ARGUMENT or register not in last:  # anything else is uploaded once
                    last[source] = phase
            last[register] = phase
    return last


def _host_phase(
    operations: list[Operation], phase: int, last_read: dict[int, int], outputs: Collection[int]
) -> HostPhase:
    steps, seen = [], {ABSENT, *outputs}
    for operation in reversed(operations):
        touched = {*operation.inputs, *operation.outputs} - seen
        steps.append((operation, [register for register in touched if last_read.get(register, phase) == phase]))
        seen |= touched
    return HostPhase(steps[::-1], sum(operation.role is Role.CPU for operation in operations))


def _find_entries(
    program: Program, operations: list[Operation], slots: dict[int, int]
) -> tuple[Segment, list[Operation]]:
    """Also returns the operations to lower: less the downloads, and with one for each value passed as an argument."""
    segment, work = Segment(), []
    made = {register for operation in operations for register in operation.outputs}
    measured, read, entered = dict[int, None](), dict[int, None](), set[int]()
    for operation in operations:
        for register in operation.inputs:
            if register in made or register == ABSENT or register in program.constants or register in program.weights:
                continue
            if register in slots:
                segment.resident[register] = slots[register]
            elif register not in program.sources:
                (measured if operation.metadata_only else read)[register] = None
            elif register not in entered:
                entered.add(register)
                source, crossing = program.sources[register]
                if crossing is Crossing.ARGUMENT:
                    work.append(_as_argument(operation, source, register))
                else:
                    (segment.feeds if crossing is Crossing.FEED else segment.uploads).append((source, register))
                if source not in made:
                    (read if crossing is Crossing.ARGUMENT else measured)[source] = None
        if operation.role is not Role.DOWNLOAD:
            work.append(operation)
    segment.measured, segment.read = [register for register in measured if register not in read], list(read)
    return segment, work


def _as_argument(reader: Operation, host: int, device: int) -> Operation:
    return Operation(
        reader.label, Role.GPU, Recorder.literal, (host,), (device,), False, False, False, Recorder.literal
    )


def _find_exits(
    program: Program,
    segment: Segment,
    operations: list[Operation],
    phase: int,
    last_read: dict[int, int],
    outputs: Collection[int],
    slots: _Slots,
) -> None:
    segment.downloads = [(each.outputs[0], each.inputs[0]) for each in operations if each.role is Role.DOWNLOAD]
    made = [x for operation in operations if operation.role is not Role.DOWNLOAD for x in operation.outputs]
    for register in (*made, *(device for _, device in (*segment.feeds, *segment.uploads))):
        read_later = last_read.get(register, phase) > phase
        if register not in program.on_device:
            if read_later or register in outputs:
                segment.exported.append(register)
            continue
        if register in outputs:
            segment.fetches.append(register)
        if read_later:
            segment.kept[register] = slots.assign(register, phase, last_read[register])
    entered = (*segment.measured, *segment.read)
    segment.dying = [register for register in entered if last_read[register] == phase and register not in outputs]


class _Slots:
    """Regions for the values that cross segments, reused once a value has died. The arena may move between two."""

    def __init__(self) -> None:
        self.assigned: dict[int, int] = {}
        self._busy: list[tuple[int, int]] = []  # until which phase, and the region

    def assign(self, register: int, phase: int, last_phase: int) -> int:
        free = self._busy and self._busy[0][0] < phase
        self.assigned[register] = region = heapq.heappop(self._busy)[1] if free else FIRST_SLOT + len(self._busy)
        heapq.heappush(self._busy, (last_phase, region))
        return region
