"""Makes a segment's plan: runs its shape arithmetic, lowers its nodes, and lays out its memory and transfers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cpu_ep.dtypes import Array, DType, Shape
from partitioner.placement import Role

from ...device.protocol import Libraries
from ...lowering import faults
from ...lowering.recorder import Recorder, ShapesOnly
from ...lowering.steps import PlacedStep
from ...lowering.tensor import ARENA, BYTE, FIRST_SLOT, PACK_BYTES, Buffer, Tensor
from ..program.blocks import Block
from ..program.node_error import NODE_ERRORS, node_error
from ..program.program import Operation, Registers, holds
from ..program.schedule import Segment
from . import arena


class Key(NamedTuple):
    """All that a plan may know about a run, in the order of the segment's lists."""

    shape_inputs: tuple[Shape | None, ...]
    value_inputs: tuple[tuple[Shape, DType, bytes] | None, ...]
    live_in: tuple[Shape | None, ...]
    unchecked: bool = False  # earlier work may have reported a fault


class StagingEntry(NamedTuple):
    """A register's place in pinned memory."""

    register: int
    shape: Shape
    dtype: DType
    offset: int


class Transfer(NamedTuple):
    """One copy between the device and pinned memory."""

    device: Tensor
    offset: int
    nbytes: int
    interior: bool


@dataclass(eq=False)
class Plan:
    incoming: list[StagingEntry] = field(default_factory=list)
    uploads: list[Transfer] = field(default_factory=list)
    steps: Sequence[PlacedStep] = ()
    owners: list[tuple[int, Operation]] = field(default_factory=list)  # each with the number of steps up to its end
    has_checks: bool = False
    downloads: list[Transfer] = field(default_factory=list)
    outgoing: list[StagingEntry] = field(default_factory=list)
    exported: dict[int, Array] = field(default_factory=dict)
    live_out: list[tuple[int, Shape, DType]] = field(default_factory=list)
    arena_bytes: int = 0
    upload_bytes: int = 0  # of pinned memory
    download_bytes: int = 0


class _Measured(NamedTuple):
    """Stands in for an array whose contents the key lacks, so that nothing can read them."""

    shape: Shape


def make_plan(segment: Segment, key: Key, registers: Registers, libraries: Libraries, checks: faults.Numbers) -> Plan:
    """`registers` holds the constants and weights, and is this function's to fill."""
    plan, recorder = Plan(), Recorder(libraries, checks)
    dtypes: Sequence[Any] = segment.program.dtypes
    for register, shape in zip(segment.shape_inputs, key.shape_inputs):
        registers[register] = None if shape is None else _Measured(shape)
    for register, known in zip(segment.value_inputs, key.value_inputs):
        registers[register] = known and np.frombuffer(known[2], known[1]).reshape(known[0])
    for region, (register, shape) in enumerate(zip(segment.live_in, key.live_in), FIRST_SLOT):
        registers[register] = None if shape is None else Tensor(Buffer(0, region), dtypes[register], shape)

    for group, interior in [(segment.feeds, False), *(([pair], True) for pair in segment.uploads)]:
        _receive(plan, recorder, group, interior, registers, dtypes)
    _lower(plan, segment, recorder, registers)
    _send(plan, recorder, segment, registers, key.unchecked)
    for region, register in enumerate(segment.live_out, FIRST_SLOT + len(segment.live_in)):
        if (kept := registers[register]) is not None:
            if register not in segment.shape_only:
                recorder.deliver(kept, region, 0)
            plan.live_out.append((register, kept.shape, kept.dtype))
    for register in segment.exported:
        if registers[register] is not None:
            plan.exported[register] = array = np.array(registers[register])
            array.flags.writeable = False

    reserved = faults.HEADER_BYTES + plan.download_bytes - faults.RECORD_BYTES
    plan.arena_bytes = arena.lay_out(recorder.temporaries(), reserved)
    plan.steps, plan.has_checks = recorder.steps, bool(recorder.checks)
    return plan


def _receive(
    plan: Plan,
    recorder: Recorder,
    pairs: Sequence[tuple[int, int]],
    interior: bool,
    registers: Registers,
    dtypes: Sequence[Any],
) -> None:
    """Packs host values into one upload."""
    block, start = Buffer(0), arena.aligned(plan.upload_bytes, PACK_BYTES)
    for host, device in pairs:
        if registers[host] is None:
            continue
        offset = arena.aligned(block.nbytes, PACK_BYTES)
        registers[device] = tensor = Tensor(block, dtypes[device], registers[host].shape, offset=offset)
        if tensor.nbytes:
            plan.incoming.append(StagingEntry(host, tensor.shape, tensor.dtype, start + offset))
            block.nbytes = offset + tensor.nbytes
    if block.nbytes:
        whole = Tensor(block, BYTE, (block.nbytes,))
        recorder.use([block])
        plan.uploads.append(Transfer(whole, start, block.nbytes, interior))
        plan.upload_bytes = start + block.nbytes


def _lower(plan: Plan, segment: Segment, recorder: Recorder, registers: Registers) -> None:
    (templates := segment.templates).age()
    with np.errstate(all="ignore"):
        for block in segment.blocks:
            if block.predicate and not holds(block.predicate, registers):
                continue
            inputs = [registers[register] for register in block.inputs]
            outputs = templates.lower(recorder, block.kind, functools.partial(_lower_block, block, registers), inputs)
            for register, value in zip((*block.inputs, *block.outputs), (*inputs, *outputs)):  # no stand-in may stay
                registers[register] = value
            plan.owners.append((len(recorder.steps), block.operations[-1]))


def _lower_block(block: Block, registers: Registers, recorder: Recorder, inputs: Sequence[Any]) -> list[Any]:
    read = registers.__getitem__
    for register, value in zip(block.inputs, inputs):
        registers[register] = value
    for operation in block.operations:
        try:
            if operation.role is Role.GPU:
                recorder.node, target = operation.label, ShapesOnly() if operation.shape_only else recorder
                results = operation.function(target, *map(read, operation.inputs))
            else:
                results = operation.function(*map(read, operation.inputs))
        except NODE_ERRORS as error:
            raise node_error(operation, error) from error
        for register, result in zip(operation.outputs, (results,) if type(results) is Tensor else results):
            registers[register] = result
    return list(map(read, block.outputs))


def _send(plan: Plan, recorder: Recorder, segment: Segment, registers: Registers, unchecked: bool) -> None:
    """Lays the results out after the fault record, as in pinned memory. Fetches share a download, as do read-backs."""
    record = faults.RECORD.buffer
    end = faults.RECORD_BYTES
    spans: list[tuple[int, int, bool]] = []
    groups: dict[object, list[tuple[int, int]]] = {}
    for each in segment.downloads:
        if holds(each.predicate, registers):
            groups.setdefault(each.read_back or each, []).append((each.outputs[0], each.inputs[0]))
    for group, interior in [(segment.fetches, False), *((pairs, True) for pairs in groups.values())]:
        start = arena.aligned(end, PACK_BYTES)
        for host, device in group:
            tensor = registers[device]
            offset = arena.aligned(end, PACK_BYTES) if tensor.nbytes else 0
            plan.outgoing.append(StagingEntry(host, tensor.shape, tensor.dtype, offset))
            if tensor.nbytes:
                recorder.deliver(tensor, ARENA, record.offset + offset)
                end = offset + tensor.nbytes
        if end > start:
            spans.append((start, end, interior))
    if spans and (unchecked or recorder.checks):  # the record rides with the first download, or else waits for one
        spans[0] = (0, *spans[0][1:])
    plan.downloads = [Transfer(faults.RECORD.view((), (), at), at, to - at, interior) for at, to, interior in spans]
    plan.download_bytes = end
