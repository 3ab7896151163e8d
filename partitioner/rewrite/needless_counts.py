"""Replaces the NonZeros with which exporters spell simpler things. Each would cost a read-back."""

from __future__ import annotations

import onnx_ir as ir

from ..editing import Editor
from ..expand.builder import Builder
from ..inference.infer import Inference
from ..nodes import attributes, constant, known_dims, operand, producer, rank


def avoid_needless_counts(graph: ir.Graph) -> None:
    if not any(node.op_type == "NonZero" for node in graph):
        return
    editor, inference = Editor(graph), Inference()
    for node in [node for node in graph if not node.domain and node.op_type in _REWRITES]:
        if result := _REWRITES[node.op_type](Builder(node, editor, inference), node):
            editor.replace(node.outputs[0], result)


def _as_range(op: Builder, node: ir.Node) -> ir.Value | None:
    """The positions in a vector of ones, which is `arange` without Range."""
    fill = producer(node.inputs[0], "ConstantOfShape")
    if fill is None or rank(fill.outputs[0]) != 1 or "value" not in fill.attributes:
        return None
    return op.Unsqueeze(op.Range(0, op.Squeeze(operand(fill)), 1), [0]) if attributes(fill)["value"].all() else None


def _as_selection(op: Builder, node: ir.Node) -> ir.Value | None:
    """`x[mask] = number`, where the mask was broadcast to the shape of x."""
    x, turn = operand(node), producer(node.inputs[1], "Transpose")
    find = (
        producer(turn.inputs[0], "NonZero") if turn and list(attributes(turn).get("perm", [1, 0])) == [1, 0] else None
    )
    spread = producer(find.inputs[0], "Expand") if find else None
    shape = producer(spread.inputs[1], "Shape") if spread else None
    if not spread or not shape or shape.inputs[0] is not x or attributes(shape) not in ({}, {"start": 0}):
        return None
    if not rank(x) or rank(spread.outputs[0]) != rank(x) or node.attributes.get_string("reduction", "none") != "none":
        return None
    sizes = zip(*(reversed(known_dims(each) or ()) for each in (x, operand(spread))))
    if any(own == 1 and other not in (1, None) for own, other in sizes):  # a Where would widen x to the mask
        return None
    updates = node.inputs[2]
    while source := producer(updates, "Expand", "Reshape", "Slice"):
        updates = source.inputs[0]
    if (number := constant(updates)) is None or number.size != 1:
        return None
    return op.Where(op.cast(operand(spread), ir.DataType.BOOL), number.reshape(()), x)


_REWRITES = {"NonZero": _as_range, "ScatterND": _as_selection}
