"""Runs segments on a device. A plan's first run launches directly; from its second it is one graph launch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np

from cpu_ep.dtypes import Shape

from ..device.protocol import Device
from ..plan import faults
from ..plan.steps import address, enqueue_all
from ..plan.templates import Templates
from .memory import Workspace, upload_weights
from .plan_cache import CachedPlan, PlanCache
from .planner import Key, Plan, Registers, make_plan
from .program import Program, Weight
from .schedule import Segment
from .stats import RunStats

_MAX_FAILED_CAPTURES = 3  # of one plan


class _Caches(WeakKeyDictionary[Segment, PlanCache]):
    def drop_graphs(self) -> None:
        for cache in self.values():
            cache.drop_graphs()


class SegmentRunner:
    """Serves one run at a time, inside `device.activate()`."""

    def __init__(self, device: Device, program: Program, constants: Registers, weights: Mapping[int, Weight]) -> None:
        self._device, self._dtypes = device, program.dtypes
        device.load(program.modules)
        self._weight_memory, uploaded = upload_weights(device, weights)
        self._constants = [uploaded.get(register, value) for register, value in enumerate(constants)]
        self._plans = _Caches()
        self._workspace = Workspace(device, self._plans.drop_graphs)
        self._unsettled = False

    @property
    def device_bytes(self) -> int:
        return self._weight_memory.nbytes + self._workspace.device_bytes

    def run(self, segment: Segment, registers: Registers, resident: dict[int, Shape], stats: RunStats) -> None:
        """`resident` holds the shapes of the values that earlier segments left on the device."""
        device, workspace = self._device, self._workspace
        if self._unsettled:  # the last run faulted or was interrupted
            device.wait()
            workspace.clear_fault()
        self._unsettled = True

        cached = self._find(segment, registers, resident)
        plan = cached.plan
        if cached.replay is None:
            workspace.fit(plan)
        for register, shape, dtype, offset in plan.incoming:
            np.ndarray(shape, dtype, workspace.incoming, offset)[...] = registers[register]
        self._start(cached, stats)
        device.wait()
        if plan.checks:
            faults.raise_if_reported(workspace.outgoing, plan.checks)
        self._unsettled = False

        for register, shape, dtype, offset in plan.outgoing:
            registers[register] = np.ndarray(shape, dtype, workspace.outgoing, offset).copy()
        for register, array in plan.exported.items():
            registers[register] = array
        resident.update(plan.kept)

    def _find(self, segment: Segment, registers: Registers, resident: dict[int, Shape]) -> CachedPlan:
        key = Key(
            tuple([registers[register].shape for register in segment.measured]),
            tuple([(x.shape, x.dtype, x.tobytes()) for x in map(registers.__getitem__, segment.read)]),
            tuple([resident[register] for register in segment.resident]),
        )
        if (cache := self._plans.get(segment)) is None:
            cache = self._plans[segment] = PlanCache()
        return cache.find(key, functools.partial(self.make_plan, segment))

    def make_plan(self, segment: Segment, key: Key, templates: Templates) -> Plan:
        return make_plan(segment, key, list(self._constants), self._dtypes, self._device, templates)

    def _start(self, cached: CachedPlan, stats: RunStats) -> None:
        def enqueue() -> None:
            cached.counts = self._enqueue(cached.plan)

        repeats_work = cached.repeats and (cached.plan.steps or cached.plan.uploads or cached.plan.downloads)
        if cached.replay is None and repeats_work and cached.failed_captures < _MAX_FAILED_CAPTURES:
            cached.replay = self._device.capture(enqueue)
            cached.failed_captures += cached.replay is None
        if cached.replay is None:
            enqueue()
        else:
            cached.replay()
            stats.graph_launches += 1
        assert cached.counts is not None
        stats.add(cached.counts)

    def _enqueue(self, plan: Plan) -> RunStats:
        """Every transfer and launch of a run passes through here, and is counted. A replay repeats exactly these."""
        device, workspace, counts = self._device, self._workspace, RunStats()
        bases = workspace.bases
        for tensor, offset, nbytes, interior in plan.uploads:
            device.upload(address(tensor, bases), workspace.incoming.ctypes.data + offset, nbytes)
            counts.add(RunStats(uploads=1, upload_bytes=nbytes, interior_copies=interior))
        enqueue_all(plan.steps, device, bases)
        counts.launches += len(plan.steps)
        for tensor, offset, nbytes, interior in plan.downloads:
            device.download(workspace.outgoing.ctypes.data + offset, address(tensor, bases), nbytes)
            counts.add(RunStats(downloads=1, download_bytes=nbytes, interior_copies=interior))
        return counts
