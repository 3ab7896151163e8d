"""Type and shape inference, a node at a time.

Types choose kernels. Shapes guide placement and fusion, while plans work out the real ones. Shapes stored in the
file are ignored, since they may be stale.
"""

import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from math import prod

import onnx
import onnx_ir as ir

from cpu_ep import errors
from cpu_ep.registry import input_range, keywords
from cpu_ep.type_rules import TypeRule

from ..graph.nodes import (
    NHWC,
    attributes_with_defaults,
    constant,
    describe,
    find_cpu_kernel,
    find_operator,
    known_dims,
    operand,
    opset,
    present_inputs,
)
from ..graph.perms import channels_first, channels_last, permuted
from ..graph.types import from_proto, is_tensor, to_proto, type_name
from .corrections import adapt_inputs, correct_shape
from .known_values import known_inputs
from .shape_values import Extent, ShapeValues
from .targets import target_sizes

Inferred = tuple[ir.TypeProtocol | None, ir.Shape | None]
_LARGEST_READ_CONSTANT = 64  # inference reads the values of shapes and axes only
_LIKE_THEIR_INPUT = ("GroupNormalization", "MeanVarianceNormalization")  # onnx 1.23 has no rule for them


@functools.cache
def find_schema(domain: str, op_type: str, version: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, version, domain) if onnx.defs.has(op_type, version, domain) else None


class Inference:
    """Is shown the nodes in order."""

    def __init__(self) -> None:
        self.shape_values = ShapeValues()
        self._answers: dict[Hashable, list[Inferred]] = {}  # layers repeat
        self._conditional = False

    @contextmanager
    def conditionally(self) -> Iterator[None]:
        """For nodes that may never run, so that shapes which do not fit them are no error yet."""
        before, self._conditional = self._conditional, True
        try:
            yield
        finally:
            self._conditional = before

    def _answer(self, node: ir.Node) -> list[Inferred]:
        try:
            if (operator := find_operator(node)) and operator.infer:
                return infer_by_rule(node, operator.infer)
            question = _question(node)
            if (answer := self._answers.get(question)) is None:
                answer = self._answers[question] = _ask_onnx(node)
            return answer
        except errors.InvalidGraph:
            if not self._conditional:
                raise
            return _ask_onnx(node, shapes=False)

    def sizes(self, node: ir.Node) -> list[int | None]:
        """The number of elements of each result, where its inputs tell. It changes nothing."""
        return [prod(x.numpy()) if x is not None and x.is_static() else None for _, x in self._answer(node)]

    def visit(self, node: ir.Node) -> None:
        if node.domain == NHWC:
            return self._visit_channels_last(node)
        self._infer(node)
        self.shape_values.visit(node)
        if any(value.shape is None and value.name and is_tensor(value) for value in node.outputs):
            with known_inputs(node, self.shape_values) as any_known, self.conditionally():
                if any_known:
                    self._infer(node)

    def _infer(self, node: ir.Node) -> None:
        for value, (kind, shape) in zip(node.outputs, self._answer(node)):
            if value.is_graph_output() and kind and value.dtype not in (None, kind.dtype):
                raise errors.Inconsistent(f"output '{value.name}' is declared {value.dtype}, but is {kind.dtype}")
            value.type = ir.TensorType(kind.dtype) if isinstance(kind, ir.TensorType) else kind or value.type
            value.shape = None if shape is None else shape.copy()
        correct_shape(node)
        if (node.domain, node.op_type) == ("", "Reshape") and constant(node.inputs[1]) is None:
            self._infer_computed_reshape(node)
        if (node.domain, node.op_type) == ("", "Expand") and constant(node.inputs[1]) is None:
            self._infer_unexpanded_axes(node)
        if (node.domain, node.op_type, len(node.inputs)) == ("", "Tile", 2) and constant(node.inputs[1]) is None:
            self._infer_untiled_axes(node)

    def _visit_channels_last(self, node: ir.Node) -> None:
        x, y = node.inputs[0], node.outputs[0]
        if x is None or x.shape is None or (rank := len(x.shape)) < 3 or len(node.outputs) > 1:
            raise errors.NotImplemented(f"{describe(node)}: expected one output, and a known rank of 3 or more")
        turned = ir.Value(name=f"{x.name}/channels_first", type=x.type, shape=permuted(x.shape, channels_first(rank)))
        inputs, options = [turned, *node.inputs[1:]], node.attributes.values()
        standard = ir.Node("", node.op_type, inputs, options, version=opset(node), name=node.name)
        standard.outputs[0].name = y.name
        self.visit(standard)
        y.type, y.shape = standard.outputs[0].type, permuted(standard.outputs[0].shape, channels_last(rank))
        standard.resize_inputs(0)

    def _infer_computed_reshape(self, node: ir.Node) -> None:
        """onnx loses even the rank here in old opsets, and always the sizes that a computed target holds."""
        target = self.shape_values.elements(node.inputs[1])
        if target is not None and target.ndim == 1:
            rest = _remaining_size(operand(node), list(target))
            node.outputs[0].shape = ir.Shape([rest if each == -1 else _dimension(each) for each in target])

    def _infer_untiled_axes(self, node: ir.Node) -> None:
        x, repeats = operand(node).shape, target_sizes(node.inputs[1])
        if x is not None and repeats is not None and len(repeats) == len(x):
            node.outputs[0].shape = ir.Shape([dim if count == 1 else None for dim, count in zip(x, repeats)])

    def _infer_unexpanded_axes(self, node: ir.Node) -> None:
        """Those longer than 1; and those that stay 1, by which attention knows that all queries share a mask."""
        x, y, target = operand(node).shape, node.outputs[0].shape, self.shape_values.elements(node.inputs[1])
        if x is not None and y is not None:
            padded = [*[1] * (len(y) - len(x)), *x]
            y = ir.Shape([own if isinstance(own, int) and own > 1 else dim for own, dim in zip(padded, y)])
            node.outputs[0].shape = y
        if x is not None and y is not None and target is not None and len(x) == len(y) == target.size:
            stay = [own == 1 and _dimension(wanted) == 1 for own, wanted in zip(x, target.flat)]
            node.outputs[0].shape = ir.Shape([1 if stays else dim for stays, dim in zip(stay, y)])


def _remaining_size(x: ir.Value, target: list[int | Extent | None]) -> int | None:
    """What a target's -1 stands for, if every size of x that is not known stays where it is. A head's size is such."""
    if (dims := known_dims(x)) is None or target.count(-1) != 1:
        return None
    kept = [axis for axis, each in enumerate(target) if each == Extent(x, axis)]
    before = [size for axis, size in enumerate(dims) if axis not in kept]
    after = [size for axis, size in enumerate(target) if axis not in kept and size != -1]
    whole, part = ([size for size in each if isinstance(size, int) and size > 0] for each in (before, after))
    if (len(whole), len(part)) != (len(before), len(after)) or prod(whole) % prod(part):
        return None
    return prod(whole) // prod(part)


def _dimension(element: int | Extent | None) -> int | ir.SymbolicDim | None:
    if isinstance(element, Extent):
        assert element.tensor.shape is not None
        dim = element.tensor.shape[element.axis]
        return None if dim == 0 else dim  # 0 and -1 have meanings of their own
    return element if element is not None and element > 0 else None


def _readable(value: ir.Value) -> ir.TensorProtocol | None:
    tensor = value.const_value
    small = tensor is not None and tensor.size <= _LARGEST_READ_CONSTANT and tensor.dtype != ir.DataType.STRING
    return tensor if small else None


def _question(node: ir.Node) -> Hashable:
    """All that the answer depends on."""
    inputs = tuple(
        value
        and (
            value.dtype if is_tensor(value) or value.type is None else type_name(value.type),
            None if value.shape is None else tuple([dim if isinstance(dim, int) else dim.value for dim in value.shape]),
            None if (tensor := _readable(value)) is None else tensor.numpy().tobytes(),
        )
        for value in node.inputs
    )
    attributes = tuple(
        (name, repr(each.value) if each.type == ir.AttributeType.TYPE_PROTO else each.value)
        for name, each in node.attributes.data.items()
    )
    return node.domain, node.op_type, opset(node), inputs, attributes, tuple(bool(each.name) for each in node.outputs)


def _ask_onnx(node: ir.Node, shapes: bool = True) -> list[Inferred]:
    schema = find_schema(node.domain, node.op_type, opset(node))
    inputs = {value.name or "": value for _, value in present_inputs(node)}
    if schema is None or any(value.type is None for value in inputs.values()):
        return [(None, None)] * len(node.outputs)
    if not schema.has_type_and_shape_inference_function and node.op_type in _LIKE_THEIR_INPUT:
        x = operand(node)
        return [(x.type, x.shape if shapes else None)]
    if not schema.has_type_and_shape_inference_function:  # GreaterOrEqual got one only at opset 16
        schema = onnx.defs.get_schema(node.op_type, node.domain)
    types = {name: to_proto(value if shapes else ir.val(name, type=value.type)) for name, value in inputs.items()}
    tensors = {name: _readable(value) for name, value in inputs.items() if shapes}
    data = {name: ir.serde.serialize_tensor(tensor) for name, tensor in tensors.items() if tensor is not None}
    adapt_inputs(node, types, data)
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rpartition("InferenceError] ")[2]
        given = ", ".join(f"{value.dtype} {value.shape or ''}".strip().lower() for value in inputs.values())
        raise errors.Inconsistent(f"{describe(node)} does not fit its inputs ({given}): {cause}") from None
    return [from_proto(found.get(value.name or "", onnx.TypeProto())) for value in node.outputs]


def infer_by_rule(node: ir.Node, rule: TypeRule) -> list[Inferred]:
    """The rule is the one that its operator was registered with (cpu_ep/type_rules.py)."""
    known = attributes_with_defaults(node) | {"outputs": len(node.outputs)}
    try:
        _check_inputs(node)
        if missing := keywords(rule) - known.keys():
            raise ValueError(f"it lacks its required attribute '{min(missing)}'")
        answer = rule(*node.inputs, **{name: known[name] for name in keywords(rule)})
        results = answer if isinstance(answer, list) else [answer]
        if not 0 < len(node.outputs) <= len(results):
            raise ValueError(f"it has {len(node.outputs)} outputs; expected {len(results)}")
    except errors.OPERAND_ERRORS as error:
        raise errors.InvalidGraph(f"{describe(node)}: {error}") from None
    except errors.NotImplemented as error:
        raise errors.NotImplemented(f"{describe(node)}: {error}") from None
    return [
        (None if element is None else ir.TensorType(element), None if dims is None else ir.Shape(dims))
        for element, dims in results
    ]


def _check_inputs(node: ir.Node) -> None:
    """The kernel's signature stands in for a schema."""
    kernel = find_cpu_kernel(node)
    if kernel is None or kernel.staged or (counts := input_range(kernel.function)) is None:
        return
    least, most = counts
    if not least <= len(node.inputs) <= most or None in node.inputs[:least]:
        raise ValueError(f"expected {least} to {most} inputs" if least < most else f"expected {most} input(s)")
