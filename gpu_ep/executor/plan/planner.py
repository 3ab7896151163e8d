"""Makes a segment's plan: runs its shape arithmetic, lowers its nodes, and lays out its memory and transfers."""

import functools
import itertools
import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from cpu_ep.dtypes import Shape
from cpu_ep.shapes.size import aligned, largest
from cpu_ep.shapes.size_array import SizeArray
from partitioner.placement.roles import Role

from ...device.protocol import Libraries, Matmul
from ...lowering import faults
from ...lowering.caches import IN_PLACE, with_capacity
from ...lowering.recorder import Recorder, ShapesOnly
from ...lowering.steps import Launch, LibraryCall, Step
from ...lowering.tensor import ARENA, FIRST_VALUE, VECTOR_BYTES, Buffer, Tensor
from ..program.node_error import NODE_ERRORS, node_error
from ..program.program import Operation, Registers, holds
from ..program.schedule import Segment
from . import arena, buckets, moves, shape_arithmetic
from .buckets import Steadiness
from .inputs import Inputs, plain_inputs, traced_inputs
from .plan import Alike, Instance, Plan, Split, StagingEntry, Transfer
from .prologue import split_prologue
from .table import Table
from .trace import Trace
from .work import Work, temporaries

log = logging.getLogger("gpu_ep")

_FEWEST_STEPS_OF_A_GRAPH = 8  # for a part of a plan; fewer cost as little when launched directly


class _ShapeOnly(NamedTuple):
    """Stands in for an array whose contents the inputs lack, so that nothing can read them."""

    shape: Shape


def make_plan(
    segment: Segment,
    inputs: Inputs,
    ties: Sequence[int],
    constants: Registers,
    device: Libraries,
    checks: faults.Numbers,
    may_keep: bool,
) -> tuple[Plan, Instance]:
    """It is given the inputs and nothing else of the run, and they reach it only as Sizes, so it cannot be stale."""
    planner = functools.partial(Planner, segment, constants, device, checks, may_keep)
    try:
        return planner().plan(inputs, functools.partial(traced_inputs, ties))
    except Exception as error:  # plain integers give the error that a user should see, or else a plan for one shape
        cause = repr(error)
    planned = planner().plan(inputs, plain_inputs)
    log.info("a plan serves only one shape, since tracing it failed: %s", cause)
    return planned


class Planner:
    def __init__(
        self, segment: Segment, constants: Registers, device: Libraries, checks: faults.Numbers, may_keep: bool = True
    ) -> None:
        self._segment, self._registers, self._device, self._may_keep = segment, list(constants), device, may_keep
        self._dtypes: Sequence[Any] = segment.program.dtypes
        self._trace, self._recorder = Trace(), Recorder(device, checks, segment.keeps_nans)
        self._incoming, self._outgoing = list[StagingEntry](), list[StagingEntry]()
        self._uploads: list[tuple[Buffer, Transfer]] = []  # whose ends on the device are known once the slots are
        self._owners: list[Operation | None] = []  # for each step that has been recorded
        self.steps: list[Step] = []  # of the finished plan, which keeps only their words
        self._upload_bytes, self._download_bytes = 0, faults.RECORD_BYTES

    def plan(self, inputs: Inputs, read: Callable[[Segment, Inputs, Trace], Iterator[Any]]) -> tuple[Plan, Instance]:
        segment, recorder, trace = self._segment, self._recorder, self._trace
        self._enter(iter(list(read(segment, inputs, trace))))  # Ctrl-C would be lost in an unfinished generator
        for group, interior in [(segment.feeds, False), *(([pair], True) for pair in segment.uploads)]:
            self._receive(group, interior)
        self._open_caches()
        with np.errstate(all="ignore"):
            for operation in segment.operations:
                if holds(operation.predicate, self._registers):
                    self._lower(operation)
        trace.node = "the outputs"
        downloads, live_out = self._send(), self._keep()
        recorder.finish()
        uploaded = [block for block, _ in self._uploads]
        works, prologue, kept_bytes = self._arrange(uploaded)
        self.steps = steps = [cast(Step, work.step) for work in works]
        bucketed = {step: self._bucket(step) for step in dict.fromkeys(steps)}  # a step may be repeated
        steadiness = [bucketed[step] for step in steps]

        first_slot = FIRST_VALUE + len(segment.regions)
        slots = arena.assign_slots(temporaries(steps, uploaded), first_slot)
        needs = (faults.RECORD.buffer.offset + self._download_bytes, *slots)
        table = Table(steps, first_slot + len(slots), self._device, trace.source)
        uploads = [each._replace(region=block.region or 0, start=block.offset) for block, each in self._uploads]
        general = Instance(
            sizes=tuple(table.sizes),
            problems=table.problems,
            most_blocks=largest(0, *[step.geometry[0] for step in steps if isinstance(step, Launch)]),
            slot_bytes=needs,
            kept_bytes=kept_bytes,
            incoming=self._incoming,
            uploads=uploads,
            upload_bytes=self._upload_bytes,
            downloads=downloads,
            outgoing=self._outgoing,
            download_bytes=self._download_bytes,
            live_out=live_out,
            exported=self._export(),
        )
        del table.sizes, table.problems
        plan = Plan(
            segment=segment,
            evaluate=trace.compile(len(inputs), general),
            condition=trace.condition,
            table=table,
            arena=arena.Arena(needs),
            splits=_splits(table, steadiness, 0),
            prologue=prologue,
            prologue_sizes=_picker(table.sizes_of(table.stretch(0, prologue))),
            body_splits=_splits(table, steadiness, prologue) if prologue else (),
            owners=[work.operation for work in works],
            has_checks=bool(recorder.checks),
        )
        instance = plan.evaluate(inputs)
        assert isinstance(instance, Instance), "a plan must serve the shapes that it was made from"
        for problem in instance.problems:
            if isinstance(problem, Matmul):  # so that the device knows by now what scratch memory it needs
                self._device.prepare_matmul(problem)
        return plan, instance

    def _enter(self, values: Iterator[Any]) -> None:
        segment, registers = self._segment, self._registers
        for register, shape in zip(segment.shape_inputs, values):
            registers[register] = None if shape is None else _ShapeOnly(shape)
        for (region, register), shape in zip(enumerate(segment.live_in, FIRST_VALUE), values):
            registers[register] = None if shape is None else Tensor(Buffer(0, region), self._dtypes[register], shape)
        for register, array in zip(segment.value_inputs, values):
            registers[register] = array
        self._trace.node = "the feeds"

    def _receive(self, pairs: Sequence[tuple[int, int]], interior: bool) -> None:
        """Packs host values into one upload."""
        block, start, end = Buffer(0), aligned(self._upload_bytes, VECTOR_BYTES), 0
        for host, device in pairs:
            if self._registers[host] is None:
                continue
            offset = aligned(end, VECTOR_BYTES)
            tensor = Tensor(block, self._dtypes[device], self._registers[host].shape, offset=offset)
            self._registers[device] = tensor
            if tensor.nbytes:
                self._incoming.append(StagingEntry(host, tensor.shape, tensor.dtype, start + offset))
                end = offset + tensor.nbytes
        if end:
            block.nbytes = block.room = end
            self._uploads.append((block, Transfer(start, end, interior, region=0, start=0)))
            self._upload_bytes = start + end

    def _open_caches(self) -> None:
        registers = self._registers
        for cache in self._segment.caches:
            mode, capacity = registers[cache.state].shape
            if capacity:
                registers[cache.twin] = with_capacity(registers[cache.twin], cache.axis, capacity)
            self._recorder.pasts[registers[cache.twin]] = mode, capacity

    def _lower(self, operation: Operation) -> None:
        recorder, inputs = self._recorder, [self._registers[register] for register in operation.inputs]
        recorder.node = self._trace.node = operation.label
        try:
            if operation.role is Role.GPU:
                results = operation.function(ShapesOnly() if operation.shape_only else recorder, *inputs)
            else:
                results = shape_arithmetic.evaluate(operation, inputs)
        except NODE_ERRORS as error:
            raise node_error(operation, error) from error
        for register, result in zip(operation.outputs, (results,) if type(results) is Tensor else results):
            self._registers[register] = result
        self._owners += [operation] * (len(recorder.steps) - len(self._owners))

    def _arrange(self, uploaded: Sequence[Buffer]) -> tuple[list[Work], int, int]:
        """The steps in their final order, how many of them are the prologue, and the bytes that it keeps."""
        recorder, trace = self._recorder, self._trace
        recorded = itertools.zip_longest(recorder.steps, self._owners)
        works = [Work(step, owner, recorder.pending.get(step)) for step, owner in recorded]
        *parts, kept_bytes = split_prologue(works, uploaded) if self._may_keep else ([], works, 0)

        def keeps_bucket(step: Step, instead: Step) -> bool:
            return not (self._segment.is_dynamic and buckets.to_pad(step)) or bool(buckets.to_pad(instead))

        def label(work: Work) -> None:
            trace.node = work.operation.label if work.operation else "the outputs"

        prologue, body = (list(moves.as_launches(moves.write_in_place(x, keeps_bucket, label), label)) for x in parts)
        return prologue + body, len(prologue), kept_bytes

    def _send(self) -> list[Transfer]:
        """Results follow the fault record, as in pinned memory. Fetches share a download, as do read-backs."""
        segment, record, downloads = self._segment, faults.RECORD.buffer.offset, []
        groups: dict[object, list[tuple[int, int]]] = {}
        for each in segment.downloads:
            if holds(each.predicate, self._registers):
                groups.setdefault(each.read_back or each, []).append((each.outputs[0], each.inputs[0]))
        for group, interior in [(segment.fetches, False), *((pairs, True) for pairs in groups.values())]:
            start = aligned(self._download_bytes, VECTOR_BYTES)
            for host, device in group:
                tensor = self._registers[device]
                offset = aligned(self._download_bytes, VECTOR_BYTES) if tensor.nbytes else 0
                self._outgoing.append(StagingEntry(host, tensor.shape, tensor.dtype, offset))
                if tensor.nbytes:
                    self._recorder.deliver(tensor, ARENA, record + offset)
                    self._download_bytes = offset + tensor.nbytes
            if self._download_bytes > start:
                downloads.append(Transfer(start, self._download_bytes - start, interior, ARENA, record + start))
        return downloads

    def _keep(self) -> list[Alike]:
        segment, recorder, alike = self._segment, self._recorder, dict[str, Alike]()
        members, caches = defaultdict[str, list[int]](list), {cache.present: cache for cache in segment.caches}
        for region, register in enumerate(segment.live_out, FIRST_VALUE + len(segment.live_in)):
            if (x := self._registers[register]) is None:
                continue
            cache = caches.get(register)  # an If may give it the present of another past, which is then copied
            capacity = recorder.presents.get((self._registers[cache.twin], x), 0) if cache else 0
            if capacity > 0:
                x.buffer.region = region
            elif capacity != IN_PLACE and register not in segment.shape_only:
                recorder.deliver(x, region, 0)
            form = self._trace.source((x.shape, x.dtype, capacity, cache.axis if cache and capacity else 0))
            members[form].append(register)
            alike[form] = Alike(members[form], x.shape, x.dtype, capacity)
        return list(alike.values())

    def _export(self) -> list[tuple[int, Any]]:
        exported = []
        for register in self._segment.exported:
            if (array := self._registers[register]) is not None:
                if type(array) is not SizeArray:
                    array = np.array(array)
                    array.flags.writeable = False
                exported.append((register, array))
        return exported

    def _bucket(self, step: Step) -> Steadiness:
        if not isinstance(step, LibraryCall):
            return Steadiness.SAME_BUCKET
        return buckets.steadiness(step, is_padded=self._segment.is_dynamic and buckets.pad_rows(step))


def _picker(places: Sequence[int]) -> Callable[[Sequence[int]], object]:
    return operator.itemgetter(*places) if places else lambda sizes: ()


def _splits(table: Table, steps: Sequence[Steadiness], first: int) -> list[Split]:
    """For each degree of steadiness, the longest stretch of steps that have it, from the `first` on."""
    middles = {}
    for least in Steadiness:
        edges = [first - 1, *(at for at in range(first, len(steps)) if steps[at] < least), len(steps)]
        before, stop = max(itertools.pairwise(edges), key=lambda pair: pair[1] - pair[0])
        if len(edges) == 2 or stop - before > _FEWEST_STEPS_OF_A_GRAPH:
            middles[before + 1, stop] = least is Steadiness.SAME_BUCKET
    return [
        Split(table.stretch(first, start), table.stretch(start, stop), table.stretch(stop, len(steps)), is_steady)
        for (start, stop), is_steady in middles.items()
    ]
