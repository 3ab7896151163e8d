"""Checks that a graph is well formed, and that every node has a CPU kernel to fall back on."""

from __future__ import annotations

from typing import cast

import onnx
import onnx_ir as ir

from cpu_ep import KERNELS, errors
from cpu_ep.registry import keywords

from .nodes import describe, opset, present_inputs


def check_graph(graph: ir.Graph) -> None:
    if graph.opset_imports.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise errors.NotImplemented(f"the model has opset {graph.opset_imports['']}; expected {newest} at most")
    for node in graph:
        _check_node(node)
    for output in graph.outputs:
        if not _is_defined(output):
            raise errors.InvalidGraph(f"no node produces the output '{output.name}'")


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.const_value is not None


def _check_node(node: ir.Node) -> None:
    version = opset(node)
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    known = onnx.defs.has(node.op_type, version, node.domain)
    kernel = KERNELS.find(node.domain, node.op_type, version)
    if kernel is None and not known and not node.domain:
        raise errors.InvalidGraph(
            f"node '{node.name}' has the unknown operator {operator}; expected an operator of ONNX opset {version}"
        )
    if kernel is None:
        raise errors.NotImplemented(
            f"node '{node.name}' needs {operator} (opset {version}), which gpu-ep has no kernel for; "
            "expected one of the operators in docs/operators.md"
        )
    for _, value in present_inputs(node):
        if not _is_defined(value):
            raise errors.InvalidGraph(f"{describe(node)} reads '{value.name}', which nothing produces")
    if known:
        _check_schema(node, onnx.defs.get_schema(node.op_type, version, node.domain))
    if unimplemented := sorted(set(node.attributes) - keywords(kernel.function)):
        raise errors.NotImplemented(f"{describe(node)}: the attribute '{unimplemented[0]}' is not implemented")


def _check_schema(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    for what, count, least, most in (
        ("inputs", len(node.inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.outputs), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            expected = f"at least {least}" if count < least else f"at most {most}"
            raise errors.InvalidGraph(f"{describe(node)} has {count} {what}; expected {expected}")
    formals, declared = schema.inputs, schema.attributes
    for index, value in enumerate(node.inputs):
        formal = formals[min(index, len(formals) - 1)]
        if value is None and formal.option != schema.FormalParameterOption.Optional:
            raise errors.InvalidGraph(f"{describe(node)} leaves out its required input '{formal.name}'")
    for name, attribute in node.attributes.items():
        if name not in declared:
            raise errors.InvalidGraph(f"{describe(node)} has attribute '{name}'; expected one of {sorted(declared)}")
        if attribute.type != (expected_type := ir.AttributeType(cast(int, declared[name].type))):
            raise errors.InvalidGraph(f"{describe(node)}: attribute '{name}' must be {expected_type.name}")
    for name, formal_attribute in declared.items():
        if formal_attribute.required and name not in node.attributes:
            raise errors.InvalidGraph(f"{describe(node)} lacks its required attribute '{name}'")
