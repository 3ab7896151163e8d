"""What the target of one Reshape or Expand is known to hold."""

import onnx_ir as ir

from cpu_ep.dtypes import INT64

from ..graph.nodes import dtype, known_dims, reads_only_shapes
from .shape_values import Extent, ShapeValues

_DEEPEST = 6  # nodes from a Shape to the target


def target_sizes(target: ir.Value | None) -> list[object] | None:
    """Each is an int, an Extent, or None."""
    values, seen = ShapeValues(), set[ir.Node]()

    def follow(value: ir.Value | None, depth: int) -> None:
        if value and depth and (node := value.producer()) and node not in seen and dtype(value) == INT64:
            seen.add(node)
            for each in () if reads_only_shapes(node) else node.inputs:
                follow(each, depth - 1)
            values.visit(node)

    follow(target, _DEEPEST)
    elements = values.elements(target)
    return None if elements is None or elements.ndim != 1 else list(elements)


def is_size_of(size: object, x: ir.Value, axis: int) -> bool:
    return size is not None and size in (Extent(x, axis), (known_dims(x) or ())[axis])


def is_shape_of(target: ir.Value | None, x: ir.Value) -> bool:
    sizes = target_sizes(target)
    if sizes is None or x.shape is None or len(sizes) != len(x.shape):
        return False
    return all(is_size_of(size, x, axis) for axis, size in enumerate(sizes))
