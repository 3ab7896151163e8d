"""Finds layer norms and RMS norms, as single operators or spelt out, with the Casts and the sum that feed them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from cpu_ep.dtypes import FLOAT64, FLOATS

from ..graph.nodes import BRANCH, attribute, constant, dtype, operand, other_operand, producer, rank, static_size
from .fuser import Fuser, is_widening_cast, scalar

_MAX_TERMS = 4


@dataclass
class Norm:
    nodes: list[ir.Node]  # the last one gives the result
    x: ir.Value
    centred: bool
    axis: int
    epsilon: float
    scale: ir.Value | None = None
    bias: ir.Value | None = None
    terms: list[ir.Value] = field(default_factory=list)  # whose sum is x
    reused_sum: ir.Value | None = None  # that sum, if something else reads it too

    @property
    def y(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def name(self) -> str:
        return "layer norm" if self.centred else "RMS norm"

    @property
    def over_last_axis(self) -> bool:
        return self.axis in (-1, (rank(self.x) or 0) - 1)

    @property
    def position(self) -> ir.Node:
        """Where a fused node must stand."""
        return (self.reused_sum and self.reused_sum.producer()) or self.nodes[-1]


def find_norms(fuser: Fuser) -> Iterator[Norm]:
    for node in fuser.nodes("LayerNormalization", "RMSNormalization", "ReduceMean"):
        norm = _spelt_out(fuser, node) if node.op_type == "ReduceMean" else _single(node)
        if norm and dtype(norm.x) in FLOATS:
            _take_cast(fuser, norm)
            norm.terms = [norm.x]
            yield norm


def _single(node: ir.Node) -> Norm | None:
    if len(node.outputs) > 1:
        return None
    axis, epsilon = attribute(node, "axis"), attribute(node, "epsilon")
    scale, bias = [*node.inputs[1:], None][:2]
    return Norm([node], operand(node), node.op_type == "LayerNormalization", axis, epsilon, scale, bias)


def reduced_axes(mean: ir.Node) -> list[int] | None:
    """Counted from the end. None unless it keeps its dimensions."""
    given = constant(mean.inputs[1]) if len(mean.inputs) > 1 else mean.attributes.get_ints("axes")
    dimensions = rank(operand(mean))
    if given is None or getattr(given, "ndim", 1) != 1 or not attribute(mean, "keepdims"):
        return None
    if max(given, default=0) >= 0 and not dimensions:
        return None
    return sorted(int(axis) if axis < 0 else int(axis) - (dimensions or 0) for axis in given)


def _uncast(x: ir.Value) -> ir.Value:
    source = x.producer()
    return operand(source) if source and is_widening_cast(source) else x


def squared(value: ir.Value) -> ir.Value | None:
    node = producer(value, "Pow", "Mul")
    if node is None:
        return None
    x = operand(node)
    return x if (node.inputs[1] is x if node.op_type == "Mul" else scalar(node.inputs[1], x) == 2) else None


def _next(fuser: Fuser, value: ir.Value, *op_types: str) -> ir.Node | None:
    return next((node for node in fuser.readers(value) if not node.domain and node.op_type in op_types), None)


def _spelt_out(fuser: Fuser, variance: ir.Node) -> Norm | None:
    """x / sqrt(mean(x * x) + epsilon), in any of its forms, where x may be a deviation from the mean."""
    x, square = squared(operand(variance)), operand(variance).producer()
    if x is None or square is None:
        return None
    nodes, epsilon = [square, variance], 0.0
    if add := _next(fuser, variance.outputs[0], "Add"):
        if (added := scalar(other_operand(add, variance.outputs[0]), x)) is None:
            return None
        nodes, epsilon = [*nodes, add], added

    power = 1.0  # of the variance, so far
    while step := _next(fuser, value := nodes[-1].outputs[0], "Sqrt", "Reciprocal", "Pow", "Div", "Mul"):
        other = other_operand(step, value) if len(step.inputs) == 2 else value
        nodes.append(step)
        divides = step.op_type == "Div" and step.inputs[1] is value
        if _uncast(other) is _uncast(x) and ((divides and power == 0.5) or (step.op_type == "Mul" and power == -0.5)):
            break
        if step.op_type == "Sqrt":
            power /= 2
        elif step.op_type == "Reciprocal" or (divides and scalar(other, value) == 1):
            power = -power
        elif step.op_type == "Pow" and step.inputs[0] is value and (exponent := scalar(other, value)) is not None:
            power *= exponent
        else:
            return None
    else:
        return None

    axes = reduced_axes(variance)
    if not axes or axes != list(range(-len(axes), 0)):
        fuser.decline("normalisation", variance, "its mean is not over the last axes, with the dimensions kept")
        return None
    norm = Norm(nodes, x, False, axes[0], epsilon)
    deviation = producer(_uncast(x), "Sub")
    mean = producer(deviation.inputs[1], "ReduceMean") if deviation else None
    if deviation and mean and mean.inputs[0] is deviation.inputs[0] and reduced_axes(mean) == axes:
        norm.nodes, norm.x, norm.centred = [mean, deviation, *nodes], operand(deviation), True
    _take_parameters(fuser, norm)
    return norm


def _is_parameter(value: ir.Value, norm: Norm) -> bool:
    """Known from the start, the same for every row, and no wider than one."""
    if value.producer() or value.shape is None or static_size(value) is None:
        return False
    sizes, own = value.shape.numpy()[::-1], list(norm.x.shape or [None] * -norm.axis)[::-1]
    fit = (
        size == 1 or (n < -norm.axis and (size == have or not isinstance(have, int)))
        for n, (size, have) in enumerate(zip(sizes, own))
    )
    return len(sizes) <= len(own) and all(fit)


def _take_cast(fuser: Fuser, norm: Norm) -> None:
    """A float64 result stays so, since the kernel computes in the widest of the types that it reads and writes."""
    if dtype(norm.y) == FLOAT64 or norm.nodes[-1].op_type == "Cast":
        return
    if (cast := fuser.only_reader(norm.y, "Cast")) and dtype(cast.outputs[0]) in FLOATS:
        norm.nodes.append(cast)


def _take_parameters(fuser: Fuser, norm: Norm) -> None:
    _take_cast(fuser, norm)
    for op_type, role in (("Mul", "scale"), ("Add", "bias")):
        if (node := fuser.only_reader(norm.y, op_type)) and _is_parameter(value := other_operand(node, norm.y), norm):
            setattr(norm, role, value)
            norm.nodes.append(node)


def take_sum(fuser: Fuser, norm: Norm) -> None:
    """Moves the Adds and widening Casts before the norm into it."""
    index = 0
    while index < len(norm.terms):
        term = norm.terms[index]
        source = producer(term, "Add", "Cast")
        escapes = fuser.escapes(term, norm.nodes)
        if source and fuser.on_gpu(source) and is_widening_cast(source):
            norm.terms[index] = operand(source)
            if not escapes:
                norm.nodes.insert(0, source)
        elif (
            source
            and fuser.on_gpu(source)
            and _adds_rows(source)
            and len(norm.terms) < _MAX_TERMS
            and (not escapes or (len(norm.terms) == 1 and _may_run_at(source, norm)))
        ):
            norm.terms[index : index + 1] = [operand(source), operand(source, 1)]
            norm.nodes.insert(0, source)
            norm.reused_sum = term if escapes else norm.reused_sum
        else:
            index += 1


def _may_run_at(add: ir.Node, norm: Norm) -> bool:
    """Its parameters must be there by then, and it must not leave its branch of an If."""
    is_early = not any(each and each.producer() for each in (norm.scale, norm.bias))
    return is_early and add.meta.get(BRANCH) is norm.nodes[-1].meta.get(BRANCH)


def _adds_rows(node: ir.Node) -> bool:
    """A scalar or a column would first have to be spread out in memory."""
    shapes = [operand(node, index).shape for index in range(len(node.inputs))]
    return node.op_type == "Add" and not any(
        shape is not None and (len(shape) == 0 or shape[-1] == 1) for shape in shapes
    )
