"""Picks the operations that a run needs, and settles their phases (partitioner/placement/phases.py)."""

from collections.abc import Collection, Sequence

from partitioner.placement.roles import Role

from .program import Operation, Program


def _origin(program: Program, register: int) -> int:
    """A feed or an argument is on the device as soon as it is on the host."""
    return program.sources[register][0] if register in program.sources else register


def needed_operations(program: Program, outputs: Collection[int]) -> list[Operation]:
    wanted, needed = set(outputs), []
    for operation in reversed(program.operations):
        if not wanted.isdisjoint(operation.outputs):
            needed.append(operation)
            wanted.update(operation.needs, (_origin(program, register) for register in operation.inputs))
    return needed[::-1]


def assign_phases(program: Program, operations: Sequence[Operation]) -> dict[Operation, int]:
    """Defers shape arithmetic. On the host it would run every time; in the next segment, only when a plan is made.

    It also defers a fill to the segment that reads it, since handing it over would take a launch and its full size.
    """
    phases = {operation: operation.phase for operation in operations}
    segments = {operation.phase for operation in operations if operation.role is Role.GPU}
    first_read: dict[int, int] = {}
    for operation in reversed(operations):
        phase = operation.phase
        movable = operation.role is Role.SHAPE and phase + 1 in segments
        if movable and all(first_read.get(register, phase + 1) > phase for register in operation.outputs):
            phases[operation] = phase = phase + 1
        if operation.is_fill and (reader := first_read.get(operation.outputs[0])) in segments:
            phases[operation] = phase = reader
        for register in operation.needs:
            origin = _origin(program, register)
            first_read[origin] = min(first_read.get(origin, phase), phase)
    return phases
