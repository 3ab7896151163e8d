"""Follows shape arithmetic at load: what each element of a small integer tensor is, as far as that can be told."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from cpu_ep import errors
from cpu_ep.dtypes import INT64, Array
from cpu_ep.traits import GROWS, MOVEMENT

from ..graph.nodes import bind_cpu_kernel, constant, data_inputs, dtype, has_traits, static_size

_LONGEST = 16


@dataclass(frozen=True)
class Extent:
    """The size of one axis of a tensor."""

    tensor: ir.Value
    axis: int


class ShapeValues:
    """Is shown the nodes in order. An element is an int, an Extent, or None if it is unknown."""

    def __init__(self) -> None:
        self._elements: dict[ir.Value, Array] = {}

    def elements(self, value: ir.Value | None) -> Array | None:
        """None unless the value is int64, and of a known, small size."""
        if value is None or value in self._elements:
            return None if value is None else self._elements[value]
        size = static_size(value)
        if size is None or size > _LONGEST or dtype(value) != INT64:
            return None
        assert value.shape is not None
        array = constant(value)
        return np.full(value.shape.numpy(), None) if array is None else array.astype(object)

    def follows(self, value: ir.Value | None) -> bool:
        return value in self._elements

    def fixed(self, value: ir.Value) -> Array | None:
        """Its elements, if each is the same in every run."""
        if (elements := self.elements(value)) is None:
            return None
        sizes = [(x.tensor.shape or ())[x.axis] if isinstance(x, Extent) else x for x in elements.flat]
        return np.array(sizes, INT64).reshape(elements.shape) if all(isinstance(x, int) for x in sizes) else None

    def visit(self, node: ir.Node) -> None:
        for value in node.outputs:  # a Loop's body is visited again as its shapes widen
            self._elements.pop(value, None)
        if node.domain or not node.inputs or (first := node.inputs[0]) is None:
            return
        if node.op_type == "Shape" and first.shape is not None:
            axes = range(len(first.shape))[node.attributes.get_int("start") : node.attributes.get_int("end")]
            self._elements[node.outputs[0]] = np.array([Extent(first, axis) for axis in axes], object)
        elif node.op_type == "Cast" and first in self._elements and node.attributes.get_int("to") == ir.DataType.INT64:
            self._elements[node.outputs[0]] = self._elements[first]
        elif dtype(first) == INT64 and has_traits(node, MOVEMENT) and not has_traits(node, GROWS):
            moved = len(data_inputs(node))  # such a kernel works on any objects
            inputs = [*map(self.elements, node.inputs[:moved]), *map(constant, node.inputs[moved:])]
            if all((array is None) == (value is None) for array, value in zip(inputs, node.inputs)):
                try:
                    result = np.array(bind_cpu_kernel(node)(*inputs)[0], object)
                except errors.OPERAND_ERRORS:
                    return  # a run reports it
                if result.size <= _LONGEST:
                    self._elements[node.outputs[0]] = result
