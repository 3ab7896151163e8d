"""The oracle for plans: whichever serves a run must equal, word by word, one made afresh from plain integers."""

import contextlib
import weakref
from collections import defaultdict
from itertools import pairwise
from unittest import mock

import numpy as np

import gpu_ep
from gpu_ep.executor.plan import arena, planner
from gpu_ep.executor.plan.inputs import plain_inputs, read_inputs
from gpu_ep.executor.run import segments

_assign_slots, _make_plan, _prepare = arena.assign_slots, planner.make_plan, segments.SegmentRunner._prepare


class StalePlan(BaseException):
    """No exception handler in gpu-ep may take it for a bad input."""


def _same(what, got, want):
    if got != want:
        pairs = zip(got, want) if isinstance(want, list) and len(got) == len(want) else [(got, want)]
        raise StalePlan("{}: the plan has {}, and a fresh one {}".format(what, *next(x for x in pairs if x[0] != x[1])))


def _work(plan, instance, bases):
    """Each launch's kernel, grid, block and arguments, and each library call's problem and addresses."""
    table, vector = plan.table, np.array((*bases, *instance.sizes), np.int64)
    table.fill(vector)
    heads, addresses, memory = table.heads.tolist(), table.addresses.of(vector).tolist(), table._memory

    def at(address, nbytes):
        first = (address - memory.ctypes.data) // 8
        return memory[first : first + nbytes // 8].tolist()

    return [
        (heads[step][:7], heads[step][8] and at(at(heads[step][7], 8)[0], heads[step][8]))
        if isinstance(step, int)
        else (instance.problems[step.problem], addresses[step.operands])
        for step in table.steps
    ]


def _rest(instance):
    return instance._replace(
        sizes=None,
        problems=None,
        slot_bytes=list(instance.slot_bytes),
        live_out=sorted((x, *form) for registers, *form in instance.live_out for x in registers),
        exported=[(register, x.shape, x.dtype, x.tobytes()) for register, x in instance.exported],
    )


class Oracle:
    def __init__(self):
        self.checked = self.made = 0
        self._slots = weakref.WeakKeyDictionary()  # for each plan, its buffers' lifetimes and slots, and `may_keep`

    def make_plan(self, *arguments):
        found = []

        def noting(buffers, first_region):
            needs = _assign_slots(buffers, first_region)
            found[:] = [(x.first_use, x.last_use, x.region) for x in buffers]
            return needs

        with mock.patch.object(arena, "assign_slots", noting), mock.patch.object(planner, "log") as log:
            plan, instance = _make_plan(*arguments)
        if log.info.called:
            raise StalePlan(f"tracing failed where plain integers do not: {log.info.call_args}")
        sharers = defaultdict(list)
        for first, last, slot in sorted(found):
            sharers[slot].append((first, last))
        if any(a[1] >= b[0] for lifetimes in sharers.values() for a, b in pairwise(lifetimes)):
            raise StalePlan("two buffers share a slot while both live")
        self._slots[plan], self.made = (found, arguments[-1]), self.made + 1
        return plan, instance

    def prepare(self, runner, segment, registers, *rest):
        inputs = read_inputs(segment, registers)
        _, plan, instance, bases = prepared = _prepare(runner, segment, registers, *rest)
        slots, may_keep = self._slots[plan]

        def alike(buffers, first_region):
            """Any assignment is right, so the plan's own is taken. What each slot needs is worked out afresh."""
            _same("lifetimes", [each[:2] for each in slots], [(x.first_use, x.last_use) for x in buffers])
            needs = defaultdict(int)
            for buffer, (_, _, buffer.region) in zip(buffers, slots):
                needs[buffer.region] = max(needs[buffer.region], buffer.room)
            return [needs[slot] for slot in sorted(needs)]

        constants = runner._constants[segment.program]
        fresh = planner.Planner(segment, constants, runner.context.device, runner._checks, may_keep)
        with mock.patch.object(arena, "assign_slots", alike):
            try:
                want = fresh.plan(inputs, plain_inputs)
            except gpu_ep.Error as error:
                raise StalePlan(f"a plan serves what a fresh one refuses: {error}") from error
        _same("steps", _work(plan, instance, bases), _work(*want, bases))
        _same("transfers and memory", list(_rest(instance)), list(_rest(want[1])))
        _same("checks", plan.has_checks, want[0].has_checks)
        ends = [start + need for start, need in zip((0, *plan.arena.starts), instance.slot_bytes)]
        if any(end > start for end, start in zip(ends, (*plan.arena.starts, runner._workspace.arena.nbytes))):
            raise StalePlan("a slot is too small")
        self.checked += 1
        return prepared


@contextlib.contextmanager
def checking_plans():
    """For sessions that first run inside it, on one thread."""
    oracle = Oracle()
    with (
        mock.patch.object(segments, "make_plan", oracle.make_plan),
        mock.patch.object(segments.SegmentRunner, "_prepare", lambda *arguments: oracle.prepare(*arguments)),
    ):
        yield oracle


@contextlib.contextmanager
def launching_nothing():
    """Results are garbage, so this suits only models whose sizes do not depend on data."""
    with (
        mock.patch.object(segments.GraphCache, "launch", lambda *arguments: 0),
    ):
        yield
