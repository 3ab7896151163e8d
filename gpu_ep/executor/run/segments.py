"""Runs segments on a device: finds each one's plan, gives it memory, and makes and counts its transfers."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, cast

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import Array
from partitioner.placement.bodies import LARGEST_ARGUMENT

from ...device.protocol import Pinned
from ...lowering import copying, faults
from ...lowering.steps import Bases, Launch, address, launch_now
from ...lowering.tensor import ABSOLUTE, BYTE, FIRST_VALUE, KEPT, VECTOR_BYTES, Buffer, Tensor
from ..memory.context import ExecutionContext
from ..memory.device_tensor import DeviceTensor, unrepresentable
from ..memory.results import LARGE_BYTES
from ..memory.weights import upload_weights
from ..memory.workspace import Generation, Workspace
from ..plan.cache import MAX_PLANS, PlanCache
from ..plan.inputs import Inputs, read_inputs
from ..plan.plan import Alike, Instance, Plan, StagingEntry
from ..plan.planner import make_plan
from ..plan.trace import Condition
from ..program.program import Program, Registers, Weight
from ..program.schedule import Segment
from ..program.stats import RunStats
from .caches import give_up_rooms
from .finite import FeedCheck
from .graphs import GraphCache
from .kept import Kept, KeptResults
from .profile import Profile, Timeline
from .staging import PIECE_BYTES, staged_pieces

log = logging.getLogger("gpu_ep")

_NO_WORKSPACE, _MOST_BLOCKS = Workspace(), 2**31 - 1
_SMALL_BYTES = 8192  # so few are copied twice in less time than it takes to make a view
Fitted = tuple[Instance, Generation, Bases]  # an instance that has room, and the bases of the arena and its slots
# Gives memory to the values of one shape and type that a segment leaves on the device.
Allocate = Callable[[Registers, Alike], None]


class SegmentCache:
    def __init__(self) -> None:
        self.plans, self.graphs, self.kept = PlanCache(), GraphCache(), KeptResults()
        self.fitted: Fitted | None = None  # the latest

    def drop_graphs(self) -> None:
        self.graphs.clear()

    def give_up_room(self) -> None:
        self.fitted = None
        self.kept.clear()
        for plan in self.plans.plans:
            plan.arena.empty()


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
        tensors = upload_weights(context, weights, share_weights)
        for weight, tensor in zip(weights, tensors):
            self._constants[weight.program][weight.register] = tensor
        self.states = [  # the weights that runs change
            DeviceTensor(context.allocator, address(x, (0,)), x.shape, x.dtype)
            for weight, x in zip(weights, tensors)
            if weight.lasting
        ]
        self._workspace = _NO_WORKSPACE
        self._lease: Pinned | None = None  # which a download may still be writing to
        self._kept: Kept | None = None  # of the plan that is about to be launched
        self._byte_copy = functools.lru_cache(64)(_byte_copy)
        self._checks: faults.Numbers = {}
        self.conditions = deque[Condition](maxlen=MAX_PLANS)  # behind the latest plans beyond each segment's first
        self._busy = self._uploading = False  # work has not been waited for; some of it reads pinned memory
        self._unchecked = False  # some work could report a fault, and the record has not been fetched since
        self._feed_check = FeedCheck(program, self.device) if program.checked_inputs else None
        self._in_doubt = self._keeps_nans = False  # the check of the feeds is under way; it has failed

    def begin(self, stats: RunStats, profile: Profile | None) -> None:
        context = self.context
        if context.workspace is not None:  # the last run could not even be abandoned
            self.abandon()
        self._busy = self._uploading = self._unchecked = self._in_doubt = self._keeps_nans = False
        self._workspace, context.settle = context.borrow_workspace(), functools.partial(self.settle, stats)
        self.device = Timeline(context.device, profile) if profile else context.device

    def end(self, stats: RunStats) -> None:
        if self._in_doubt:  # no segment ran
            self._judge_feeds()
        if self._busy or self._unchecked:
            self.settle(stats)
        if type(self.device) is Timeline:
            self.device.finish()
        self._workspace = _NO_WORKSPACE
        self.context.return_workspace()

    def abandon(self) -> None:
        """After a fault or an interrupt at any point. Nothing is left pending, on our memory or the caller's."""
        context, self._workspace = self.context, _NO_WORKSPACE
        context.settle = self._kept = None
        for cache in context.caches.values():
            cast(SegmentCache, cache).kept.clear()  # a prologue may be unfinished, or have met a fault
        if self._feed_check:
            self._feed_check.on_host = []
        if context.workspace is not None:
            context.device.recover()
            context.workspace.clear_fault(context.device)
            context.device.wait()
            context.return_workspace()
        self._lease = None

    def settle(self, stats: RunStats) -> None:
        if self._unchecked:
            record = address(faults.RECORD, (0, self._workspace.arena.address))
            self.device.download(self._workspace.outgoing.address, record, faults.RECORD_BYTES)
            stats.add(RunStats(downloads=1, download_bytes=faults.RECORD_BYTES))
            self._busy = True
        if self._busy:
            self._wait_and_check(self._workspace.outgoing)

    def expect_work(self) -> None:
        """Says that someone else has enqueued work, which `end` must wait for."""
        self._busy = True

    def _wait(self) -> None:
        self.device.wait()
        self._busy = self._uploading = False

    def _wait_and_check(self, pinned: Pinned) -> None:
        if self._busy:
            self._wait()
        if self._unchecked:
            faults.raise_if_reported(pinned.array, self._checks)
            self._unchecked = False

    def check_feeds(self, registers: Registers, stats: RunStats, overwrites: bool = False) -> None:
        """A library's ReLU may turn NaN into 0, so feeds that are not finite take plans that do without it.

        The first segment does not wait for the answer, and runs again if it must, unless it `overwrites` what it reads.
        """
        check = self._feed_check
        assert check is not None
        check.start(self.device, registers)
        stats.launches += check.launches
        self._busy |= bool(check.launches)
        self._in_doubt = True
        # A draw cannot be taken back, and a mask of -inf comes with every run.
        if overwrites or self.states or not check.passed:
            self._judge_feeds()

    def _judge_feeds(self) -> bool:
        check = self._feed_check
        assert check is not None
        self._in_doubt, self._keeps_nans = False, not check.finish(self._wait)
        return check.passed

    def _forget_work(self) -> None:
        """Of the first segment, whose faults may only follow from a lost NaN."""
        self._workspace.clear_fault(self.context.device)
        self._wait()
        self._unchecked = False

    def run(self, segment: Segment, registers: Registers, stats: RunStats, allocate: Allocate | None = None) -> None:
        if self._keeps_nans:
            segment = segment.keeping_nans
        prepare = self._prepare_caches if segment.caches else self._prepare
        cache, plan, instance, bases = prepare(segment, registers, stats, allocate)
        device, workspace = self.device, self._workspace
        if instance.uploads:
            self._upload(segment, instance, registers, bases, stats)
        self._busy = True
        skipped, kept, self._kept = 0, self._kept, None
        if kept:
            skipped, kept.is_filled = plan.prologue * kept.is_filled, True
        if type(device) is Timeline:
            device.launch_plan(plan, instance, bases, skipped)
        elif len(plan.table.steps) > skipped:
            stats.graph_launches += cache.graphs.launch(device, plan, instance, workspace.generation, bases, skipped)
        stats.launches += len(plan.table.steps) - skipped
        self._unchecked |= plan.has_checks
        pinned = workspace.outgoing
        if instance.download_bytes > LARGE_BYTES and _has_large_fetch(segment, instance):
            self._lease = self.context.allocator.results.lease(instance.download_bytes, self.context.device)
            pinned = self._lease or pinned
        if instance.downloads:
            self._download(segment, instance, bases, pinned, stats)
        if self._in_doubt and not self._judge_feeds():
            self._forget_work()
            self._lease = None
            self.run(segment, registers, stats, allocate)
            return
        if instance.downloads:
            self._wait_and_check(pinned)
        is_leased, self._lease = self._lease is not None, None
        try:
            for register, shape, dtype, offset in instance.outgoing:
                array = np.ndarray(shape, dtype, pinned.array, offset)
                is_kept = is_leased and array.nbytes >= LARGE_BYTES and register in segment.fetched
                registers[register] = array if is_kept else array.copy()
        except ValueError as error:
            raise unrepresentable(shape, error) from None
        for register, array in instance.exported:
            registers[register] = array

    def rehearse(
        self, segment: Segment, registers: Registers, stats: RunStats, allocate: Allocate | None, capture: bool
    ) -> None:
        """Does all that comes before the launches."""
        cache, plan, instance, bases = self._prepare(segment, registers, stats, allocate)
        self._kept = None
        if capture and plan.table.steps:
            cache.graphs.prepare(self.device, plan, instance, self._workspace.generation, bases)

    def _prepare_caches(
        self, segment: Segment, registers: Registers, stats: RunStats, allocate: Allocate | None
    ) -> tuple[SegmentCache, Plan, Instance, Bases]:
        """Spare rows must not fail a run that has the memory for dense presents."""
        counted = self.context.output_bytes
        try:
            return self._prepare(segment, registers, stats, allocate)
        except errors.Fail:
            if not give_up_rooms(segment.caches, registers):
                raise
        for register in segment.live_out:
            registers[register] = None
        self.context.output_bytes = counted
        return self._prepare(segment, registers, stats, allocate)

    def _prepare(
        self, segment: Segment, registers: Registers, stats: RunStats, allocate: Allocate | None
    ) -> tuple[SegmentCache, Plan, Instance, Bases]:
        context, workspace, inputs = self.context, self._workspace, read_inputs(segment, registers)
        cache: Any = context.caches.get(stretch := (segment.program, segment.phase))
        if cache is None:
            cache = context.caches[stretch] = SegmentCache()
        found = cache.plans.find(segment, inputs)
        plan, instance = found or self._make_plan(cache, segment, inputs, stats)
        for alike in instance.live_out:
            (allocate or self._allocate)(registers, alike)
        try:
            kept = cache.kept.find(plan, instance, context) if plan.prologue else None
            fitted = cache.fitted
            if fitted is None or fitted[0] is not instance or fitted[1] is not workspace.generation:
                fitted = self._make_room(cache, plan, instance, stats)
        except errors.Fail:
            if not found and not plan.prologue:
                raise
            kept = fitted = None
        if fitted is None:
            plan, instance, fitted = self._replace_plan(cache, plan, inputs, stats)
        context.device.use_scratch(workspace.scratch.address)
        self._kept, bases = kept, fitted[2]
        if not segment.regions and not kept:
            return cache, plan, instance, bases
        values = [x.address if x else 0 for x in map(registers.__getitem__, segment.regions)]
        return cache, plan, instance, (*bases[:KEPT], kept.memory.address if kept else 0, *values, *bases[FIRST_VALUE:])

    def _replace_plan(
        self, cache: SegmentCache, old: Plan, inputs: Inputs, stats: RunStats
    ) -> tuple[Plan, Instance, Fitted]:
        """By one that may take less memory: its slots are shared out for this shape, and it keeps nothing."""
        cache.plans.discard(old)
        plan, instance = self._make_plan(cache, old.segment, inputs, stats, may_keep=False)
        try:
            return plan, instance, self._make_room(cache, plan, instance, stats)
        except errors.Fail:
            if old.prologue:  # a hopeless request must not cost the others their prologue
                cache.plans.discard(plan)
            raise

    def _make_plan(
        self, cache: SegmentCache, segment: Segment, inputs: Inputs, stats: RunStats, may_keep: bool = True
    ) -> tuple[Plan, Instance]:
        constants, ties = self._constants[segment.program], cache.plans.ties(segment, inputs)
        plan, instance = make_plan(segment, inputs, ties, constants, self.context.device, self._checks, may_keep)
        if condition := cache.plans.why_none_serves(segment, inputs):
            self.conditions.append(condition)
            log.debug("made a new plan, since in the earlier ones %s", condition)
        cache.plans.add(inputs, plan, instance)
        stats.plans_made += 1
        return plan, instance

    def _make_room(self, cache: SegmentCache, plan: Plan, instance: Instance, stats: RunStats) -> Fitted:
        context, workspace, arena, cache.fitted = self.context, self._workspace, plan.arena, None

        def fit() -> None:
            if not arena.holds(instance.slot_bytes):
                cache.graphs.forget(plan)
                arena.grow(instance.slot_bytes, spare=not context.is_short)
                if context.on_larger_plan:
                    context.on_larger_plan(
                        [instance.problems[x.problem] for x in plan.table.steps if not isinstance(x, int)]
                    )
            needs = arena.nbytes, instance.upload_bytes, instance.download_bytes
            if not workspace.fits(*needs, context.device):
                self.settle(stats)  # the fault record lies in the arena
                context.fit(workspace, *needs)

        context.retry_after_freeing(fit)
        if (blocks := instance.most_blocks) > _MOST_BLOCKS:  # a driver would see only the low bits
            raise errors.Fail(f"a kernel would take {blocks:,} blocks of threads; a GPU runs {_MOST_BLOCKS:,} at most")
        start = workspace.arena.address
        cache.fitted = instance, workspace.generation, (0, start, 0, *map(start.__add__, arena.starts))
        return cache.fitted

    def _allocate(self, registers: Registers, alike: Alike) -> None:
        for register in alike.registers:
            registers[register] = self.context.empty(alike.shape, alike.dtype)

    def _upload(
        self, segment: Segment, instance: Instance, registers: Registers, bases: Bases, stats: RunStats
    ) -> None:
        device, pinned = self.device, self._workspace.incoming
        if self._uploading:
            self._wait()
        if instance.upload_bytes > 2 * PIECE_BYTES:
            return self._upload_in_pieces(segment, instance, registers, bases, stats)
        memory = pinned.array.data
        for register, shape, dtype, offset in instance.incoming:
            if (nbytes := (x := registers[register]).nbytes) <= _SMALL_BYTES and x.dtype is dtype:
                memory[offset : offset + nbytes] = x.tobytes()
            else:
                np.ndarray(shape, dtype, memory, offset)[...] = x
        self._busy = self._uploading = True
        for offset, nbytes, interior, region, start in instance.uploads:
            if type(device) is Timeline:
                device.values = _names(segment, instance.incoming, offset, nbytes)
            device.upload(bases[region] + start, pinned.address + offset, nbytes)
            stats.uploads += 1
            stats.upload_bytes += nbytes
            stats.interior_copies += interior

    def _upload_in_pieces(
        self, segment: Segment, instance: Instance, registers: Registers, bases: Bases, stats: RunStats
    ) -> None:
        device, pinned = self.device, self._workspace.incoming
        self._busy = self._uploading = True
        for offset, nbytes, interior, region, start in instance.uploads:
            if type(device) is Timeline:
                device.values = _names(segment, instance.incoming, offset, nbytes)
            for at, size in staged_pieces(instance.incoming, registers, pinned.array, offset, offset + nbytes):
                device.upload(bases[region] + start + at - offset, pinned.address + at, size)
                stats.uploads += 1
            stats.upload_bytes += nbytes
            stats.interior_copies += interior

    def _download(self, segment: Segment, instance: Instance, bases: Bases, pinned: Pinned, stats: RunStats) -> None:
        """The fault record lies just before the first download, and rides with it."""
        device = self.device
        extra = faults.RECORD_BYTES * self._unchecked
        for offset, nbytes, interior, region, start in instance.downloads:
            if type(device) is Timeline:
                device.values = _names(segment, instance.outgoing, offset, nbytes)
            device.download(pinned.address + offset - extra, bases[region] + start - extra, nbytes + extra)
            stats.downloads += 1
            stats.download_bytes += nbytes + extra
            stats.interior_copies += interior
            extra = 0

    def to_device(self, array: Array, stats: RunStats) -> DeviceTensor:
        """Outside any graph. A small value travels in a launch's arguments, so it costs no copy and no wait."""
        result = self.context.empty(array.shape, array.dtype)
        if array.nbytes <= LARGEST_ARGUMENT:
            self._launch(copying.write_argument(array, Buffer(0, ABSOLUTE)), (result.address,), stats)
        else:
            dense = np.ascontiguousarray(array)
            self.device.upload(result.address, dense.ctypes.data, dense.nbytes)
            stats.add(RunStats(uploads=1, upload_bytes=dense.nbytes, interior_copies=1))
            self._wait()
        return result

    def copy(self, to: int, source: int, nbytes: int, stats: RunStats) -> None:
        """Within the device, from the start of a block."""
        if nbytes:
            skew = to % VECTOR_BYTES
            self._launch(self._byte_copy(nbytes, skew), (to - skew, source), stats)

    def _launch(self, launches: Iterable[Launch], bases: Bases, stats: RunStats) -> None:
        self._busy = True
        for launch in launches:
            launch_now(self.device, launch, bases)
            stats.launches += 1


def _has_large_fetch(segment: Segment, instance: Instance) -> bool:
    fetches = (each for each in instance.outgoing if each.register in segment.fetched)
    return any(prod(each.shape) * each.dtype.itemsize >= LARGE_BYTES for each in fetches)


def _names(segment: Segment, entries: Sequence[StagingEntry], start: int, nbytes: int) -> list[str]:
    return [segment.program.names[each.register] for each in entries if start <= each.offset < start + nbytes]


def _byte_copy(nbytes: int, skew: int) -> list[Launch]:
    """To region 0 from region 1."""
    return list(copying.copy(Tensor(Buffer(0, 0), BYTE, (nbytes,), offset=skew), Tensor(Buffer(0, 1), BYTE, (nbytes,))))
