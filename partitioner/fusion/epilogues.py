"""Finds the elementwise work that a kernel of our own can do on a value before it stores it."""

from collections.abc import Callable

import onnx_ir as ir

from cpu_ep.dtypes import FLOATS
from cpu_ep.traits import ELEMENTWISE

from ..graph.nodes import dtype, has_traits, operand, present_inputs
from .chain import Chain, is_number
from .fuser import Fuser

_MAX_NODES, _MAX_VECTORS = 24, 4  # such kernels have few registers to spare


def function_of(fuser: Fuser, y: ir.Value, is_vector: Callable[[ir.Value], bool] = lambda x: False) -> list[ir.Node]:
    """The most elementwise nodes that hide y and have one result. They read only y, each other, numbers and vectors."""

    def others(node: ir.Node) -> set[ir.Value]:
        return {x for _, x in present_inputs(node) if x not in values and not is_number(x, node)}

    def may_join(node: ir.Node) -> bool:
        if not fuser.formula(node) or (node.op_type in ("Div", "Mod") and dtype(operand(node)) not in FLOATS):
            return False  # a division of integers may have a fault to report
        if node in nodes or (others(node) and not has_traits(node, ELEMENTWISE)):
            return False
        return all(map(is_vector, others(node))) and len(vectors | others(node)) <= _MAX_VECTORS

    nodes, values, vectors, closed = list[ir.Node](), [y], set[ir.Value](), 0
    while len(nodes) < _MAX_NODES:
        readers = (reader for value in values for reader in fuser.readers(value))
        if (joining := next(filter(may_join, readers), None)) is None:
            break
        vectors |= others(joining)
        nodes.append(joining)
        if not any(fuser.escapes(value, nodes) for value in values):
            closed = len(nodes)
        values.append(joining.outputs[0])
    return nodes[:closed]


def chain_of(fuser: Fuser, x: ir.Value, nodes: list[ir.Node]) -> Chain:
    """x is its first input."""
    chain = Chain(fuser, [x])
    for node in nodes:
        chain.add(node)
    return chain
