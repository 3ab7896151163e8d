"""Makes a segment's plan: runs its shape arithmetic, lowers its nodes, and lays out its memory and transfers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cpu_ep.dtypes import Array, DType, Shape
from partitioner.placement import Role

from ..device.protocol import Libraries
from ..plan import arena, faults
from ..plan.recorder import Recorder, ShapesOnly
from ..plan.steps import PlacedStep
from ..plan.templates import Templates
from ..plan.tensor import ARENA, BYTE, PACK_BYTES, Buffer, Tensor
from .blame import BLAMEABLE, blame
from .blocks import Block
from .schedule import Segment

Registers = list[Any]


class Key(NamedTuple):
    """All that a plan may know about a run, in the order of the segment's lists."""

    measured: tuple[Shape, ...]
    read: tuple[tuple[Shape, DType, bytes], ...]
    resident: tuple[Shape, ...]


class Parcel(NamedTuple):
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
    incoming: list[Parcel] = field(default_factory=list)
    uploads: list[Transfer] = field(default_factory=list)
    steps: Sequence[PlacedStep] = ()
    checks: Sequence[faults.Check] = ()
    downloads: list[Transfer] = field(default_factory=list)
    outgoing: list[Parcel] = field(default_factory=list)
    exported: dict[int, Array] = field(default_factory=dict)
    kept: dict[int, Shape] = field(default_factory=dict)
    region_bytes: dict[int, int] = field(default_factory=dict)
    upload_bytes: int = 0  # of pinned memory
    download_bytes: int = 0


class _Measured(NamedTuple):
    """Stands in for an array whose contents the key lacks, so that nothing can read them."""

    shape: Shape


def make_plan(
    segment: Segment,
    key: Key,
    registers: Registers,
    dtypes: Sequence[Any],
    libraries: Libraries,
    templates: Templates,
) -> Plan:
    """`registers` holds the constants and weights, and is this function's to fill."""
    plan, recorder = Plan(), Recorder(libraries)
    for register, shape in zip(segment.measured, key.measured):
        registers[register] = _Measured(shape)
    for register, (shape, dtype, data) in zip(segment.read, key.read):
        registers[register] = np.frombuffer(data, dtype).reshape(shape)
    for (register, slot), shape in zip(segment.resident.items(), key.resident):
        registers[register] = Tensor(Buffer(0, slot), dtypes[register], shape)

    for group, interior in [(segment.feeds, False), *(([pair], True) for pair in segment.uploads)]:
        _receive(plan, recorder, group, interior, registers, dtypes)
    _lower(segment, recorder, registers, templates)
    _send(plan, recorder, segment, registers)
    for register, slot in segment.kept.items():
        kept = recorder.deliver(registers[register], slot, 0)
        plan.kept[register], plan.region_bytes[slot] = kept.shape, kept.nbytes
    for register in segment.exported:
        plan.exported[register] = array = np.array(registers[register])
        array.flags.writeable = False

    reserved = faults.HEADER_BYTES + plan.download_bytes - faults.RECORD_BYTES
    plan.region_bytes[ARENA] = arena.lay_out(recorder.temporaries(), reserved)
    plan.steps, plan.checks = recorder.steps, recorder.checks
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
        offset = arena.aligned(block.nbytes, PACK_BYTES)
        registers[device] = tensor = Tensor(block, dtypes[device], registers[host].shape, offset=offset)
        if tensor.nbytes:
            plan.incoming.append(Parcel(host, tensor.shape, tensor.dtype, start + offset))
            block.nbytes = offset + tensor.nbytes
    if block.nbytes:
        whole = Tensor(block, BYTE, (block.nbytes,))
        recorder.use([block])
        plan.uploads.append(Transfer(whole, start, block.nbytes, interior))
        plan.upload_bytes = start + block.nbytes


def _lower(segment: Segment, recorder: Recorder, registers: Registers, templates: Templates) -> None:
    with np.errstate(all="ignore"):
        for block in segment.blocks:
            inputs = [registers[register] for register in block.inputs]
            outputs = templates.lower(recorder, block.kind, functools.partial(_lower_block, block, registers), inputs)
            for register, value in zip((*block.inputs, *block.outputs), (*inputs, *outputs)):  # no stand-in may stay
                registers[register] = value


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
        except BLAMEABLE as error:
            raise blame(operation, error) from error
        for register, result in zip(operation.outputs, (results,) if type(results) is Tensor else results):
            registers[register] = result
    return list(map(read, block.outputs))


def _send(plan: Plan, recorder: Recorder, segment: Segment, registers: Registers) -> None:
    """Lays the results out after the fault record, as in pinned memory. The fetches share one download."""
    record = faults.RECORD.buffer
    end = faults.RECORD_BYTES
    spans: list[tuple[int, int, bool]] = []
    fetches = [(register, register) for register in segment.fetches]
    for group, interior in [(fetches, False), *(([pair], True) for pair in segment.downloads)]:
        start = arena.aligned(end, PACK_BYTES)
        for host, device in group:
            tensor = registers[device]
            offset = arena.aligned(end, PACK_BYTES) if tensor.nbytes else 0
            plan.outgoing.append(Parcel(host, tensor.shape, tensor.dtype, offset))
            if tensor.nbytes:
                recorder.deliver(tensor, ARENA, record.offset + offset)
                end = offset + tensor.nbytes
        if end > start:
            spans.append((start, end, interior))
    if recorder.checks:  # the record rides with the first download, or else is fetched alone
        spans[:1] = [(0, *spans[0][1:])] if spans else [(0, end, False)]
    plan.downloads = [Transfer(faults.RECORD.view((), (), at), at, to - at, interior) for at, to, interior in spans]
    plan.download_bytes = end
