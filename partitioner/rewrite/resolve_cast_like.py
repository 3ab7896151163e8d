"""Turns CastLike into Cast, so that a cast of a constant folds and no value is copied just for its type."""

from __future__ import annotations

import onnx_ir as ir


def resolve_cast_like(model: ir.Model) -> None:
    for node in model.graph:
        if (node.domain, node.op_type) == ("", "CastLike") and (to := node.outputs[0].dtype) is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes["to"] = ir.AttrInt64("to", to)
