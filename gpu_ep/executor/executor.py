"""Walks a schedule, from feeds to outputs."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cpu_ep.values import Items
from partitioner import Partition
from partitioner.placement import Role

from ..device.protocol import Device
from .blame import BLAMEABLE, blame
from .building import build_program
from .loops import run_loop
from .program import Program, Registers, holds
from .schedule import HostPhase, Segment, Stage, build_schedule
from .segments import SegmentRunner
from .stats import RunStats
from .stopping import stop_if_asked

_MAX_SCHEDULES = 16  # one for each set of outputs that is asked for


class Executor:
    def __init__(self, partition: Partition, device: Device | None, lock: threading.Lock) -> None:
        """`lock` guards the device, which the executors of one session share."""
        program, weights = build_program(partition)
        self._program = program
        self._schedule = functools.lru_cache(_MAX_SCHEDULES)(functools.partial(build_schedule, program))
        self._constants = {each: each.initial_registers() for each in program.with_bodies()}
        self._bodies = {body: build_schedule(body, body.outputs) for body in self._constants if body is not program}
        self._device, self._lock = device, lock
        self._segments = None
        if device is not None and program.modules:
            with lock, device.activate():
                self._segments = SegmentRunner(device, program, weights)

    @property
    def device_bytes(self) -> int:
        return self._segments.device_bytes if self._segments else 0

    def run(self, feeds: Sequence[Any], positions: Sequence[int], stats: RunStats) -> list[Any]:
        """Returns the outputs at `positions`, as values that nothing else refers to."""
        program = self._program
        registers = self._constants[program].copy()
        for register, feed in zip(program.inputs, feeds):
            registers[register] = feed
        wanted = [program.outputs[position] for position in positions]
        stages = self._schedule(frozenset(wanted))
        if self._segments is None or self._device is None:
            self._walk(stages, registers, stats)
        else:
            with self._lock, self._device.activate():
                self._segments.begin()
                self._walk(stages, registers, stats)
                self._segments.end(stats)

        taken = set(map(id, feeds))
        taken.update([id(item) for feed in feeds if type(feed) is Items for item in feed])
        return [_owned(registers[program.fetched.get(register, register)], taken) for register in wanted]

    def _walk(self, stages: Sequence[Stage], registers: Registers, stats: RunStats) -> None:
        stop_if_asked()
        for stage in stages:
            if isinstance(stage, Segment):
                assert self._segments is not None
                self._segments.run(stage, registers, stats)
                stop_if_asked()
                for register in stage.dying:
                    registers[register] = None
            else:
                self._run_on_host(stage, registers, stats)

    def _run_on_host(self, phase: HostPhase, registers: Registers, stats: RunStats) -> None:
        with np.errstate(all="ignore"):
            for operation, dying in phase.steps:
                if not operation.guard or holds(operation.guard, registers):
                    inputs = [registers[register] for register in operation.inputs]
                    try:
                        if (loop := operation.loop) is None:
                            results = operation.function(*inputs)
                        else:
                            results = run_loop(loop, inputs, self._body_runner(loop.body, stats), self._segments, stats)
                    except BLAMEABLE as error:
                        raise blame(operation, error) from error
                    for register, result in zip(operation.outputs, results):
                        registers[register] = result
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


def _owned(value: Any, taken: set[int]) -> Any:
    """The value as the caller's own. `taken` holds the identities of the arrays that the caller has already."""
    if isinstance(value, np.ndarray):
        shared = id(value) in taken or value.base is not None or not value.flags.writeable
        taken.add(id(value))
        return value.copy() if shared or not value.flags.c_contiguous else value
    if isinstance(value, list):
        return [_owned(item, taken) for item in value]
    return None if value is None else dict(value)
