"""Gives a dry run's segments to the planner, as on a device whose libraries accept everything."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cpu_ep.shapes.size import peek
from partitioner.graph.weights import computed
from partitioner.placement.roles import Role

from ...device.module import Module
from ...device.protocol import Convolution, Convolve, Matmul
from ...executor.plan.inputs import plain_inputs, read_inputs
from ...executor.plan.planner import Planner
from ...executor.program.program import Operation, Program, Registers, Weight
from ...executor.program.schedule import Segment, build_schedule
from ...lowering.copying import COPY
from ...lowering.steps import Launch, Step
from ...lowering.tensor import ABSOLUTE, Buffer, Tensor, scalar_bits
from .dry_run import DryRun, Findings, Unknown


class Planned(NamedTuple):
    step: Step
    owner: Operation | None  # None: it serves a segment's results
    in_prologue: bool


def operand_bytes(step: Step) -> int:
    """Each tensor counts once, less what a broadcast repeats. A table that the step only indexes counts whole."""
    return sum(map(_distinct_bytes, set(step.tensors)))


def _distinct_bytes(x: Tensor) -> int:
    return int(prod(peek(extent) for extent, stride in zip(x.shape, x.strides) if peek(stride)) * x.dtype.itemsize)


def is_pure_copy(step: Step) -> bool:
    return isinstance(step, Launch) and step.module is COPY


class _Accepting:
    def kernel(self, module: Module, name: str) -> int:
        return 0

    def prepare_matmul(self, matmul: Matmul) -> None:
        """A plan does not ask for the answer."""

    def prepare_convolution(self, convolution: Convolution) -> Convolve:
        return Convolve(lambda *addresses: None, 0)

    def prefers_unfolding(self, convolution: Convolution) -> bool:
        return False


def constant_registers(program: Program, weights: Sequence[Weight]) -> dict[Program, Registers]:
    """With each weight in the order in which a session would store it. Only scalars are read."""
    constants = {each: each.initial_registers() for each in program.with_bodies()}
    for weight in weights:
        x, order = weight.array, weight.order or range(weight.array.ndim)
        buffer = Buffer(x.nbytes, ABSOLUTE)
        buffer.scalar = scalar_bits(computed(x)) if x.size == 1 else None
        stored = Tensor(buffer, x.dtype, tuple(x.shape[axis] for axis in order))
        constants[weight.program][weight.register] = stored.unpermute(order)
    return constants


def planned_steps(run: DryRun, findings: Findings) -> Iterator[Planned]:
    """The nodes of a segment that cannot be planned join those that are left out."""
    program = run.program
    known = [_for_planner(run.read(at), at in program.on_device) for at in range(len(run.registers))]
    constants = [findings.constants[program][at] if at in program.on_device else x for at, x in enumerate(known)]
    for stage in build_schedule(program, program.outputs).stages:
        if not isinstance(stage, Segment):
            continue
        segment = _followed_part(stage, run)
        planner = Planner(segment, constants, _Accepting(), {})
        try:
            plan, _ = planner.plan(read_inputs(segment, known), plain_inputs)
        except Exception as error:  # the other segments, and the rest of the report, do not depend on it
            lost = (each for each in segment.operations if each in run.nodes)
            findings.left_out |= dict.fromkeys(lost, f"planning them fails: {error}")
            continue
        for at, (step, owner) in enumerate(zip(planner.steps, plan.owners)):
            yield Planned(step, owner, at < plan.prologue)


def _for_planner(x: Any, on_device: bool) -> Any:
    """No followed node takes a size from a host value with unknown contents, so any will do."""
    if type(x) is Tensor and not on_device:
        return np.broadcast_to(np.ones((), x.dtype), x.shape)
    return None if type(x) is Unknown else x


def _followed_part(segment: Segment, run: DryRun) -> Segment:
    """Less its shape arithmetic, too, whose results the dry run has."""
    passing = {each for each in segment.operations if not any(each.node) and each.outputs[0] in run.program.sources}
    operations = [x for x in segment.operations if x.role is Role.GPU and (x in run.followed or x in passing)]
    made = {register for each in operations for register in each.outputs}
    lost = {x for each in segment.operations for x in each.outputs if x in run.program.on_device} - made
    read = {register for each in operations for register in each.inputs}
    entering = [register for register in lost & read if type(run.registers[register]) is Tensor]
    return replace(
        segment,
        operations=operations,
        live_in=segment.live_in + entering,
        regions=segment.regions + entering,
        fetches=[(host, device) for host, device in segment.fetches if device not in lost],
        downloads=[each for each in segment.downloads if each in run.followed and each.inputs[0] not in lost],
        live_out=[register for register in segment.live_out if register not in lost],
        exported=[],
    )
