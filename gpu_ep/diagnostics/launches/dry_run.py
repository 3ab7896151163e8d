"""Follows shapes through a program with no data and no device, and finds what cannot be planned without them.

A register holds an array if its contents are known, a Tensor if only its shape is, an Unknown if not even that is, and
None in a branch that is not taken.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from cpu_ep.dtypes import BOOL
from partitioner.control.loops import BODY
from partitioner.graph import nodes
from partitioner.placement.bodies import PLACED
from partitioner.placement.phases import order_steps
from partitioner.placement.roles import Placement, Role

from ...executor.program.phases import needed_operations
from ...executor.program.program import Loop, Operation, Program, Registers, holds
from ...lowering.recorder import ShapesOnly
from ...lowering.tensor import Tensor
from ..copy_sizes import inferred_results, stand_in

_MOST_COMPUTED = 1024  # elements of a CPU node's result, which may yet be read as sizes


class Unknown(NamedTuple):
    reason: str


@dataclass
class Findings:
    """Of a program and its bodies."""

    constants: Mapping[Program, Registers]
    read_back: int | None  # what to assume for a size that is read back
    runs: "list[DryRun]" = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)  # that were taken to be true
    sizes: list[str] = field(default_factory=list)  # that were read back, and so assumed
    loops: list[str] = field(default_factory=list)  # whose first iteration was followed
    left_out: dict[Operation, str] = field(default_factory=dict)  # GPU nodes, each with the reason
    copy_bytes: dict[str, int | None] = field(default_factory=dict)  # by the value that crosses. None: unknown.


class DryRun:
    def __init__(
        self, program: Program, graph: ir.Graph, placements: Mapping[ir.Node, Placement], findings: Findings
    ) -> None:
        self.program, self._findings = program, findings
        self.registers = list(findings.constants[program])
        of_nodes = [each for each in program.operations if any(each.node)]  # the others only pass a value on
        self.nodes = {each: step.node for each, step in zip(of_nodes, order_steps(graph, placements), strict=True)}
        self.followed: set[Operation] = set()
        self._assumed: set[int] = set()
        findings.runs.append(self)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        program, registers = self.program, self.registers
        for register, value in zip(program.inputs, inputs):
            registers[register] = value
            if register in program.twins:
                registers[program.twins[register]] = _without_contents(value)
        with np.errstate(all="ignore"):
            for operation in needed_operations(program, program.outputs):
                if self._is_taken(operation):
                    for register, result in zip(operation.outputs, self._results(operation)):
                        registers[register] = result
        return [registers[register] for register in program.outputs]

    def _name(self, register: int) -> str:
        return self.program.names.get(register, "").removesuffix("@cpu")

    def _assume_true(self, register: int) -> None:
        if type(x := self.registers[register]) in (Tensor, Unknown):
            self.registers[register] = np.ones(x.shape if type(x) is Tensor else (), BOOL)
            self._assumed.add(register)
            self._findings.conditions.append(self._name(register))

    def _is_taken(self, operation: Operation) -> bool:
        for step in operation.predicate:
            self._assume_true(condition := step[0])
            if not holds((step,), self.registers):
                if condition in self._assumed:
                    self._leave_out(operation, f"they run only if '{self._name(condition)}' is false")
                return False
        if (node := self.nodes.get(operation)) and nodes.is_choice(node):
            self._assume_true(operation.inputs[0])
        return True

    def _leave_out(self, operation: Operation, reason: str) -> None:
        if operation.role is Role.GPU and operation in self.nodes and not operation.shape_only:
            self._findings.left_out[operation] = reason
        for each in operation.loop.body.operations if operation.loop else ():
            if each.role is Role.GPU and any(each.node):
                self._findings.left_out[each] = reason

    def read(self, register: int) -> Any:
        """A feed or an argument is on the device as soon as it is on the host."""
        if register in self.program.sources:
            return _without_contents(self.registers[self.program.sources[register][0]])
        return self.registers[register]

    def _results(self, operation: Operation) -> Sequence[Any]:
        inputs = list(map(self.read, operation.inputs))
        if operation.loop:
            return self._first_iteration(operation, operation.loop, inputs)
        results: Any = next((x for x in inputs if type(x) is Unknown), None)
        if operation.role in (Role.UPLOAD, Role.DOWNLOAD) and inputs[0] is not None:
            nbytes = None if results else _without_contents(inputs[0]).nbytes
            self._findings.copy_bytes[self._name(operation.inputs[0])] = nbytes
        try:
            results = results or self._apply(operation, inputs)
        except Exception as error:  # whatever it is, the rest can still be counted
            results = Unknown(f"{operation.label} fails at these sizes: {error}")
        if type(results) is not Unknown:
            self.followed.add(operation)
            return [results] if type(results) is Tensor else results
        self._leave_out(operation, results.reason)
        return [self._as_inferred(register, results) for register in operation.outputs]

    def _apply(self, operation: Operation, inputs: Sequence[Any]) -> Any:
        if operation.read_back and self._findings.read_back and _is_one_integer(inputs[0]):
            self._findings.sizes.append(self._name(operation.inputs[0]))
            return [np.full(inputs[0].shape, self._findings.read_back, inputs[0].dtype)]
        if operation.role in (Role.UPLOAD, Role.DOWNLOAD):
            return list(map(_without_contents, inputs))
        on_host = ((r, x) for r, x in zip(operation.inputs, inputs) if r not in self.program.on_device)
        data = next((register for register, x in on_host if type(x) is Tensor), None)
        depends = Unknown(f"their sizes depend on the data in '{self._name(data or operation.outputs[0])}'")
        if operation.role is Role.GPU:
            return depends if data else operation.function(ShapesOnly(), *inputs)
        if operation.metadata_only or (operation.role is not Role.CPU and not data):
            return operation.function(*inputs)
        node = self.nodes[operation]
        if nodes.is_choice(node):
            return [inputs[1] if inputs[0].any() else inputs[2]]
        results = inferred_results(node, inputs)
        if not data and nodes.is_deterministic(node) and all(x.size <= _MOST_COMPUTED for x in results):
            return operation.function(*inputs)
        return results or Unknown(f"their sizes depend on the result of {operation.label}, which runs on the CPU")

    def _as_inferred(self, register: int, otherwise: Unknown) -> Tensor | Unknown:
        """The model may fix a size that follows one which only a run can tell."""
        dims: Any = self.program.dims.get(register)
        dtype = self.program.dtypes[register]
        return otherwise if dims is None or None in dims or dtype is None else stand_in(dtype, dims)

    def _first_iteration(self, operation: Operation, loop: Loop, inputs: Sequence[Any]) -> list[Any]:
        node = self.nodes[operation]
        body = DryRun(loop.body, node.meta[BODY].graph, node.meta[PLACED].placements, self._findings)
        _, *results = body.run(inputs[2:])
        if loop.body.modules:
            self._findings.loops.append(nodes.origin(node)[0])
        unknown = Unknown(f"their sizes depend on the iterations of {operation.label}")
        found = zip(operation.outputs, _after_loop(loop, inputs, results))
        return [x or self._as_inferred(register, unknown) for register, x in found]


def _after_loop(loop: Loop, inputs: Sequence[Any], results: Sequence[Any]) -> Iterator[Tensor | None]:
    """Shapes that the first iteration keeps are taken to stay, and a loop with no condition runs all its trips."""
    trips, firsts = inputs[0], [x if type(x) is Tensor else None for x in map(_without_contents, results)]
    carried = list(zip(map(_without_contents, inputs[2:]), firsts[: loop.carried]))
    is_steady = all(type(before) is Tensor and after and before.shape == after.shape for before, after in carried)
    condition: Any = loop.body.constants.get(loop.body.outputs[0], False)
    is_counted = is_steady and type(trips) is np.ndarray and trips.size == 1 and np.all(condition)
    yield from (after if is_steady else None for _, after in carried)
    for x in firsts[loop.carried :]:
        yield stand_in(x.dtype, (max(trips.item(), 0) * x.shape[0], *x.shape[1:])) if x and is_counted else None


def _is_one_integer(x: Tensor | None) -> bool:
    return x is not None and x.size == 1 and x.dtype.kind in "iu"


def _without_contents(x: Any) -> Any:
    if type(x) is Tensor or isinstance(x, np.ndarray):
        return stand_in(x.dtype, x.shape)
    return x if x is None or type(x) is Unknown else Unknown("their sizes depend on a sequence or a map")
