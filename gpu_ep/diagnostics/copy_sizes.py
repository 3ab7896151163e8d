"""The exact sizes of copies, for inputs of fixed shapes. Inference loses them wherever a shape is computed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from cpu_ep import errors
from partitioner import Partition
from partitioner.graph import nodes
from partitioner.graph.report import Copy
from partitioner.graph.sizes import describe_size, known_bytes
from partitioner.inference.infer import Inference
from partitioner.placement.roles import Placement, Role

from ..lowering.recorder import ShapesOnly
from ..lowering.registry import GpuClaim
from ..lowering.tensor import Buffer, Tensor


def with_exact_sizes(placed: Partition) -> Partition:
    """Runs the shape arithmetic and the lowerings, as a plan does. What depends on data, or fails, stays unknown."""
    if all(each.bytes is not None for copy in placed.report.copies for each in (copy, *copy.sharers)):
        return placed
    known: dict[ir.Value, Any] = {value: nodes.constant(value) for value in placed.graph.initializers.values()}
    known |= _static(placed.graph.inputs)
    for node in placed.graph:
        known |= _static(node.outputs)
        if all(value in known for _, value in nodes.present_inputs(node)):
            inputs = [None if value is None else known[value] for value in node.inputs]
            with suppress(*errors.OPERAND_ERRORS, errors.Error, MemoryError), np.errstate(all="ignore"):
                known |= zip(node.outputs, _results(node, placed.placements[node], inputs))
    exact = {value.name: _fixed(value, x) for value, x in known.items() if nodes.dtype(value) is not None}

    def sized(copy: Copy) -> Copy:
        copy = replace(copy, sharers=tuple(map(sized, copy.sharers)))
        value = exact.get(copy.value)
        return replace(copy, size=describe_size(value), bytes=known_bytes(value)) if value else copy

    return replace(placed, report=replace(placed.report, copies=list(map(sized, placed.report.copies))))


def stand_in(dtype: Any, shape: Sequence[int]) -> Tensor:
    return Tensor(Buffer(0), dtype, tuple(shape))


def _static(values: Sequence[ir.Value]) -> Mapping[ir.Value, Tensor]:
    fixed = (value for value in values if nodes.static_size(value) is not None)
    return {value: stand_in(nodes.dtype(value), value.shape.numpy()) for value in fixed if value.shape is not None}


def _fixed(value: ir.Value, x: Any) -> ir.Value:
    """A twin with the real shape, and with the contents where inference may read them."""
    contents = ir.tensor(x, name=value.name) if isinstance(x, np.ndarray) and x.dtype.kind in "if" else None
    return ir.Value(name=value.name, type=value.type, shape=ir.Shape(x.shape), const_value=contents)


def _results(node: ir.Node, placement: Placement, inputs: Sequence[Any]) -> Sequence[Any]:
    """Arrays for shape values, and stand-ins for the rest. None at all if they cannot be told."""
    claim, stand_ins = placement.claim, {at for at, x in enumerate(inputs) if type(x) is Tensor}
    if placement.role in (Role.UPLOAD, Role.DOWNLOAD):
        return inputs
    if any(nodes.dtype(value) is None for value in (*node.inputs, *node.outputs) if value is not None and value.name):
        return ()
    if placement.role is Role.SHAPE:
        return nodes.bind_cpu_kernel(node)(*inputs) if nodes.reads_only_shapes(node) or not stand_ins else ()
    if isinstance(claim, GpuClaim):
        if stand_ins & claim.host_inputs:
            return ()
        operands = [
            x if x is None or at in claim.host_inputs else stand_in(x.dtype, x.shape) for at, x in enumerate(inputs)
        ]
        state = [] if claim.state is None else [stand_in(claim.state.dtype, claim.state.shape)]
        results = claim.lower(ShapesOnly(), *state, *operands)
        return [results] if isinstance(results, Tensor) else results
    return inferred_results(node, inputs) if claim is None and not node.domain else ()


def inferred_results(node: ir.Node, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """Stand-ins for the results of a node on these arrays and stand-ins. None at all if one's size cannot be told."""
    twins = [None if value is None else _fixed(value, x) for value, x in zip(node.inputs, inputs)]
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    attributes = node.attributes.values()
    Inference().visit(ir.Node(node.domain, node.op_type, twins, attributes, outputs=outputs, version=nodes.opset(node)))
    found = _static(outputs)
    return list(found.values()) if len(found) == len(outputs) else ()
