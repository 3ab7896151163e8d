"""Where a run's launches and bytes go. The planner is asked, with no device, no compiler and no data."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from cpu_ep.dtypes import BOOL
from partitioner import Partition
from partitioner.graph.signature import Port
from partitioner.graph.types import type_name

from ...executor.program.building import build_program
from ...executor.program.program import Operation
from ..copy_sizes import stand_in
from ..random_inputs import assumed_shape
from .dry_run import DryRun, Findings, Unknown
from .planning import Planned, constant_registers, is_pure_copy, operand_bytes, planned_steps

READ_BACK = 16  # is assumed for a size that depends on data
RESULTS, ARGUMENTS = "(results)", "(arguments)"  # the kinds of launches that no node asks for


@dataclass
class Counts:
    launches: int = 0  # of a run that repeats its shapes, the copies among them
    bytes: int = 0  # of their operands
    copies: int = 0  # launches that compute nothing
    copy_bytes: int = 0
    skipped: int = 0  # further launches, which only a run with new shapes makes
    skipped_bytes: int = 0

    def add(self, planned: Planned) -> None:
        nbytes = operand_bytes(planned.step)
        if planned.in_prologue:
            self.skipped += 1
            self.skipped_bytes += nbytes
            return
        self.launches += 1
        self.bytes += nbytes
        if is_pure_copy(planned.step):
            self.copies += 1
            self.copy_bytes += nbytes


@dataclass(frozen=True)
class LeftOut:
    nodes: list[str]
    reason: str


@dataclass
class Launches:
    """`gpu-ep explain --json` prints it."""

    total: Counts = field(default_factory=Counts)
    by_operator: dict[str, Counts] = field(default_factory=dict)  # those with the most launches first
    by_result: dict[str, Counts] = field(default_factory=dict)  # of each node, under the name of its first result
    assumed_dims: dict[str, int] = field(default_factory=dict)
    assumed_shapes: dict[str, list[int]] = field(default_factory=dict)  # of inputs with a free axis that has no name
    assumed_read_backs: dict[str, int] = field(default_factory=dict)  # sizes that depend on data
    assumed_true: list[str] = field(default_factory=list)  # conditions that depend on data
    loops: list[str] = field(default_factory=list)  # of which only the first iteration is counted
    left_out: list[LeftOut] = field(default_factory=list)
    interior_bytes: dict[str, int | None] = field(default_factory=dict)  # of each value that an interior copy moves
    error: str | None = None  # why nothing could be counted


def count_launches(placed: Partition) -> Launches:
    """At the sizes that `gpu-ep run` makes up. It never raises."""
    try:
        return count_at(placed, {})
    except Exception as error:  # the rest of the report does not depend on it
        return Launches(error=str(error) or repr(error))


def count_at(placed: Partition, shapes: Mapping[str, Iterable[int]]) -> Launches:
    """`shapes` are those of some of the inputs."""
    result = Launches()
    program, weights = build_program(placed)
    findings = Findings(constant_registers(program, weights), READ_BACK)
    inputs = list(_inputs(placed, shapes, result))
    DryRun(program, placed.graph, placed.placements, findings).run(inputs)
    nodes = {operation: node for run in findings.runs for operation, node in run.nodes.items()}
    by_operator = defaultdict[str, Counts](Counts)
    for planned in (each for run in findings.runs for each in planned_steps(run, findings)):
        result.total.add(planned)
        if node := nodes.get(planned.owner) if planned.owner else None:
            result.by_result.setdefault(_first_result(node), Counts()).add(planned)
        by_operator[node.op_type if node else _kind_without_node(planned.owner)].add(planned)
    result.by_operator = dict(sorted(by_operator.items(), key=lambda pair: (-pair[1].launches, -pair[1].bytes)))
    result.assumed_true += findings.conditions
    result.loops, result.assumed_read_backs = findings.loops, dict.fromkeys(findings.sizes, READ_BACK)
    result.interior_bytes = findings.copy_bytes
    if findings.sizes:  # a copy's size is told without them
        DryRun(program, placed.graph, placed.placements, sure := Findings(findings.constants, None)).run(inputs)
        result.interior_bytes = sure.copy_bytes
    reasons = defaultdict[str, list[str]](list)
    for operation, reason in findings.left_out.items():
        reasons[reason].append((nodes[operation].name if operation in nodes else operation.node[0]) or "")
    result.left_out = [LeftOut(names, reason) for reason, names in reasons.items()]
    return result


def _first_result(node: ir.Node) -> str:
    return next((value.name for value in node.outputs if value.name), "")


def _kind_without_node(owner: Operation | None) -> str:
    return ARGUMENTS if owner else RESULTS


def _inputs(placed: Partition, shapes: Mapping[str, Iterable[int]], result: Launches) -> Iterator[Any]:
    """Notes in `result` what it assumes."""
    ports = placed.signature.inputs
    for port, value in zip(ports, placed.graph.inputs):
        if not type_name(port.type).startswith("tensor"):
            yield Unknown(f"their sizes depend on '{port.name}', which is no tensor")
        elif port.name in shapes:
            yield stand_in(port.dtype, list(shapes[port.name]))
        elif port.dims is None:
            yield Unknown(f"the model does not declare the shape of '{port.name}'")
        elif _is_flag(port) and any(node.op_type in ("If", "Not") for node, _ in value.uses()):
            result.assumed_true.append(port.name)  # here, so that its negation is false
            yield np.ones(assumed_shape(port, ports, {}), BOOL)
        else:
            shape = assumed_shape(port, ports, result.assumed_dims)
            if None in port.dims:
                result.assumed_shapes[port.name] = shape
            yield stand_in(port.dtype, shape)


def _is_flag(port: Port) -> bool:
    return port.dtype == BOOL and all(dim == 1 for dim in port.dims or ())
