"""Drops the Expand before a NonZero where it provably changes nothing.

PyTorch finds the positions of `x[mask]` from the mask itself, and those of `x[mask] = v` from the mask expanded to x's
shape. Without the Expand the two are duplicates, and are counted and listed once.
"""

import onnx_ir as ir

from cpu_ep.traits import ELEMENTWISE

from ..graph.nodes import data_inputs, has_traits, operand, producer, rank, shape_source, static_size

_DEEPEST = 8


def drop_needless_expands(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type == "NonZero" and not node.domain and (spread := producer(node.inputs[0], "Expand")):
            mask, like = operand(spread), shape_source(operand(spread, 1))
            if like is not None and have_one_shape(mask, like):
                node.replace_input_with(0, mask)


def have_one_shape(a: ir.Value, b: ir.Value) -> bool:
    return _origin(a, _DEEPEST) is _origin(b, _DEEPEST)


def _origin(value: ir.Value, depth: int) -> ir.Value:
    """An earlier value that has the same shape in every run, or else itself."""
    if not depth or (node := value.producer()) is None:
        return value
    if producer(value, "ConstantOfShape") and (like := shape_source(operand(node))):
        return _origin(like, depth - 1)
    if not has_traits(node, ELEMENTWISE):
        return value
    origins = {_origin(x, depth - 1) for x in data_inputs(node).values() if (static_size(x), rank(x)) != (1, 0)}
    return origins.pop() if len(origins) == 1 else value
