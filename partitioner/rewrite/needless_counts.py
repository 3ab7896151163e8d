"""Replaces the NonZeros with which exporters write simpler things. Each would cost a read-back."""

import functools
from collections.abc import Callable

import onnx_ir as ir

from cpu_ep.dtypes import Array

from ..graph.builder import NodeBuilder
from ..graph.editing import Editor
from ..graph.nodes import attribute, attributes, constant, operand, producer, rank, shape_source, static_size
from ..inference.infer import Inference
from .proven_sizes import Size, Sizes, covers, proven_sizes
from .same_masks import have_one_shape


def avoid_needless_counts(graph: ir.Graph) -> list[ir.Node]:
    """Returns the nodes that it replaced."""
    editor, inference, replaced = Editor(graph), Inference(), []
    sizes = functools.cache(lambda: proven_sizes(graph))  # it takes long, and few models need it
    for node in [node for node in graph if not node.domain and node.op_type in ("NonZero", "ScatterND")]:
        op = NodeBuilder(editor, node, node.prepend, inference.visit)
        if result := _as_range(op, node) if node.op_type == "NonZero" else _as_selection(op, node, sizes):
            editor.replace(node.outputs[0], result)
            replaced.append(node)
    return replaced


def _as_range(op: NodeBuilder, node: ir.Node) -> ir.Value | None:
    """The positions in a vector of ones, which is `arange` without Range."""
    fill = producer(node.inputs[0], "ConstantOfShape")
    if fill is None or rank(fill.outputs[0]) != 1 or "value" not in fill.attributes:
        return None
    return op.Unsqueeze(op.Range(0, op.Squeeze(operand(fill)), 1), [0]) if attributes(fill)["value"].all() else None


def _as_selection(op: NodeBuilder, node: ir.Node, sizes: Callable[[], Sizes]) -> ir.Value | None:
    """`x[mask] = number`, where the mask has the shape of x, or was broadcast to it."""
    x, turn = operand(node), producer(node.inputs[1], "Transpose")
    find = (
        producer(turn.inputs[0], "NonZero") if turn and list(attributes(turn).get("perm", [1, 0])) == [1, 0] else None
    )
    updates = node.inputs[2]
    while source := producer(updates, "Expand", "Reshape", "Slice"):
        updates = source.inputs[0]
    number = constant(updates) if updates and static_size(updates) == 1 else None
    if not find or number is None or not rank(x) or attribute(node, "reduction") != "none":
        return None
    if have_one_shape(operand(find), x):
        filled: ir.Value = op.Where(op.cast(operand(find), ir.DataType.BOOL), number.reshape(()), x)
        return filled
    spread = producer(find.inputs[0], "Expand")
    if not spread or shape_source(spread.inputs[1]) is not x or rank(spread.outputs[0]) != rank(x):
        return None
    mask, number = op.cast(operand(spread), ir.DataType.BOOL), number.reshape(())
    selected: ir.Value = op.Where(mask, number, x)
    own, other = sizes().get(x), sizes().get(operand(spread))
    if own is not None and other is not None and all(map(_is_never_widened, own[::-1], other[::-1])):
        sizes()[selected] = own
        return selected
    # Shapes decide this, so a plan holds only one of the two.
    fits = op.Equal(op.ReduceSum(op.Abs(op.Sub(op.Shape(spread.outputs[0]), spread.inputs[1])), keepdims=0), 0)
    branches = [selected, _within_bounds(op, x, spread.outputs[0], number)]
    return op.own("If", [fits, *branches])


def _is_never_widened(size: Size, by: Size) -> bool:
    return covers(size, by) or (isinstance(size, int) and size != 1)


def _within_bounds(op: NodeBuilder, x: ir.Value, mask: ir.Value, number: Array) -> ir.Value:
    """For a mask that would widen x. As in the scatter, a position that is set outside x is an index out of range."""
    zeros, ones = [0] * (rank(x) or 0), [1] * (rank(x) or 0)
    marks = op.cast(op.cast(mask, ir.DataType.BOOL), ir.DataType.INT64)
    inside = op.Slice(op.Pad(marks, zeros + ones), zeros, op.Shape(x))  # the mask may also be empty where x is not
    strays = op.Sub(op.ReduceSum(marks, keepdims=0), op.ReduceSum(inside, keepdims=0))
    result: ir.Value = op.Where(op.cast(inside, ir.DataType.BOOL), op.Gather(number.reshape(1), op.Min(strays, 1)), x)
    return result
