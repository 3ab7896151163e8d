"""Shrinks a graph before it is built, where that is several times cheaper. Later stages would do the same.

The TorchScript exporter writes thousands of small Constant nodes, most alike, and spells the same arithmetic on shapes
again wherever it needs it.
"""

from collections import Counter
from collections.abc import Hashable
from math import prod

import onnx

from cpu_ep.registry import LATEST
from cpu_ep.traits import ELEMENTWISE, GROWS, MOVEMENT, RUN_TIME_ONLY

_LARGEST = 1024  # elements; moving a constant copies it
_ARITHMETIC = frozenset(
    name
    for (domain, name), operator in LATEST.items()
    if not domain and any(map(operator.has, (ELEMENTWISE, GROWS, MOVEMENT))) and not operator.has(RUN_TIME_ONLY)
)


def shrink(graph: onnx.GraphProto, merge_nodes: bool) -> list[str]:
    """Small Constants become initializers, and equal ones one. Returns the nodes that it merged with their twins."""
    nodes = list(graph.node)
    if not all(node.name for node in nodes):  # such a node is named by its position
        return []
    mentions = Counter(value.name for values in (graph.input, graph.output, graph.initializer) for value in values)
    mentions.update(name for node in nodes for name in node.output)
    # A subgraph may read a value by its name too.
    may_merge = not any(each.HasField("g") or each.graphs for node in nodes for each in node.attribute)
    first, renamed, from_shapes = dict[Hashable, str](), dict[str, str](), set[str]()
    dropped, merged = list[int](), list[str]()
    for index, node in enumerate(nodes):
        if len(node.output) != 1 or node.domain or not (name := node.output[0]) or mentions[name] != 1:
            continue
        if _is_small_constant(node):
            tensor = node.attribute[0].t
            tensor.name = ""
            twin = first.setdefault(tensor.SerializeToString(), name) if may_merge else name
            if twin == name:
                tensor.name = name
                graph.initializer.append(tensor)
        elif may_merge and merge_nodes and _is_shape_arithmetic(node, from_shapes):
            inputs = [renamed.get(each, each) for each in node.input]
            twin = first.setdefault((node.op_type, *inputs, *[x.SerializeToString() for x in node.attribute]), name)
            if twin == name:
                from_shapes.add(name)
                continue
            merged.append(node.name)
        else:
            continue
        from_shapes.add(name)
        dropped.append(index)
        if twin != name:
            renamed[name] = twin
    for index in reversed(dropped):
        del graph.node[index]
    for node in graph.node:
        if not renamed.keys().isdisjoint(node.input):
            node.input[:] = [renamed.get(name, name) for name in node.input]
    return merged


def _is_small_constant(node: onnx.NodeProto) -> bool:
    if node.op_type != "Constant" or node.input or len(node.attribute) != 1:
        return False
    (attribute,) = node.attribute
    return attribute.name == "value" and attribute.type == attribute.TENSOR and prod(attribute.t.dims) <= _LARGEST


def _is_shape_arithmetic(node: onnx.NodeProto, from_shapes: set[str]) -> bool:
    return node.op_type == "Shape" or (node.op_type in _ARITHMETIC and from_shapes.issuperset(node.input))
