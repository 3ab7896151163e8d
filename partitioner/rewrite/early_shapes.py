"""Reads the shape of a scatter's result from its data.

The indices often come from NonZero, as in `x[mask] = y`. What needs only x's shape then does not wait for that
read-back, and its own can share the transfer.
"""

import onnx_ir as ir

from cpu_ep.domains import OWN

from ..graph.nodes import operand, reads_only_shapes

_SCATTERS = (("", "Scatter"), ("", "ScatterElements"), ("", "ScatterND"), (OWN, "Assign"))


def read_shapes_early(model: ir.Model) -> None:
    for node in model.graph:
        if reads_only_shapes(node):
            while (source := operand(node).producer()) and (source.domain, source.op_type) in _SCATTERS:
                node.replace_input_with(0, source.inputs[0])
