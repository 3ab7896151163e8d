"""The fusions that a saved model can hold: those with an operator that ONNX Runtime runs."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from cpu_ep.domains import MICROSOFT

from ..nodes import constant, present_inputs, rank
from ..placement import Placement, Role
from ..provider import Claim, DummyProvider
from .activations import find_activations
from .fuser import Fuser
from .norm_patterns import Norm, find_norms, take_sum
from .norms import with_one_type

_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# Results that are at least as large, along the batch and the length, as any input; or as the first one.
_BROADCASTING = frozenset(
    {"Add", "Div", "Mul", "Pow", "Sub", "Where", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
)
_FOLLOWING = frozenset({
    "Cast", "Erf", "FastGelu", "Gelu", "Gemm", "LayerNormalization", "MatMul", "RMSNormalization", "Relu", "Reshape",
    "Sigmoid", "SimplifiedLayerNormalization", "Softmax", "Split", "Tanh", "Transpose",
})  # fmt: skip
_LONGEST_BRANCH = 1000  # nodes between a residual's two ends


def unplaced_fuser(graph: ir.Graph) -> Fuser:
    """For finding patterns whatever the provider."""
    return Fuser(graph, dict.fromkeys(graph, Placement(Role.GPU, "", Claim())), DummyProvider())


def fuse_portably(fuser: Fuser) -> None:
    version = fuser.graph.opset_imports.get("", 0)
    for activation, x, nodes in find_activations(fuser):
        if activation.op_type == "Gelu" and x.dtype in _TYPES:
            root, options = nodes[-1], activation.attributes
            if version >= activation.version:
                fused = fuser.make("Gelu", [x], root.outputs, root, domain="", version=None, **options)
            elif options and not rank(x):
                continue  # FastGelu takes no scalar
            else:
                fused = fuser.make("FastGelu" if options else "Gelu", [x], root.outputs, root, domain=MICROSOFT)
            fuser.commit(activation.name, nodes, [fused], {root.outputs[0]: fused.outputs[0]})
    for norm in find_norms(fuser):
        if norm.gain and all(each.dtype in _TYPES for each in (norm.x, norm.gain, norm.y)):
            _fuse_norm(fuser, norm, version)


def _fuse_norm(fuser: Fuser, norm: Norm, version: int) -> None:
    own_nodes = list(norm.nodes)
    take_sum(fuser, norm)
    parameters = [norm.gain, norm.bias] if norm.centred else [norm.gain]
    if norm.bias and not norm.centred:
        return
    if operands := _skip_operands(norm):
        x, skip, bias = operands
        name = "SkipLayerNormalization" if norm.centred else "SkipSimplifiedLayerNormalization"
        results = list(filter(None, [norm.y, norm.reused_sum]))
        inputs = _trimmed([x, skip, *parameters, bias])
        fused = fuser.make(name, inputs, results, norm.nodes[-1], domain=MICROSOFT, epsilon=norm.epsilon)
        made, outputs = with_one_type(fuser, fused)
        if fuser.commit(norm.name, norm.nodes, made, dict(zip(results, outputs)), norm.position) and norm.reused_sum:
            _move_sum_to_fourth_output(fuser, fused)
    elif any(node.op_type == "ReduceMean" for node in own_nodes):
        name = (
            "LayerNormalization"
            if norm.centred
            else "RMSNormalization"
            if version >= 23
            else "SimplifiedLayerNormalization"
        )
        options: dict[str, Any] = {"axis": norm.axis, "epsilon": norm.epsilon}
        fused = fuser.make(
            name, _trimmed([norm.x, *parameters]), [norm.y], own_nodes[-1], domain="", version=None, **options
        )
        made, outputs = with_one_type(fuser, fused)
        fuser.commit(norm.name, own_nodes, made, {norm.y: outputs[0]})


def _trimmed(inputs: list[ir.Value | None]) -> list[ir.Value | None]:
    return inputs if inputs[-1] else _trimmed(inputs[:-1])


def _move_sum_to_fourth_output(fuser: Fuser, node: ir.Node) -> None:
    node.resize_outputs(4)
    total, fourth = node.outputs[1], node.outputs[3]
    fourth.type, fourth.shape, name = total.type, total.shape, total.name
    total.replace_all_uses_with(fourth, replace_graph_outputs=True)
    total.name = node.outputs[2].name = ""
    fourth.name = name


def _skip_operands(norm: Norm) -> tuple[ir.Value, ir.Value, ir.Value | None] | None:
    """The input, the skip and the bias, if ONNX Runtime's kernel accepts their shapes."""
    assert norm.gain is not None
    width = norm.gain.shape[0] if norm.gain.shape is not None and len(norm.gain.shape) == 1 else None

    def is_vector(value: ir.Value) -> bool:
        return value.shape is not None and list(value.shape) == [width]

    biases = [term for term in norm.terms if is_vector(term) and constant(term) is not None]
    tensors = [term for term in norm.terms if term not in biases]
    if not norm.over_last_axis or not isinstance(width, int) or len(biases) > 1 or len(tensors) != 2:
        return None
    if (norm.bias and not is_vector(norm.bias)) or any(term.dtype not in _TYPES for term in norm.terms):
        return None
    for x, skip in (tensors, tensors[::-1]):
        if _can_skip(x, skip, width):
            return x, skip, next(iter(biases), None)
    return None


def _can_skip(x: ir.Value, skip: ir.Value, width: int) -> bool:
    """The skip must have x's shape, though it may lack the batch. Where sizes are unknown, a true residual will do."""
    if x.shape is None or skip.shape is None or (rank(x), rank(skip)) not in ((3, 3), (3, 2), (2, 2)):
        return False
    own, other = (list(map(_size, each)) for each in (x.shape, skip.shape))
    other = other[1:] if len(other) == 3 and other[0] == 1 else other
    pairs = [(own[-1], width), *zip(own[::-1], other[::-1])]
    if all(a == b and a is not None for a, b in pairs):
        return True
    return all(a == b or (None in (a, b) and 1 not in (a, b)) for a, b in pairs) and _derives_from(x, skip)


def _size(dim: int | ir.SymbolicDim) -> int | str | None:
    return dim if isinstance(dim, int) else None if dim.value == "?" else dim.value


def _derives_from(value: ir.Value, ancestor: ir.Value) -> bool:
    """By nodes that drop no rows."""
    found = [value]
    seen = set(found)
    for each in found:
        if each is ancestor or len(found) > _LONGEST_BRANCH:
            return each is ancestor
        if (source := each.producer()) and source.op_type in _BROADCASTING | _FOLLOWING:
            inputs = {x for index, x in present_inputs(source) if not index or source.op_type in _BROADCASTING} - seen
            found += inputs
            seen |= inputs
    return False
