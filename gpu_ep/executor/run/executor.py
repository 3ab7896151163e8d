"""Walks a schedule, from feeds to outputs."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cpu_ep.values import Items
from partitioner import Partition
from partitioner.placement import Role

from ..memory.context import ExecutionContext
from ..memory.device_tensor import DeviceTensor, Transfers
from ..program.building import build_program
from ..program.node_error import NODE_ERRORS, node_error
from ..program.program import Program, Registers, holds
from ..program.schedule import HostPhase, Segment, Stage, build_schedule, read_on_host
from ..program.stats import RunStats
from .bound import Binding, Target
from .loops import run_loop
from .profile import PROFILE
from .segments import Allocate, SegmentRunner
from .stopping import stop_if_asked

_MAX_SCHEDULES = 16  # one for each set of outputs that is asked for, and of values that stay on the device


class Executor:
    def __init__(self, partition: Partition, context: ExecutionContext | None, share_weights: bool = False) -> None:
        """The executors of one session have one context."""
        program, weights = build_program(partition)
        self.program = program
        self._schedule = functools.lru_cache(_MAX_SCHEDULES)(functools.partial(build_schedule, program))
        self._constants = {each: each.initial_registers() for each in program.with_bodies()}
        self._bodies = {body: build_schedule(body, body.outputs) for body in self._constants if body is not program}
        self._read_on_host = functools.lru_cache(_MAX_SCHEDULES)(read_on_host)
        self._segments = None
        if context is not None and program.modules:
            with context.device.activate("gpu-ep: load"), context.lock:
                self._segments = SegmentRunner(context, program, weights, share_weights)

    def run(
        self, feeds: Sequence[Any], positions: Sequence[int], stats: RunStats, targets: Sequence[Target] | None = None
    ) -> list[Any]:
        """Returns the outputs at `positions`, as values that nothing else refers to, on the host or at `targets`."""
        program = self.program
        wanted = [program.outputs[position] for position in positions]
        if targets is not None or DeviceTensor in map(type, feeds):
            return self._run_bound(feeds, wanted, stats, targets or [Target("")] * len(wanted))
        registers, stages = self._fed(feeds), self._schedule(frozenset(wanted))
        if self._segments is None:
            self._walk(stages, registers, stats)
        else:
            self._on_device(self._segments, stats, self._walk, stages, registers)
        return _all_owned([registers[program.fetched.get(register, register)] for register in wanted], feeds)

    def _fed(self, feeds: Sequence[Any]) -> Registers:
        registers = self._constants[self.program].copy()
        for register, feed in zip(self.program.inputs, feeds):
            registers[register] = feed
        return registers

    def _on_device(self, segments: SegmentRunner, stats: RunStats, work: Callable[..., Any], *arguments: Any) -> Any:
        context = segments.context
        with context.device.activate("gpu-ep: run"), context.lock:  # in this order: a forked child may find it locked
            try:
                segments.begin(stats, PROFILE.get())
                result = work(*arguments, stats)
                segments.end(stats)
            except BaseException:
                segments.abandon()
                raise
        return result

    def _run_bound(
        self, feeds: Sequence[Any], wanted: Sequence[int], stats: RunStats, targets: Sequence[Target]
    ) -> list[Any]:
        """Values on any GPU but the one that runs the model pass through the host."""
        segments = self._segments
        ours = segments.context.allocator if segments else None
        feeds = [x.numpy(stats) if type(x) is DeviceTensor and x.allocator is not ours else x for x in feeds]
        registers = self._fed(feeds)
        if segments is None:
            self._walk(self._schedule(frozenset(wanted)), registers, stats)
            results = [registers[register] for register in wanted]
        else:
            binding = Binding(self.program, segments.context, feeds, list(zip(wanted, targets)))
            results = self._on_device(segments, stats, self._walk_bound, segments, binding, wanted, registers)
        return [target.deliver(result, stats) for target, result in zip(targets, _all_owned(results, feeds))]

    def _walk_bound(
        self, segments: SegmentRunner, binding: Binding, wanted: Sequence[int], registers: Registers, stats: RunStats
    ) -> list[Any]:
        stages = self._schedule(frozenset(wanted), frozenset(binding.inputs), frozenset(binding.staying))
        binding.enter(
            registers, self._read_on_host(stages), Transfers(segments.device, segments.context.allocator, stats)
        )
        self._walk(stages, registers, stats, binding.allocate)
        results = binding.leave(registers)
        if binding.has_copied:
            segments.expect_work()
        return results

    def _walk(
        self, stages: Sequence[Stage], registers: Registers, stats: RunStats, allocate: Allocate | None = None
    ) -> None:
        stop_if_asked()
        for stage in stages:
            if isinstance(stage, Segment):
                assert self._segments is not None
                self._segments.run(stage, registers, stats, allocate)
                stop_if_asked()
                for register in stage.dying:
                    registers[register] = None
            else:
                self._run_on_host(stage, registers, stats)

    def _run_on_host(self, phase: HostPhase, registers: Registers, stats: RunStats) -> None:
        profile, started = PROFILE.get(), 0
        with np.errstate(all="ignore"):
            for operation, dying in phase.steps:
                if not operation.predicate or holds(operation.predicate, registers):
                    inputs = [registers[register] for register in operation.inputs]
                    if profile:
                        started = time.perf_counter_ns()
                    try:
                        if (loop := operation.loop) is None:
                            results = operation.function(*inputs)
                        else:
                            results = run_loop(loop, inputs, self._body_runner(loop.body, stats), self._segments, stats)
                    except NODE_ERRORS as error:
                        raise node_error(operation, error) from error
                    for register, result in zip(operation.outputs, results):
                        registers[register] = result
                    if profile:
                        profile.add_cpu_node(operation, started)
                    stats.cpu_nodes += operation.role is Role.CPU
                    stop_if_asked()
                for register in dying:
                    registers[register] = None

    def _body_runner(self, body: Program, stats: RunStats) -> Callable[[Mapping[int, Any]], list[Any]]:
        def run(given: Mapping[int, Any]) -> list[Any]:
            registers = self._constants[body].copy()
            for register, value in given.items():
                registers[register] = value
            self._walk(self._bodies[body], registers, stats)
            return [registers[register] for register in body.outputs]

        return run


def _all_owned(values: Sequence[Any], feeds: Sequence[Any]) -> list[Any]:
    taken = set(map(id, feeds))
    taken.update([id(item) for feed in feeds if type(feed) is Items for item in feed])
    return [_owned(value, taken) for value in values]


def _owned(value: Any, taken: set[int]) -> Any:
    """The value as the caller's own. `taken` holds the identities of the arrays that the caller has already."""
    if isinstance(value, np.ndarray):
        shared = id(value) in taken or value.base is not None or not value.flags.writeable
        taken.add(id(value))
        return value.copy() if shared or not value.flags.c_contiguous else value
    if type(value) is DeviceTensor:
        return value
    if isinstance(value, list):
        return [_owned(item, taken) for item in value]
    return None if value is None else dict(value)
