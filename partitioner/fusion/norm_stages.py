"""A norm and the elementwise nodes around it, laid out as stages that a kernel runs in turn on values in registers.

A stage is a chain of formulas. It reads the result of the stage before it, and tensors in memory. It ends where a value
must be stored, or where its row or group must be measured.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import FLOATS, INT8, UINT8, DType, widened_type

from ..graph.nodes import (
    GROUP_NORMS,
    attribute,
    attributes,
    describe,
    dtype,
    is_one_of,
    known_dims,
    operand,
    present_inputs,
)
from .chain import Chain, Input, Operand, Result, Step, is_number, is_repeated
from .fuser import Fuser
from .norm_patterns import squared
from .norms import NORM_NAMES

LENGTHS = ("ReduceL2", "ReduceSumSquare", "ReduceSum")  # the last, of squares
CARRIED, SQUARES, FIRST_OPERAND = Input(0), Input(1), 2  # the inputs of every stage's chain
_RESULT_TYPES = (*FLOATS, INT8, UINT8)  # a float holds any of their values


class Measure(enum.Enum):
    """What the next stage gets."""

    NOTHING = enum.auto()  # the values
    VARIANCE = enum.auto()  # their distances from the mean, over the deviation
    MEAN_SQUARE = enum.auto()  # the values, over the root of that
    SUM_OF_SQUARES = enum.auto()  # the values, and that as SQUARES


class Arithmetic(enum.Enum):
    """The formulas of steps that stand for a part of a norm, and not for a node."""

    SUM = enum.auto()  # of any number of operands
    PRODUCT = enum.auto()
    PRODUCT_AND_SUM = enum.auto()
    ROOT = enum.auto()

    def __init__(self, value: int) -> None:
        self.numbers, self.complaint, self.is_costly = (), "", False


class Stage(NamedTuple):
    steps: Sequence[Step]
    stored: DType | None = None
    measure: Measure = Measure.NOTHING
    epsilon: float = 0.0

    @property
    def inputs(self) -> set[Input]:
        return {each for step in self.steps for each in step.operands if isinstance(each, Input)}


class Source(NamedTuple):
    """An operand: a tensor, or rows of a table."""

    tensor: ir.Value
    indices: ir.Value | None = None
    lookup: str = ""  # names the Gather


class Unfit(Exception):
    """These nodes make no line of stages, though they may with more."""


def is_row_norm(node: ir.Node) -> bool:
    return node.domain == OWN and node.op_type in NORM_NAMES


def measured_by(length: ir.Node) -> ir.Value | None:
    """The value whose squares one of LENGTHS adds up."""
    return squared(operand(length)) if length.op_type == "ReduceSum" else operand(length)


def affine(unit: Operand, scale: Operand | None, bias: Operand | None, result: DType) -> Step:
    operands = [each for each in (unit, scale, bias) if each is not None]
    formula = Arithmetic.SUM if scale is None else Arithmetic.PRODUCT if bias is None else Arithmetic.PRODUCT_AND_SUM
    return Step(formula, operands, widened_type(result))


def is_smaller(value: ir.Value, whole: ir.Value) -> bool:
    """Known to be repeated along some axis of `whole`."""
    ours, theirs = known_dims(value), known_dims(whole)
    if ours is None or theirs is None:
        return False
    return len(ours) < len(theirs) or any(a == 1 and b != 1 for a, b in zip(ours[::-1], theirs[::-1]))


class Staged:
    """The stages of `nodes`, which come in the graph's order. `whole` is what the first norm among them measures."""

    def __init__(self, fuser: Fuser, nodes: Sequence[ir.Node], whole: ir.Value) -> None:
        self._fuser, self._whole = fuser, whole
        self.nodes = nodes
        self.stages: list[Stage] = []
        self.results: list[ir.Value] = []  # of the stages that are stored
        self.repeated: list[ir.Node] = []  # computed here too, though they are not among the nodes
        self._lookups: dict[ir.Value, Source] = {}
        self._chain = Chain(fuser, [ir.Value() for _ in range(FIRST_OPERAND)])
        self._norm: ir.Node | None = None  # that ended the last stage
        for node in nodes:
            if is_row_norm(node) or is_one_of(node, (*GROUP_NORMS, *LENGTHS)):
                self._measure(node)
            if fuser.escapes(result := node.outputs[0], nodes):
                self._end(self._express(result), result, stored=True)
        if not self.stages or not self.stages[-1].stored or self.stages[-1].measure is not Measure.NOTHING:
            raise Unfit
        if any(is_smaller(result, self.results[-1]) for result in self.results):  # all are stored in the last's shape
            raise Unfit

    @property
    def operands(self) -> list[Source]:
        return [self._lookups.get(x, Source(x)) for x in self._chain.inputs[FIRST_OPERAND:]]

    def _measure(self, node: ir.Node) -> None:
        if is_row_norm(node):
            terms = [self._term(node, index) for index in range(0, len(node.inputs) - 2, 2)]
            total = self._step(Arithmetic.SUM, terms, node.outputs[0])
            measure = Measure.VARIANCE if attributes(node)["centred"] else Measure.MEAN_SQUARE
            stored = len(node.outputs) > 1 and self._fuser.escapes(node.outputs[1], self.nodes)
            self._end(total, node.outputs[1] if stored else None, stored, measure, attributes(node)["epsilon"])
        elif node.op_type in GROUP_NORMS:
            self._end(self._express(operand(node)), None, False, Measure.VARIANCE, attribute(node, "epsilon"))
            self._chain.known[node.outputs[0]] = CARRIED  # its kernel applies the scale and the bias
        else:
            self._end(self._express(self._whole), self._whole, False, Measure.SUM_OF_SQUARES)
        self._norm = node

    def _term(self, norm: ir.Node, index: int) -> Operand:
        if (indices := norm.inputs[index + 1]) is None:
            return self._express(operand(norm, index))
        if any(x.producer() in self.nodes for x in (operand(norm, index), indices)):
            raise Unfit
        rows = ir.Value()
        self._lookups[rows] = Source(operand(norm, index), indices, attributes(norm)["lookups"][index // 2])
        return self._chain.operand(rows)

    def _express(self, value: ir.Value) -> Operand:
        chain, node = self._chain, value.producer()
        if value in chain.known:
            return chain.known[value]
        if node is None or (node not in self.nodes and not is_repeated(self._fuser, node)):
            return chain.operand(value)
        if self._fuser.formula(node):
            self.repeated += [node] * (node not in self.nodes)
            for _, x in present_inputs(node):
                if not is_number(x, node):
                    self._express(x)
            return chain.add(node)
        if node.op_type == "Gather":
            self._lookups[value] = Source(operand(node), operand(node, 1), describe(node))
            return chain.operand(value)
        if node.op_type == "Expand":  # to the shape that the carried value has anyway
            result = self._express(operand(node))
        elif node is not self._norm or value is not node.outputs[0]:
            raise Unfit
        elif is_row_norm(node):
            scale, bias = (self._express(x) if x else None for x in node.inputs[-2:])
            chain.steps.append(affine(CARRIED, scale, bias, _type_of(value)))
            result = Result(len(chain.steps) - 1)
        else:
            result = self._step(Arithmetic.ROOT if node.op_type == "ReduceL2" else Arithmetic.SUM, [SQUARES], value)
        chain.known[value] = result
        return result

    def _step(self, formula: Arithmetic, operands: Sequence[Operand], like: ir.Value) -> Result:
        self._chain.steps.append(Step(formula, operands, widened_type(_type_of(like))))
        return Result(len(self._chain.steps) - 1)

    def _end(
        self,
        result: Operand,
        value: ir.Value | None,
        stored: bool,
        measure: Measure = Measure.NOTHING,
        epsilon: float = 0.0,
    ) -> None:
        """The next stage knows `value` as the carried one, unless that is then normalised."""
        chain = self._chain
        if not isinstance(result, Result) or result.index < len(chain.steps) - 1:
            self._step(Arithmetic.SUM, [result], value or self._whole)
        stage = Stage(chain.steps, dtype(value) if stored else None, measure, epsilon)
        if self.stages and CARRIED not in stage.inputs:  # so each stage's shape includes those before it
            raise Unfit
        if stored and value:
            if stage.stored not in _RESULT_TYPES or is_smaller(value, self._whole):
                raise Unfit
            self.results.append(value)
        self.stages.append(stage)
        self._chain, self._norm = Chain(self._fuser, chain.inputs), None
        if value and measure in (Measure.NOTHING, Measure.SUM_OF_SQUARES):
            self._chain.known[value] = CARRIED


def _type_of(value: ir.Value) -> DType:
    kind = dtype(value)
    assert kind is not None
    return kind
