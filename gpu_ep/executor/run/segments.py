"""Runs segments on a device. A plan's first run launches directly; from its second it is one graph launch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cpu_ep.dtypes import Array
from partitioner.control.bodies import LARGEST_ARGUMENT

from ...lowering import copying, faults
from ...lowering.steps import Bases, Launch, address, enqueue_all
from ...lowering.tensor import ABSOLUTE, ARENA, BYTE, PACK_BYTES, Buffer, Tensor
from ..memory.context import ExecutionContext
from ..memory.device_tensor import unrepresentable
from ..memory.pool import DeviceArray
from ..memory.weights import upload_weights
from ..memory.workspace import Workspace
from ..plan.cache import CachedPlan, PlanCache
from ..plan.planner import Key, Plan, StagingEntry, make_plan
from ..program.program import Program, Registers, Weight
from ..program.schedule import Segment
from ..program.stats import RunStats
from .profile import Profile, Timeline
from .staging import Slot, plan_slots

_NO_WORKSPACE = Workspace()


class SegmentRunner:
    """Serves one run at a time, with the context's lock and inside `device.activate()`, from `begin` to `end`.

    Every transfer and launch of a plan passes through here, and is counted. It waits only for what the host needs.
    """

    def __init__(
        self, context: ExecutionContext, program: Program, weights: Sequence[Weight], share_weights: bool
    ) -> None:
        self.context = context
        self.device: Any = context.device  # or a Timeline in its place
        self.device.load(program.modules)
        self._constants = {each: each.initial_registers() for each in program.with_bodies()}
        for weight, tensor in zip(weights, upload_weights(context, weights, share_weights)):
            self._constants[weight.program][weight.register] = tensor
        self._workspace = _NO_WORKSPACE
        self._byte_copy = functools.lru_cache(64)(_byte_copy)  # a launch belongs to one device
        self._checks: faults.Numbers = {}
        self._busy = self._uploading = False  # work has not been waited for; some of it reads pinned memory
        self._unchecked = False  # some work could report a fault, and the record has not been fetched since

    def begin(self, stats: RunStats, profile: Profile | None) -> None:
        context = self.context
        if context.workspace is not None:  # the last run could not even be abandoned
            self.abandon()
        self._busy = self._uploading = self._unchecked = False
        self._workspace, context.settle = context.borrow_workspace(), functools.partial(self._settle, stats)
        self.device = Timeline(context.device, profile) if profile else context.device

    def end(self, stats: RunStats) -> None:
        self._settle(stats)
        if type(self.device) is Timeline:
            self.device.finish()
        self._workspace = _NO_WORKSPACE
        self.context.return_workspace()

    def abandon(self) -> None:
        """After a fault or an interrupt at any point. Nothing is left pending, on our memory or the caller's."""
        context, self._workspace = self.context, _NO_WORKSPACE
        context.settle = None
        if context.workspace is not None:
            context.device.recover()
            context.workspace.clear_fault(context.device)
            context.device.wait()
            context.return_workspace()

    def _settle(self, stats: RunStats) -> None:
        if self._unchecked:
            record = address(faults.RECORD, self._workspace.bases)
            self.device.download(self._workspace.outgoing.ctypes.data, record, faults.RECORD_BYTES)
            stats.add(RunStats(downloads=1, download_bytes=faults.RECORD_BYTES))
        if self._busy or self._unchecked:
            self._wait_and_check()

    def expect_work(self) -> None:
        """Says that someone else has enqueued work, which `end` must wait for."""
        self._busy = True

    def _wait(self) -> None:
        self.device.wait()
        self._busy = self._uploading = False

    def _wait_and_check(self) -> None:
        self._wait()
        if self._unchecked:
            faults.raise_if_reported(self._workspace.outgoing, self._checks)
            self._unchecked = False

    def run(self, segment: Segment, registers: Registers, stats: RunStats) -> None:
        context, workspace = self.context, self._workspace
        if (cache := context.plans.get(stretch := (segment.program, segment.phase))) is None:
            cache = context.plans[stretch] = PlanCache(segment.is_steady)
        cached = cache.find(segment, self._key(segment, registers), self.make_plan)
        plan = cached.plan
        for register, shape, dtype in plan.live_out:
            registers[register] = (registers[register] or context.empty)(shape, dtype)
        addresses = [x.address if (x := registers[at]) else 0 for at in segment.regions] if segment.regions else []

        slots: Sequence[Slot] = ()
        may_replay = type(self.device) is not Timeline
        if may_replay and segment.is_bound and not cached.suits_a_graph((workspace.placement, *addresses)):
            slots = plan_slots(segment, plan, registers) if cached.repeats else ()
            may_replay = bool(slots)
        arena_bytes = slots[-1].offset + slots[-1].nbytes if slots else plan.arena_bytes
        if not workspace.fits(plan, arena_bytes, self.device):
            self._settle(stats)  # the fault record lies in the arena
            context.fit(workspace, plan, arena_bytes)
        if plan.incoming and self._uploading:
            self._wait()
        for register, shape, dtype, offset in plan.incoming:
            np.ndarray(shape, dtype, workspace.incoming, offset)[...] = registers[register]

        self._busy = True
        if slots:
            self._start_staged(segment, cache, cached, addresses, slots, stats)
        elif may_replay:
            self._start(segment, cache, cached, addresses, stats)
        else:
            stats.add(self._enqueue(segment, plan, addresses))
        self._unchecked |= plan.has_checks
        if plan.downloads:
            self._wait_and_check()
        elif plan.uploads:
            self._uploading = True

        try:
            for register, shape, dtype, offset in plan.outgoing:
                registers[register] = np.ndarray(shape, dtype, workspace.outgoing, offset).copy()
        except ValueError as error:
            raise unrepresentable(shape, error) from None
        for register, array in plan.exported.items():
            registers[register] = array

    def _key(self, segment: Segment, registers: Registers) -> Key:
        """A register of a branch that is not taken holds None."""
        read = registers.__getitem__
        return Key(
            tuple([None if x is None else x.shape for x in map(read, segment.shape_inputs)]),
            tuple([None if x is None else (x.shape, x.dtype, x.tobytes()) for x in map(read, segment.value_inputs)]),
            tuple([None if x is None else x.shape for x in map(read, segment.live_in)]) if segment.live_in else (),
            self._unchecked,
        )

    def make_plan(self, segment: Segment, key: Key) -> Plan:
        registers = list(self._constants[segment.program])
        return make_plan(segment, key, registers, self.context.device, self._checks)

    def _start(
        self, segment: Segment, cache: PlanCache, cached: CachedPlan, addresses: Sequence[int], stats: RunStats
    ) -> None:
        def enqueue() -> None:
            cached.counts = self._enqueue(segment, cached.plan, addresses)

        if (replay := cache.graph(cached, (self._workspace.placement, *addresses), self.device, enqueue)) is None:
            enqueue()
        else:
            replay()
            stats.graph_launches += 1
        assert cached.counts is not None
        stats.add(cached.counts)

    def _start_staged(
        self,
        segment: Segment,
        cache: PlanCache,
        cached: CachedPlan,
        addresses: list[int],
        slots: Sequence[Slot],
        stats: RunStats,
    ) -> None:
        arena = self._workspace.bases[ARENA]
        for region, theirs, offset, nbytes, is_input in slots:
            addresses[region] = arena + offset
            if is_input and nbytes:
                self.device.copy(arena + offset, theirs, nbytes)
        self._start(segment, cache, cached, addresses, stats)
        for _, theirs, offset, nbytes, is_input in slots:
            if not is_input and nbytes:
                self.device.copy(theirs, arena + offset, nbytes)
            stats.device_copies += nbytes > 0

    def _enqueue(self, segment: Segment, plan: Plan, addresses: Sequence[int]) -> RunStats:
        """A replay repeats exactly these."""
        device, workspace, counts = self.device, self._workspace, RunStats()
        bases, is_timed = (*workspace.bases, *addresses), type(device) is Timeline
        device.use_scratch(workspace.scratch.address)
        for tensor, offset, nbytes, interior in plan.uploads:
            if is_timed:
                device.values = _names(segment, plan.incoming, offset, nbytes)
            device.upload(address(tensor, bases), workspace.incoming.ctypes.data + offset, nbytes)
            counts.add(RunStats(uploads=1, upload_bytes=nbytes, interior_copies=interior))
        if is_timed:
            device.enqueue_steps(plan, bases)
        else:
            enqueue_all(plan.steps, device, bases)
        counts.launches += len(plan.steps)
        for tensor, offset, nbytes, interior in plan.downloads:
            if is_timed:
                device.values = _names(segment, plan.outgoing, offset, nbytes)
            device.download(workspace.outgoing.ctypes.data + offset, address(tensor, bases), nbytes)
            counts.add(RunStats(downloads=1, download_bytes=nbytes, interior_copies=interior))
        return counts

    def to_device(self, array: Array, stats: RunStats) -> DeviceArray:
        """Outside any graph. A small value travels in a launch's arguments, so it costs no copy and no wait."""
        result = self.context.empty(array.shape, array.dtype)
        if array.nbytes <= LARGEST_ARGUMENT:
            self._launch(copying.write_argument(array.tobytes(), Buffer(0, ABSOLUTE)), (result.address,), stats)
        else:
            dense = np.ascontiguousarray(array)
            self.device.upload(result.address, dense.ctypes.data, dense.nbytes)
            stats.add(RunStats(uploads=1, upload_bytes=dense.nbytes, interior_copies=1))
            self._wait()
        return result

    def copy(self, to: int, source: int, nbytes: int, stats: RunStats) -> None:
        """Within the device, from the start of a block."""
        if nbytes:
            skew = to % PACK_BYTES
            self._launch(self._byte_copy(nbytes, skew), (to - skew, source), stats)

    def _launch(self, launches: Iterable[Launch], bases: Bases, stats: RunStats) -> None:
        self._busy = True
        for launch in launches:
            launch.enqueue(self.device, bases)
            stats.launches += 1


def _names(segment: Segment, parcels: Sequence[StagingEntry], start: int, nbytes: int) -> list[str]:
    return [segment.program.names[each.register] for each in parcels if start <= each.offset < start + nbytes]


def _byte_copy(nbytes: int, skew: int) -> list[Launch]:
    """To region 0 from region 1."""
    return list(copying.copy(Tensor(Buffer(0, 0), BYTE, (nbytes,), offset=skew), Tensor(Buffer(0, 1), BYTE, (nbytes,))))
