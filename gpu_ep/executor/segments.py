"""Runs segments on a device. A plan's first run launches directly; from its second it is one graph launch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from cpu_ep.dtypes import Array
from partitioner.control.bodies import LARGEST_ARGUMENT

from ..device.protocol import Device
from ..plan import copying, faults
from ..plan.steps import Bases, Launch, address, enqueue_all
from ..plan.templates import Templates
from ..plan.tensor import ABSOLUTE, BYTE, PACK_BYTES, Buffer, Tensor
from .memory import Workspace, upload_weights
from .plan_cache import Addresses, CachedPlan, PlanCache
from .planner import Key, Plan, make_plan
from .pool import DeviceArray, Pool
from .program import Program, Registers, Weight
from .schedule import Segment
from .stats import RunStats


class _Caches(WeakKeyDictionary[Segment, PlanCache]):
    def drop_graphs(self) -> None:
        for cache in self.values():
            cache.drop_graphs()


class SegmentRunner:
    """Serves one run at a time, inside `device.activate()`, from `begin` to `end`.

    Every transfer and launch of a run passes through here, and is counted. It waits only for what the host needs.
    """

    def __init__(self, device: Device, program: Program, weights: Sequence[Weight]) -> None:
        self._device = device
        device.load(program.modules)
        self._weight_memory, uploaded = upload_weights(device, weights)
        self._constants = {each: each.initial_registers() for each in program.with_bodies()}
        for weight, tensor in zip(weights, uploaded):
            self._constants[weight.program][weight.register] = tensor
        self._plans = _Caches()
        self._workspace = Workspace(device, self._plans.drop_graphs)
        self.pool = Pool(device, self._plans.drop_graphs)
        self._byte_copy = functools.lru_cache(64)(_byte_copy)  # a launch belongs to one device
        self._checks: faults.Numbers = {}
        self._in_a_run = False
        self._busy = self._uploading = False  # work has not been waited for; some of it reads pinned memory
        self._unchecked = False  # some work could report a fault, and the record has not been fetched since

    @property
    def device_bytes(self) -> int:
        return self._weight_memory.nbytes + self._workspace.device_bytes + self.pool.device_bytes

    def begin(self) -> None:
        if self._in_a_run:  # the last run faulted or was interrupted
            self._wait()
            self._workspace.clear_fault()
            self._unchecked = False
        self._in_a_run = True

    def end(self, stats: RunStats) -> None:
        self._settle(stats)
        self._in_a_run = False

    def _settle(self, stats: RunStats) -> None:
        if self._unchecked:
            record = address(faults.RECORD, self._workspace.bases)
            self._device.download(self._workspace.outgoing.ctypes.data, record, faults.RECORD_BYTES)
            stats.add(RunStats(downloads=1, download_bytes=faults.RECORD_BYTES))
        if self._busy or self._unchecked:
            self._wait_and_check()

    def _wait(self) -> None:
        self._device.wait()
        self._busy = self._uploading = False

    def _wait_and_check(self) -> None:
        self._wait()
        if self._unchecked:
            faults.raise_if_reported(self._workspace.outgoing, self._checks)
            self._unchecked = False

    def run(self, segment: Segment, registers: Registers, stats: RunStats) -> None:
        workspace = self._workspace
        if (cache := self._plans.get(segment)) is None:
            cache = self._plans[segment] = PlanCache(segment.is_steady)
        cached = cache.find(self._key(segment, registers), functools.partial(self.make_plan, segment))
        plan = cached.plan
        if not cached.graphs and not workspace.fits(plan):
            self._settle(stats)  # the fault record lies in the arena
            workspace.fit(plan)
        if plan.incoming and self._uploading:
            self._wait()
        for register, shape, dtype, offset in plan.incoming:
            np.ndarray(shape, dtype, workspace.incoming, offset)[...] = registers[register]
        for register, shape, dtype in plan.kept:
            registers[register] = self.pool.empty(shape, dtype)

        self._busy = True
        addresses = [x.address if (x := registers[at]) else 0 for at in segment.regions] if segment.regions else ()
        self._start(cache, cached, tuple(addresses), stats)
        self._unchecked |= plan.has_checks
        if plan.downloads:
            self._wait_and_check()
        elif plan.uploads:
            self._uploading = True

        for register, shape, dtype, offset in plan.outgoing:
            registers[register] = np.ndarray(shape, dtype, workspace.outgoing, offset).copy()
        for register, array in plan.exported.items():
            registers[register] = array

    def _key(self, segment: Segment, registers: Registers) -> Key:
        """A register of a branch that is not taken holds None."""
        read = registers.__getitem__
        return Key(
            tuple([None if x is None else x.shape for x in map(read, segment.measured)]),
            tuple([None if x is None else (x.shape, x.dtype, x.tobytes()) for x in map(read, segment.read)]),
            tuple([None if x is None else x.shape for x in map(read, segment.resident)]) if segment.resident else (),
            self._unchecked,
        )

    def make_plan(self, segment: Segment, key: Key, templates: Templates) -> Plan:
        registers = list(self._constants[segment.program])
        return make_plan(segment, key, registers, self._device, templates, self._checks)

    def _start(self, cache: PlanCache, cached: CachedPlan, addresses: Addresses, stats: RunStats) -> None:
        def enqueue() -> None:
            cached.counts = self._enqueue(cached.plan, (*self._workspace.bases, *addresses))

        if (replay := cache.graph(cached, addresses, self._device, enqueue)) is None:
            enqueue()
        else:
            replay()
            stats.graph_launches += 1
        assert cached.counts is not None
        stats.add(cached.counts)

    def _enqueue(self, plan: Plan, bases: Bases) -> RunStats:
        """A replay repeats exactly these."""
        device, workspace, counts = self._device, self._workspace, RunStats()
        for tensor, offset, nbytes, interior in plan.uploads:
            device.upload(address(tensor, bases), workspace.incoming.ctypes.data + offset, nbytes)
            counts.add(RunStats(uploads=1, upload_bytes=nbytes, interior_copies=interior))
        enqueue_all(plan.steps, device, bases)
        counts.launches += len(plan.steps)
        for tensor, offset, nbytes, interior in plan.downloads:
            device.download(workspace.outgoing.ctypes.data + offset, address(tensor, bases), nbytes)
            counts.add(RunStats(downloads=1, download_bytes=nbytes, interior_copies=interior))
        return counts

    def to_device(self, array: Array, stats: RunStats) -> DeviceArray:
        """Outside any graph. A small value travels in a launch's arguments, so it costs no copy and no wait."""
        result = self.pool.empty(array.shape, array.dtype)
        if array.nbytes <= LARGEST_ARGUMENT:
            self._launch(copying.write_argument(array.tobytes(), Buffer(0, ABSOLUTE)), (result.address,), stats)
        else:
            dense = np.ascontiguousarray(array)
            self._device.upload(result.address, dense.ctypes.data, dense.nbytes)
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
            launch.enqueue(self._device, bases)
            stats.launches += 1


def _byte_copy(nbytes: int, skew: int) -> list[Launch]:
    """To region 0 from region 1."""
    return list(copying.copy(Tensor(Buffer(0, 0), BYTE, (nbytes,), offset=skew), Tensor(Buffer(0, 1), BYTE, (nbytes,))))
