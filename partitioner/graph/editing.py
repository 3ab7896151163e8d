"""Changing a graph: new nodes and constants with names that are new to it, and replacing and removing old ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from .nodes import all_nodes, is_used
from .weights import Stored, as_tensor

NAMES = "names"  # in a graph's `meta`: those that are taken


class Editor:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph

    @cached_property
    def _names(self) -> set[str | None]:
        """Gathered when the first is needed, since most passes change nothing. The graph's editors share them."""
        graph = self.graph
        if NAMES not in graph.meta:
            nodes = all_nodes(graph)
            names = {value.name for node in nodes for value in node.outputs} | {node.name for node in nodes}
            graph.meta[NAMES] = names | {value.name for value in (*graph.inputs, *graph.initializers.values())}
        return graph.meta[NAMES]

    def new_name(self, stem: str) -> str:
        name, number = stem, len(self._names)
        while name in self._names:
            name, number = f"{stem}_{number}", number + 1
        self._names.add(name)
        return name

    def constant(self, weight: Stored, name: str = "constant") -> ir.Value:
        tensor = as_tensor(weight, self.new_name(name))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        *,
        name: str,
        outputs: int = 1,
        domain: str = "",
        version: int | None = None,
    ) -> ir.Node:
        """A node that is in no graph yet. `version` is its opset, if that is not the model's."""
        results = [ir.Value(name=self.new_name(f"{name}:{index}")) for index in range(outputs)]
        given = {key: _attribute(key, x) for key, x in attributes.items()}
        return ir.node(op_type, inputs, given, domain=domain, outputs=results, version=version, name=name)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Readers of `old` read `new`. It takes over a graph output's name, so it must then be a new value."""
        if old.is_graph_output():
            old.name, new.name = new.name, old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def replace_node(self, node: ir.Node, results: Iterable[ir.Value]) -> None:
        for output, result in zip(node.outputs, results):
            self.replace(output, result)
        assert node.graph is not None
        node.graph.remove(node, safe=True)


def _attribute(name: str, value: Any) -> Any:
    if isinstance(value, (list, tuple)) and all(isinstance(each, (int, np.integer)) for each in value):
        return ir.AttrInt64s(name, value)  # onnx-ir would take longer to tell a list's type than to make the node
    return ir.tensor(value) if isinstance(value, np.ndarray) else value


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        if node.inputs[index] is not value:  # else it keeps its place among the value's uses
            node.replace_input_with(index, value)


def set_type(value: ir.Value, dtype: ir.DataType | None, shape: ir.Shape | None) -> ir.Value:
    value.type = None if dtype is None else ir.TensorType(dtype)
    value.shape = shape
    return value


def release(values: Iterable[ir.Value | None], retire: Callable[[ir.Node], bool] | None = None) -> list[ir.Node]:
    """Removes whatever made these values, and so on upwards, as far as nothing else needs it. Returns those nodes.

    `retire` is offered each node that stays, and returns whether it now needs less of its inputs.
    """
    pending, removed = list(values), []
    while pending:
        value = pending.pop()
        if value is None or value.graph is None:
            continue
        node = value.producer()
        if node is None:
            if value.is_initializer() and value.name and not is_used(value):
                del value.graph.initializers[value.name]
        elif node.graph is not None and not any(map(is_used, node.outputs)):
            pending += node.inputs
            node.graph.remove(node, safe=True)
            removed.append(node)
        elif retire and retire(node):
            pending += node.inputs
    return removed
