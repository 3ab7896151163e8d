"""Marks each ScatterND whose indices come from NonZero, as in `x[mask] = v`. They all differ, so none must wait."""

import onnx_ir as ir

from ..graph.nodes import attribute, attributes, producer
from .fuser import Fuser


def is_from_nonzero(indices: ir.Value | None) -> bool:
    """Then they name each position at most once."""
    turn = producer(indices, "Transpose")
    if turn is None or list(attributes(turn).get("perm", [1, 0])) != [1, 0]:
        return False
    return producer(turn.inputs[0], "NonZero") is not None


def fuse_masked_scatters(fuser: Fuser) -> None:
    for node in fuser.nodes("ScatterND"):
        if fuser.on_gpu(node) and attribute(node, "reduction") == "none" and is_from_nonzero(node.inputs[1]):
            fused = fuser.own("DistinctScatterND", node.inputs, node)
            fuser.commit("scatter by a mask", [node], [fused], {node.outputs[0]: fused.outputs[0]})
