"""Chains of elementwise nodes, as data from which a provider generates one function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import Array, DType

from ..graph.nodes import constant, dtype, present_inputs
from .fuser import Fuser, is_widening_cast, scalar


@dataclass(frozen=True)
class Input:
    index: int


@dataclass(frozen=True)
class Result:
    index: int  # of an earlier step


Operand = Input | Result | Array  # the last is a scalar


class Formula(Protocol):
    """What a fusion may ask of the formula in a node's Claim."""

    @property
    def numbers(self) -> Sequence[float]: ...

    @property
    def complaint(self) -> str: ...  # about bad data, if it checks for any

    @property
    def is_costly(self) -> bool: ...


class Step(NamedTuple):
    formula: Formula
    operands: Sequence[Operand]
    dtype: DType


class Chain:
    def __init__(self, fuser: Fuser, first_inputs: Sequence[ir.Value] = ()) -> None:
        self._fuser = fuser
        self.steps: list[Step] = []
        self.inputs = list(first_inputs)
        self.known: dict[ir.Value, Operand] = {value: Input(index) for index, value in enumerate(first_inputs)}

    def operand(self, value: ir.Value) -> Operand:
        """What no step computes is an input."""
        if value not in self.known:
            self.known[value] = Input(len(self.inputs))
            self.inputs.append(value)
        return self.known[value]

    def add(self, node: ir.Node, instead: Mapping[ir.Value, Operand] | None = None) -> Result:
        """Nodes come in the graph's order."""
        if _is_fused(node):
            return self._add_fused(node)
        values, operands = [value for _, value in present_inputs(node)], []
        for value in values:
            if instead and value in instead:
                operands.append(instead[value])
            elif is_number(value, node) and (array := constant(value)) is not None:
                operands.append(array.reshape(()))
            else:
                operands.append(self.operand(value))
        result_type = dtype(node.outputs[0])
        assert result_type is not None
        self.known[node.outputs[0]] = result = Result(len(self.steps))
        self.steps.append(Step(cast(Formula, self._fuser.formula(node)), operands, result_type))
        return result

    def _add_fused(self, node: ir.Node) -> Result:
        inputs, first = [self.operand(value) for _, value in present_inputs(node)], len(self.steps)

        def renumbered(x: Operand) -> Operand:
            return inputs[x.index] if isinstance(x, Input) else Result(first + x.index) if isinstance(x, Result) else x

        steps = node.attributes["chain"].value
        self.steps += [step._replace(operands=list(map(renumbered, step.operands))) for step in steps]
        self.known[node.outputs[0]] = result = Result(len(self.steps) - 1)
        return result


def _is_fused(node: ir.Node) -> bool:
    return node.op_type == "FusedElementwise" and node.domain == OWN


def is_chain(fuser: Fuser, node: ir.Node) -> bool:
    """Whether a Chain can add it."""
    return _is_fused(node) or bool(fuser.formula(node))


def is_repeated(fuser: Fuser, node: ir.Node) -> bool:
    """Computing it again costs less than reading its wider result."""
    return bool(fuser.formula(node)) and (is_widening_cast(node) or node.op_type == "DequantizeLinear")


def inputs_of(steps: Sequence[Step], last: int) -> list[int]:
    """The inputs on which one step's result depends."""
    needed: set[Input | Result] = {Result(last)}
    for index in range(last, -1, -1):
        if Result(index) in needed:
            needed.update(x for x in steps[index].operands if isinstance(x, (Input, Result)))
    return sorted(x.index for x in needed if isinstance(x, Input))


def is_number(value: ir.Value, node: ir.Node) -> bool:
    """A constant that has no bearing on the shape of the node's result."""
    return any(x.const_value is None and scalar(value, x) is not None for _, x in present_inputs(node))
