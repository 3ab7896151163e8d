"""Joins elementwise nodes into one kernel, so that what passes between them stays in registers."""

import heapq

import onnx_ir as ir

from ..graph.nodes import present_inputs
from .chain import Chain, is_number, is_repeated
from .fuser import Fuser

_MAX_INPUTS, _MAX_NODES = 8, 48  # keeps registers and compile time in bounds


def fuse_elementwise(fuser: Fuser) -> None:
    position = {node: index for index, node in enumerate(fuser.graph)}
    for root in reversed(position):
        if fuser.is_live(root) and fuser.formula(root) and len(group := _grow(fuser, root, position)) > 1:
            chain = Chain(fuser)
            for node in group:
                chain.add(node)
            fused = fuser.own("FusedElementwise", chain.inputs, root, chain=chain.steps)
            fuser.commit("elementwise chain", group, [fused], {root.outputs[0]: fused.outputs[0]})


def _tensors(node: ir.Node) -> set[ir.Value]:
    return {value for _, value in present_inputs(node) if not is_number(value, node)}


def _grow(fuser: Fuser, root: ir.Node, position: dict[ir.Node, int]) -> list[ir.Node]:
    """Takes producers, latest first, that only the group reads. Any reader may take one that is cheaper to repeat."""
    group, inputs = list[ir.Node](), set[ir.Value]()
    pending, seen = [(0, root)], {root}
    while pending and len(group) < _MAX_NODES:
        node = heapq.heappop(pending)[1]
        needed = (inputs - {node.outputs[0]}) | _tensors(node)
        is_stored = group and fuser.escapes(node.outputs[0], group) and not is_repeated(fuser, node)
        if is_stored or (group and len(needed) > _MAX_INPUTS):
            continue
        group.append(node)
        inputs = needed
        for value in _tensors(node):
            if (source := value.producer()) and source not in seen and fuser.formula(source):
                seen.add(source)
                heapq.heappush(pending, (-position[source], source))
    return group[::-1]
