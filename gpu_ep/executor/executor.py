"""Walks a schedule, from feeds to outputs."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_ep.dtypes import Shape
from cpu_ep.values import Items
from partitioner import Partition

from ..device.protocol import Device
from .blame import BLAMEABLE, blame
from .planner import Registers
from .program import build_program
from .schedule import HostPhase, Segment, Stage, build_schedule
from .segments import SegmentRunner
from .stats import RunStats

_MAX_SCHEDULES = 16  # one for each set of outputs that is asked for


class Executor:
    def __init__(self, partition: Partition, device: Device | None, lock: threading.Lock) -> None:
        """`lock` guards the device, which the executors of one session share."""
        program, weights = build_program(partition)
        self._program = program
        self._constants: Registers = [program.constants.get(register) for register in range(len(program.dtypes))]
        self._schedule = functools.lru_cache(_MAX_SCHEDULES)(functools.partial(build_schedule, program))
        self._device, self._lock = device, lock
        self._segments = None
        if device is not None and program.modules:
            with lock, device.activate():
                self._segments = SegmentRunner(device, program, self._constants, weights)

    @property
    def device_bytes(self) -> int:
        return self._segments.device_bytes if self._segments else 0

    def run(self, feeds: Sequence[Any], positions: Sequence[int], stats: RunStats) -> list[Any]:
        """Returns the outputs at `positions`, as arrays that nothing else refers to."""
        registers = self._constants.copy()
        for register, feed in zip(self._program.inputs, feeds):
            registers[register] = feed
        wanted = [self._program.outputs[position] for position in positions]
        stages = self._schedule(frozenset(wanted))
        if self._segments is None or self._device is None:
            self._walk(stages, registers, stats)
        else:
            with self._lock, self._device.activate():
                self._walk(stages, registers, stats)

        taken = {id(x) for feed in feeds for x in (feed if type(feed) is Items else (feed,))}
        return [_owned(registers[register], taken) for register in wanted]

    def _walk(self, stages: Sequence[Stage], registers: Registers, stats: RunStats) -> None:
        resident: dict[int, Shape] = {}
        for stage in stages:
            if isinstance(stage, Segment):
                assert self._segments is not None
                self._segments.run(stage, registers, resident, stats)
                for register in stage.dying:
                    registers[register] = None
            else:
                _run_on_host(stage, registers)
                stats.cpu_nodes += stage.cpu_nodes


def _owned(value: Any, taken: set[int]) -> Any:
    """The value as the caller's own. `taken` holds the identities of the arrays that the caller has already."""
    if isinstance(value, np.ndarray):
        shared = id(value) in taken or value.base is not None or not value.flags.writeable
        taken.add(id(value))
        return value.copy() if shared or not value.flags.c_contiguous else value
    if isinstance(value, list):
        return [_owned(item, taken) for item in value]
    return None if value is None else dict(value)


def _run_on_host(phase: HostPhase, registers: Registers) -> None:
    with np.errstate(all="ignore"):
        for operation, dying in phase.steps:
            try:
                results = operation.function(*[registers[register] for register in operation.inputs])
            except BLAMEABLE as error:
                raise blame(operation, error) from error
            for register, result in zip(operation.outputs, results):
                registers[register] = result
            for register in dying:
                registers[register] = None
