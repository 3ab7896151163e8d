"""Turns nodes that do nothing into Identity, and CastLike into Cast, so that no value is needed just for its type."""

import onnx_ir as ir

from ..graph.editing import set_inputs
from ..graph.nodes import constant, is_used, rank, static_size


def simplify_no_ops(model: ir.Model) -> None:
    for node in model.graph:
        if not node.domain and node.op_type in ("Div", "Mul") and (kept := _times_one(node)):
            set_inputs(node, [kept])
            node.op_type = "Identity"
            node.attributes.clear()
        if node.domain or node.op_type not in ("Cast", "CastLike", "Dropout"):
            continue
        x, y = node.inputs[0], node.outputs[0]
        assert x is not None
        if y.dtype is None or (node.op_type == "Dropout" and not _is_inference_only(node)):
            continue
        node.resize_inputs(1)
        node.resize_outputs(1)
        if x.dtype == y.dtype:
            node.op_type = "Identity"
            node.attributes.clear()
        else:
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", y.dtype)


def _times_one(node: ir.Node) -> ir.Value | None:
    """The other operand, if one is a single 1 that adds no axis."""
    for x, one in (node.inputs, node.inputs[::-1])[: 1 + (node.op_type == "Mul")]:
        array = constant(one) if one and one.const_value is not None and static_size(one) == 1 else None
        if x and array is not None and array.item() == 1 and array.ndim <= (rank(x) or 0):
            return x
    return None


def _is_inference_only(dropout: ir.Node) -> bool:
    modes = [constant(value) for value in dropout.inputs[2:] if value is not None]
    return not any(mode is None or mode.any() for mode in modes) and not any(map(is_used, dropout.outputs[1:]))
