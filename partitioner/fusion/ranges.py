"""Indices that are made of Ranges need not be computed, and what they gather is a view.

Exporters spell `mask[batch, position]` so, with a GatherND, or with a Gather from the flattened mask.
"""

import numpy as np
import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import BOOL, INT64, Array, Shape
from cpu_ep.traits import VIEW

from ..graph.nodes import (
    attribute,
    constant,
    dtype,
    has_traits,
    known_dims,
    operand,
    present_inputs,
    producer,
    rank,
    static_size,
)
from .fuser import Fuser
from .rope_patterns import is_own

_NAME = "gather by ranges"
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_VIEWS = (*_RESHAPES, "Expand", "Slice", "Transpose")
_MOST_NODES = 64  # behind one index


def steps_of(array: Array) -> Shape | None:
    """If its elements step evenly along each axis, by how much."""
    if not array.size or max(int(array.max()), -int(array.min())) >= 1 << 31:
        return None
    differences = [np.diff(array, axis=axis) for axis in range(array.ndim)]
    steps = tuple(int(each.flat[0]) if each.size else 0 for each in differences)
    return steps if all((each == step).all() for each, step in zip(differences, steps)) else None


def fuse_ranges(fuser: Fuser) -> None:
    for node in fuser.nodes("Add", "Sub"):
        if dtype(node.outputs[0]) == INT64 and fuser.on_gpu(node) and _is_shift(fuser, node, node.op_type):
            _fuse_arithmetic(fuser, node)
    for node in filter(fuser.on_gpu, fuser.nodes("Gather", "GatherND")):
        _fuse_gather(fuser, node)


def _is_number(fuser: Fuser, x: ir.Value) -> bool:
    """One that the host knows."""
    node = x.producer()
    return static_size(x) == 1 and (fuser.placements[node].small if node else x.const_value is not None)


def is_range(fuser: Fuser, x: ir.Value) -> bool:
    """It counts up in ones, along one axis."""
    while node := producer(x, "Unsqueeze"):
        x = operand(node)
    if (node := x.producer()) is None or dtype(x) != INT64 or not fuser.on_gpu(node):
        return False
    if is_own(node, "RangeArithmetic"):
        return _is_shift(fuser, node, node.attributes["operator"].value)
    return producer(x, "Range") is not None and (step := constant(node.inputs[2])) is not None and bool(step == 1)


def _is_shift(fuser: Fuser, node: ir.Node, operator: str) -> bool:
    """Of a Range, as the positions of new tokens are shifted by the length of a past."""
    a, b = operand(node), operand(node, 1)
    orders = {"Add": [(a, b), (b, a)], "Sub": [(a, b)]}.get(operator, [])
    return any(_is_number(fuser, y) and is_range(fuser, x) for x, y in orders)


def _fuse_arithmetic(fuser: Fuser, node: ir.Node) -> None:
    fused = fuser.own("RangeArithmetic", node.inputs, node, operator=node.op_type)
    fuser.commit(_NAME, [node], [fused], {node.outputs[0]: fused.outputs[0]})


def _arithmetic(fuser: Fuser, indices: list[ir.Value]) -> list[ir.Node] | None:
    """The sums and products that make them. None unless they step evenly."""
    nodes, pending = list[ir.Node](), [(x, True) for x in indices]
    for _ in range(_MOST_NODES):
        if not pending:
            return list(dict.fromkeys(nodes))
        x, is_read_directly = pending.pop()
        if dtype(x) != INT64:
            return None
        if _is_number(fuser, x) or is_range(fuser, x) or is_own(x.producer(), "RangeArithmetic"):
            continue
        if is_read_directly and (array := constant(x)) is not None and steps_of(array) is not None:
            continue
        if (node := producer(x, "Add", "Sub", "Mul", *_VIEWS)) is None or not fuser.on_gpu(node):
            return None
        if node.op_type in _VIEWS:
            pending.append((operand(node), False))
            continue
        operands = [y for _, y in present_inputs(node)]
        if node.op_type == "Mul" and not any(_is_number(fuser, y) for y in operands):
            return None
        nodes.append(node)
        pending += [(y, True) for y in operands]
    return None


def _coordinates(fuser: Fuser, gather: ir.Node) -> list[ir.Value]:
    """A GatherND's indices, one value for each axis; or none."""
    indices = operand(gather, 1)
    if attribute(gather, "batch_dims") or not (count := (known_dims(indices) or (None,))[-1]):
        return []
    if (array := constant(indices)) is not None:
        parts = np.split(array, count, -1)
        is_even = all(steps_of(each) is not None for each in parts)
        return [fuser.editor.constant(np.ascontiguousarray(each)) for each in parts if is_even]
    concat = producer(indices, "Concat")
    if not concat or concat.attributes.get_int("axis") not in (-1, (rank(indices) or 0) - 1):
        return []
    values = [x for _, x in present_inputs(concat)]
    return values if all((known_dims(x) or (None,))[-1] == 1 for x in values) else []


def _fuse_gather(fuser: Fuser, gather: ir.Node) -> None:
    data, joined = operand(gather), gather.op_type == "GatherND"
    is_mask = dtype(data) == BOOL
    if operand(gather, 1).const_value is not None and not is_mask:
        return
    indices = _coordinates(fuser, gather) if joined else [operand(gather, 1)]
    if not indices or (arithmetic := _arithmetic(fuser, indices)) is None:
        return
    if not (joined or arithmetic or is_mask):  # a norm may read those rows of the table itself
        return
    before = _from_cast(fuser, data) if is_mask else []
    after = _reshapes_after(fuser, gather) if before else []
    made = list[ir.Node]()
    y = through(fuser, operand(before[0]), before[1:], made) if before else data
    axis = 0 if joined else attribute(gather, "axis")
    made.append(strided_gather(fuser, [y, *indices], gather.outputs[0], gather, axis, joined))
    y = through(fuser, made[-1].outputs[0], after, made)
    last = [gather, *after][-1]
    y = fuser.cast(y, ir.DataType.BOOL, last, made) if before else y
    if fuser.commit(_NAME, [*before, gather, *after], made, {last.outputs[0]: y}):
        for node in filter(lambda node: node.graph is not None, arithmetic):
            _fuse_arithmetic(fuser, node)


def strided_gather(
    fuser: Fuser, inputs: list[ir.Value], like: ir.Value, named_after: ir.Node, axis: int = 0, joined: bool = False
) -> ir.Node:
    node = fuser.make(
        "StridedGather", inputs, [like], named_after, domain=OWN, version=1, axis=axis, joined=int(joined)
    )
    node.outputs[0].dtype = inputs[0].dtype or ir.DataType.UNDEFINED
    return node


def _from_cast(fuser: Fuser, mask: ir.Value) -> list[ir.Node]:
    """The Cast that makes it, and the views since. That Cast may as well come last, where its reader can take it in."""
    nodes = list[ir.Node]()
    while (node := mask.producer()) and fuser.on_gpu(node) and len(fuser.readers(mask)) == 1:
        nodes.insert(0, node)
        if producer(mask, "Cast"):
            return nodes
        if node.domain or not has_traits(node, VIEW):
            break
        mask = operand(node)
    return []


def _reshapes_after(fuser: Fuser, node: ir.Node) -> list[ir.Node]:
    nodes = [node]
    while reshape := fuser.only_reader(nodes[-1].outputs[0], *_RESHAPES):
        nodes.append(reshape)
    return nodes[1:]


def through(fuser: Fuser, x: ir.Value, views: list[ir.Node], made: list[ir.Node]) -> ir.Value:
    """x in place of the first view's input. It may have another type."""
    for view in views:
        made.append(again := fuser.remake(view, [x, *view.inputs[1:]], view.outputs))
        again.outputs[0].dtype = x.dtype or ir.DataType.UNDEFINED
        x = again.outputs[0]
    return x
