"""Computes at load the axes and shapes that follow from constants and fixed sizes, where a rank depends on them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from cpu_ep import errors
from cpu_ep.dtypes import INT64, Array, DType
from cpu_ep.shapes.axes import range_length
from cpu_ep.traits import GROWS, RUN_TIME_ONLY, SHAPE_ONLY

from ..graph.nodes import bind_cpu_kernel, constant, dtype, find_cpu_kernel, present_inputs, static_size
from .shape_values import ShapeValues

_LONGEST, _DEEPEST = 64, 24


@contextmanager
def known_inputs(node: ir.Node, shape_values: ShapeValues) -> Iterator[bool]:
    """Within the block, the int64 inputs that can be computed are constants. Gives whether there are any."""
    evaluator, originals = Evaluator(shape_values), {}
    for index, value in list(present_inputs(node)):
        if value.const_value is None and dtype(value) == INT64 and (array := evaluator.value(value)) is not None:
            originals[index], tensor = value, ir.Tensor(array, name=value.name)
            node.replace_input_with(index, ir.val(value.name, tensor.dtype, array.shape, const_value=tensor))
    try:
        yield bool(originals)
    finally:
        for index, value in originals.items():
            node.replace_input_with(index, value)


def _is_number(kind: DType | None) -> bool:
    return kind is not None and kind.kind in "biuf"


class Evaluator:
    """Only small tensors, so that no model can make it work for long."""

    def __init__(self, shape_values: ShapeValues) -> None:
        self._shape_values = shape_values
        self._seen: dict[ir.Value, Array | None] = {}

    def value(self, value: ir.Value, depth: int = _DEEPEST) -> Array | None:
        if value not in self._seen:
            try:
                is_small = _is_number(dtype(value)) and (static_size(value) or 0) <= _LONGEST
                array = self._compute(value, depth) if is_small else None
            except (*errors.OPERAND_ERRORS, errors.Error):
                array = None  # a run reports it
            self._seen[value] = array if array is not None and array.size <= _LONGEST else None
        return self._seen[value]

    def _compute(self, value: ir.Value, depth: int) -> Array | None:
        if (node := value.producer()) is None or not depth:
            return constant(value)
        if (sizes := self._shape_values.fixed(value)) is not None:
            return sizes
        if node.domain or (kernel := find_cpu_kernel(node)) is None or kernel.has(RUN_TIME_ONLY):
            return None
        if kernel.has(SHAPE_ONLY) and (x := node.inputs[0]) and x.shape is not None and x.shape.is_static():
            return bind_cpu_kernel(node)(np.broadcast_to(0, x.shape.numpy()))[0]
        inputs = []
        for x in node.inputs:
            inputs.append(None if x is None else self.value(x, depth - 1))
            if x is not None and inputs[-1] is None:
                return None
        if static_size(value) is None:
            operands = [each for each in inputs if each is not None]
            if any(each.ndim > 1 for each in operands):  # they might broadcast to a vast result
                return None
            if kernel.has(GROWS) and (node.op_type != "Range" or range_length(*operands) > _LONGEST):
                return None
        with np.errstate(all="ignore"):
            return bind_cpu_kernel(node)(*inputs)[value.index() or 0]
