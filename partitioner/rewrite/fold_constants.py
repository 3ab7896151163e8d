"""Computes the nodes whose inputs are all constant, with the CPU kernels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from cpu_ep import errors
from cpu_ep.dtypes import Array

from ..nodes import bind_cpu_kernel, constant, find_cpu_kernel, present_inputs, static_size
from ..types import is_tensor

# A result larger than this and than its inputs is cheaper to compute on the device than to store.
LARGEST_NEW_CONSTANT = 1 << 18  # elements


def fold_constants(model: ir.Model) -> None:
    graph = model.graph
    for node in graph:
        results = _evaluate(node)
        if results is None:
            continue
        for output, result in zip(node.outputs, results):
            if output.name:
                array = np.array(result, order="C", copy=None).view()
                array.flags.writeable = False
                tensor = ir.Tensor(array, output.dtype, name=output.name)
                folded = ir.val(output.name, tensor.dtype, array.shape, const_value=tensor)
                output.replace_all_uses_with(folded, replace_graph_outputs=True)
                graph.register_initializer(folded)
        graph.remove(node, safe=True)


def _evaluate(node: ir.Node) -> Sequence[Array] | None:
    if any(value.const_value is None for _, value in present_inputs(node)):
        return None
    if not all(map(is_tensor, node.outputs)):
        return None
    if node.op_type == "DequantizeLinear":  # it marks a weight that an integer product can read as it is
        return None
    if (kernel := find_cpu_kernel(node)) is None or not kernel.deterministic:
        return None
    inputs = [constant(value) for value in node.inputs]
    limit = max(LARGEST_NEW_CONSTANT, sum(array.size for array in inputs if array is not None))
    if inputs and any((static_size(output) or 0) > limit for output in node.outputs):
        return None
    try:
        with np.errstate(all="ignore"):
            results = bind_cpu_kernel(node)(*inputs)
    except (*errors.OPERAND_ERRORS, errors.Error, MemoryError):
        return None  # a run that needs the node reports the error
    return None if inputs and any(result.size > limit for result in results) else results
