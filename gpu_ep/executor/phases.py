"""Sorts operations into alternating phases: even ones on the host, odd ones segments of GPU work.

Everything runs as early as it can, which gives the fewest segments, and so the fewest waits.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from partitioner.placement import Role

from .program import Operation, Program


def _origin(program: Program, register: int) -> int:
    """A feed or an argument is on the device as soon as it is on the host."""
    return program.sources[register][0] if register in program.sources else register


def needed_operations(program: Program, outputs: Collection[int]) -> list[Operation]:
    wanted, needed = set(outputs), []
    for operation in reversed(program.operations):
        if not wanted.isdisjoint(operation.outputs):
            needed.append(operation)
            wanted.update(operation.inputs, (_origin(program, register) for register in operation.inputs))
    return needed[::-1]


def assign_phases(program: Program, operations: Sequence[Operation]) -> dict[Operation, int]:
    phases, ready = {}, dict[int, int]()
    for operation in operations:
        phase = max((ready.get(r, ready.get(_origin(program, r), 0)) for r in operation.inputs), default=0)
        if operation.role in (Role.GPU, Role.DOWNLOAD):
            phase |= 1
        elif operation.role is not Role.SHAPE:  # an upload's value, too, must be complete before a segment starts
            phase += phase % 2
        phases[operation] = phase
        ready |= dict.fromkeys(operation.outputs, phase + (operation.role is Role.DOWNLOAD))
    _defer_shape_arithmetic(program, operations, phases)
    return phases


def _defer_shape_arithmetic(program: Program, operations: Sequence[Operation], phases: dict[Operation, int]) -> None:
    """On the host it would run every time; in the next segment, only when a plan is made."""
    last_segment = max((phase for operation, phase in phases.items() if operation.role is Role.GPU), default=0)
    first_read: dict[int, int] = {}
    for operation in reversed(operations):
        phase = phases[operation]
        movable = operation.role is Role.SHAPE and phase % 2 == 0 and phase < last_segment
        if movable and all(first_read.get(register, last_segment) > phase for register in operation.outputs):
            phases[operation] = phase = phase + 1
        for register in operation.inputs:
            origin = _origin(program, register)
            first_read[origin] = min(first_read.get(origin, phase), phase)
