"""onnx infers a scaled size in float64, which can give one less than the kernels' float32."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from cpu_ep.shapes.resizing import scaled_extent

from ..nodes import attributes, constant, known_dims


def correct_resized_shape(node: ir.Node) -> None:
    if node.domain or node.op_type not in ("Resize", "Upsample"):
        return
    options, dims, shape = attributes(node), known_dims(node.inputs[0]), node.outputs[0].shape
    scales = options.get("scales", constant(node.inputs[:3][-1]))  # in every opset, the last of the first three
    if scales is None or dims is None or shape is None:
        return
    for axis, scale in zip(options.get("axes") or range(len(dims)), np.ravel(scales).tolist()):
        if (extent := dims[axis]) is not None and 0 < scale * extent < 2**62:
            shape[axis] = scaled_extent(extent, scale)
