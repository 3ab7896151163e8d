"""Type and shape inference.

Kernels are chosen by the types. The shapes only guide placement: plans work out the real ones, so a fault in
inference, or a stale shape in the file, cannot change a result.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from cpu_ep import errors

# Inference reads the values of shapes and axes only. Weights stay out, which also avoids protobuf's 2 GB limit.
_LARGEST_READ_CONSTANT = 64


def infer_types(model: ir.Model) -> None:
    graph = model.graph
    proto = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in graph.opset_imports.items())
    proto.graph.node.extend(ir.serde.serialize_node(node) for node in graph)
    proto.graph.input.extend(ir.serde.serialize_value(value) for value in graph.inputs)
    for name, value in graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        if tensor.size <= _LARGEST_READ_CONSTANT and tensor.dtype != ir.DataType.STRING:
            proto.graph.initializer.append(ir.serde.serialize_tensor(tensor))
        else:
            proto.graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.dtype, tensor.shape.numpy()))
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].split("Inference error(s): ")[-1]
        raise errors.InvalidGraph(f"the model's types or shapes do not fit together: {cause}") from None

    found = {info.name: info.type for info in inferred.graph.value_info}
    for node in graph:
        for value in node.outputs:
            value.shape = None
            if value.name in found:
                _set_type(value, found[value.name])


def _set_type(value: ir.Value, proto: onnx.TypeProto) -> None:
    inferred = ir.serde.deserialize_type_proto_for_type(proto)
    if inferred is None:
        return
    if value.is_graph_output() and value.dtype not in (None, inferred.dtype):
        raise errors.InvalidGraph(f"output '{value.name}' is declared {value.dtype}, but computed as {inferred.dtype}")
    value.type, value.shape = inferred, ir.serde.deserialize_type_proto_for_shape(proto)
