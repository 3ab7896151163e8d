"""Computes the nodes whose inputs are all constant, with the CPU kernels, and those that read only fixed sizes."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from cpu_ep import errors
from cpu_ep.dtypes import Array
from cpu_ep.registry import Bound
from cpu_ep.traits import GROWS, RUN_TIME_ONLY

from ..graph.nodes import (
    bind_cpu_kernel,
    data_readers,
    find_cpu_kernel,
    is_one_of,
    operand,
    present_inputs,
    rank,
    static_size,
)
from ..graph.types import is_tensor
from ..graph.weights import Stored, apply, as_tensor, computed, forgotten, stored
from ..inference.custom import custom_node
from ..inference.infer import Inference
from .fixed_sizes import FixedSizes

# A result larger than this and than its inputs is cheaper to compute on the device than to store.
LARGEST_NEW_CONSTANT = 1 << 18  # elements
# Attention computes a causal mask from the positions faster than it would read one.
_ORDERINGS, _LARGEST_NEW_MASK = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual"), 1 << 12
# Once the results hold this many bytes, and a few times those of the weights, the other nodes are left to the run.
MOST_FOLDED, TIMES_THE_WEIGHTS = 256 << 20, 4


def fold_constants(model: ir.Model, sizes_too: bool = False) -> None:
    graph, inference = model.graph, Inference()
    fixed = FixedSizes(inference) if sizes_too else None
    weights = sum(_bytes(weight) for value in graph.initializers.values() if (weight := stored(value)) is not None)
    allowed = MOST_FOLDED + TIMES_THE_WEIGHTS * weights
    for node in graph:
        if (results := _fold(node, inference)) is None and fixed:
            fixed.refine(node)
            results = None if (sizes := fixed.value(node)) is None else [sizes]
        if results is None:
            continue
        if (allowed := allowed - sum(map(_bytes, results))) < 0:
            break
        for output, result in zip(node.outputs, results):
            if output.name:
                tensor = as_tensor(result, output.name)
                folded = ir.val(output.name, tensor.dtype, result.shape, const_value=tensor)
                output.replace_all_uses_with(folded, replace_graph_outputs=True)
                graph.register_initializer(folded)
                if fixed:
                    fixed.note_folded(folded)
        graph.remove(node, safe=True)


def _bytes(weight: Stored) -> int:
    return weight.nbytes + (sum(map(len, computed(weight).flat)) if weight.dtype == object else 0)


def evaluate(node: ir.Node) -> list[Stored]:
    """The results of a node whose inputs are all constant."""
    kernel, inputs = bind_cpu_kernel(node), [stored(value) for value in node.inputs]
    with np.errstate(all="ignore"):
        results = apply(kernel, inputs)
    return [
        forgotten(_dense(result), functools.partial(_result, kernel, index), inputs)
        for index, result in enumerate(results)
    ]


def _result(kernel: Bound, index: int, *inputs: Array | None) -> Array:
    return _dense(kernel(*inputs)[index])


def _dense(array: Array) -> Array:
    """A matrix may stay transposed, which is how matmuls like their weights."""
    return array if array.ndim == 2 and array.flags.f_contiguous else np.asarray(array, order="C")


def _repeats_matrices(node: ir.Node) -> bool:
    """For a MatMul's batch. The one product that reads them in place is better than one for each copy."""
    if not is_one_of(node, ("Expand", "Tile")) or (rank(operand(node)) or 0) < 3:
        return False
    readers = data_readers(node.outputs[0])
    while len(readers) == 1 and is_one_of(readers[0], ["Transpose"]):
        readers = data_readers(readers[0].outputs[0])
    return len(readers) == 1 and is_one_of(readers[0], ["MatMul"])


def _fold(node: ir.Node, inference: Inference) -> Sequence[Stored] | None:
    if any(value.const_value is None for _, value in present_inputs(node)):
        return None
    if not all(map(is_tensor, node.outputs)):
        return None
    if node.op_type == "DequantizeLinear":  # it marks a weight that an integer matmul can read as it is
        return None
    if _repeats_matrices(node):
        return None
    if (kernel := find_cpu_kernel(node)) is None or kernel.has(RUN_TIME_ONLY):
        return None
    inputs = [stored(value) for value in node.inputs]
    largest_new = _LARGEST_NEW_MASK if node.op_type in _ORDERINGS else LARGEST_NEW_CONSTANT
    limit = max(largest_new, sum(array.size for array in inputs if array is not None))
    try:
        sizes = [static_size(output) for output in node.outputs]
        if None in sizes:  # its inputs may have become constant only now
            sizes = inference.sizes(node)
        may_be_vast = kernel.has(GROWS) and not custom_node(node)  # the user's own function is not the model's doing
        if inputs and any(may_be_vast if size is None else not 0 <= size <= limit for size in sizes):
            return None
        results = evaluate(node)
    except (*errors.OPERAND_ERRORS, errors.Error, MemoryError):
        return None  # a run that needs the node reports the error
    return None if inputs and any(result.size > limit for result in results) else results
