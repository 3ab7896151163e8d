"""Sparse initializers and Constants, which become dense at load, as in onnxruntime."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import numpy_helper


def densify(body: onnx.GraphProto | onnx.FunctionProto) -> None:
    """Raises ValueError for indices that do not fit."""
    if isinstance(body, onnx.GraphProto):
        body.initializer.extend(map(_dense, body.sparse_initializer))
        body.ClearField("sparse_initializer")
    for node in body.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                densify(attribute.g)
            elif attribute.HasField("sparse_tensor") and node.op_type == "Constant":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    if sparse.values.external_data or sparse.indices.external_data:
        raise ValueError(f"the sparse tensor '{name}' must hold its data itself")
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    target = dense if indices.ndim == 2 else dense.reshape(-1)
    rows = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    if rows.shape != (values.size, target.ndim) or (rows < 0).any() or (rows >= target.shape).any():
        raise ValueError(f"the indices of the sparse tensor '{name}' do not fit its values and its shape")
    target[tuple(rows.T)] = values
    return numpy_helper.from_array(dense, name)
