"""Joins elementwise chains, gathers and pads across the views between them, so that nothing between them is stored.

The kernel works from the result back: it asks each term for the elements that it needs. So a term that is read in two
places, or is broadcast, is computed again, and one of which only a part is read is computed only in part.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import PLAIN

from ..graph.nodes import (
    attribute,
    attributes_with_defaults,
    constant,
    describe,
    dtype,
    is_one_of,
    known_dims,
    operand,
    optional_input,
    rank,
)
from ..placement.roles import Role
from .chain import Chain, Input, Step, is_chain
from .fuser import Fuser
from .masked_scatters import is_from_nonzero
from .terms import CHAIN, MAX_RANK, SELECT, VIEW, Term

_NAME = "indexed chain"
_VIEWS = ("Expand", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_RESHAPES = ("Flatten", "Reshape")
_GATHERS = ("Gather", "GatherElements", "GatherND")
_REDUCTIONS = (  # only a root can be one
    "ArgMax", "ArgMin", "CumSum", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
    "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare",
)  # fmt: skip
_FREE = (VIEW, SELECT, *_RESHAPES)  # they mostly launch nothing by themselves
# Words of a kernel's arguments, which may have 4 kB; then loads and steps, for registers and compile time.
_BUDGET, _REDUCTION_BUDGET = (460, 24, 64), (360, 3, 12)
_MOST_NODES = 96
_MOST_REPEATS = 2  # of a term's work
_MOST_BROADCAST_STEPS = 4


class _Use(NamedTuple):
    """How the root reads a value, by one path."""

    share: float = 1  # of its elements
    is_whole: bool = True  # so bad data in it is still found
    is_broadcast: bool = False


class _Unit(NamedTuple):
    kind: str
    inputs: list[ir.Value | None]
    terms: int  # the first so many may be terms themselves
    steps: list[Step]


def fuse_indexed_chains(fuser: Fuser) -> None:
    position = {node: index for index, node in enumerate(fuser.graph)}
    for root in reversed(position):
        if fuser.is_live(root) and (unit := _unit(fuser, root)) and unit.kind not in _FREE:
            group = _grow(fuser, root, unit, position)
            finish = _finish(fuser, root) if unit.kind in _REDUCTIONS else None
            if finish or sum(each.kind not in _FREE for each in group.values()) > 1:
                _commit(fuser, root, group, finish)


def _finish(fuser: Fuser, reduction: ir.Node) -> ir.Node | None:
    """A short chain that reads nothing but the reduction's result, which nothing else needs."""
    result = reduction.outputs[0]
    readers = fuser.readers(result)
    if reduction.op_type == "CumSum" or len(readers) != 1 or result.is_graph_output():
        return None
    unit = _unit(fuser, readers[0])
    if unit is None or (unit.kind, unit.inputs) != (CHAIN, [result]) or len(unit.steps) > _REDUCTION_BUDGET[-1]:
        return None
    return None if any(step.formula.complaint for step in unit.steps) else readers[0]


def _unit(fuser: Fuser, node: ir.Node) -> _Unit | None:
    if not fuser.on_gpu(node) or (kind := _kind(fuser, node)) is None:
        return None
    for value in (*node.inputs, *node.outputs):
        if value is not None and dtype(value) not in PLAIN:
            return None
    if any((own := rank(value)) is None or own > MAX_RANK for value in (operand(node), *node.outputs)):
        return None
    if kind != CHAIN:
        return _Unit(kind, list(node.inputs), 2 if kind in ("Assign", *_GATHERS) else 1, [])
    chain = Chain(fuser)
    chain.add(node)
    return _Unit(kind, list(chain.inputs), len(chain.inputs), chain.steps)


def _kind(fuser: Fuser, node: ir.Node) -> str | None:
    if is_chain(fuser, node):
        return CHAIN
    if (node.domain, node.op_type) == (OWN, "Assign") or is_one_of(node, _REDUCTIONS):
        return node.op_type
    if is_one_of(node, _VIEWS):
        return VIEW
    if is_one_of(node, ["Gather"]) and rank(index := operand(node, 1)) == 0 and _is_on_host(fuser, index):
        return SELECT
    if is_one_of(node, ["GatherND"]) and not 0 < _depth(node) <= MAX_RANK:
        return None
    if is_one_of(node, ["Pad"]) and attribute(node, "mode") != "constant":
        return None
    return node.op_type if is_one_of(node, ("Pad", *_RESHAPES, *_GATHERS)) else None


def _is_on_host(fuser: Fuser, value: ir.Value) -> bool:
    source = value.producer()
    return fuser.placements[source].role is Role.SHAPE if source else value.const_value is not None


def _grow(fuser: Fuser, root: ir.Node, unit: _Unit, position: dict[ir.Node, int]) -> dict[ir.Node, _Unit]:
    """Takes producers, latest first, that only the group reads."""
    group, uses = dict[ir.Node, _Unit](), defaultdict[ir.Node, list[_Use]](list)
    pending, spent, uses[root] = [(0, root)], [0, 0, 0], [_Use()]
    budget = _REDUCTION_BUDGET if unit.kind in _REDUCTIONS else _BUDGET
    while pending and len(group) < _MOST_NODES:
        node = heapq.heappop(pending)[1]
        own = unit if node is root else _unit(fuser, node)
        if own is None or (group and (own.kind in _REDUCTIONS or not _is_only_for(fuser, node, group))):
            continue
        if any(use.is_broadcast for use in uses[node]) and own.kind not in _FREE and not _is_cheap(own):
            continue  # it is a smaller job, which would be done many times
        total = [so_far + each * len(uses[node]) for so_far, each in zip(spent, _cost(node, own))]
        is_too_large = any(each > most for each, most in zip(total, budget))
        if reason := "the chain is too long for one kernel" if is_too_large else _objection(own, uses[node]):
            if group and own.kind not in _FREE:
                fuser.decline(_NAME, node, reason)
            continue
        group[node], spent = own, total
        for index, value in enumerate(own.inputs[: own.terms]):
            if value and (source := value.producer()):
                if source not in uses:
                    heapq.heappush(pending, (-position[source], source))
                uses[source] += [_passed_on(use, node, own.kind, index, value) for use in uses[node]]
    for node in list(group)[::-1]:  # a view of what is stored stays outside
        if group[node].kind in _FREE and operand(node).producer() not in group:
            del group[node]
    return group


def _is_only_for(fuser: Fuser, node: ir.Node, group: dict[ir.Node, _Unit]) -> bool:
    """Whether each reader can take it as a term."""
    if any(fuser.escapes(value, list(group)) for value in node.outputs):
        return False
    return not any(
        value in group[reader].inputs[group[reader].terms :]
        for value in node.outputs
        for reader in fuser.readers(value)
    )


def _cost(node: ir.Node, unit: _Unit) -> tuple[int, int, int]:
    """At most: the words of its struct, the loads that it adds, and its steps."""
    if unit.kind in (VIEW, SELECT, *_REDUCTIONS):
        return 0, 0, 0
    axes = max(rank(node.outputs[0]) or 0, rank(operand(node)) or 0, 1)
    if unit.kind in (CHAIN, *_RESHAPES):
        numbers = sum(len(step.formula.numbers) for step in unit.steps)
        numbers += sum(isinstance(each, np.ndarray) for step in unit.steps for each in step.operands)
        return 4 + axes * (2 + unit.terms) + 2 * unit.terms + numbers, unit.terms - 1, len(unit.steps)
    if unit.kind in _GATHERS:
        return 8 + 4 * axes + 2 * _depth(node), _depth(node), 1
    return 6 + 8 * axes, 1, 1


def _depth(gather: ir.Node) -> int:
    """The number of axes that it indexes, or 0 if that is not known."""
    return ((known_dims(gather.inputs[1]) or [0])[-1] or 0) if gather.op_type == "GatherND" else 1


def _objection(unit: _Unit, uses: list[_Use]) -> str:
    if unit.kind in _FREE:
        return ""
    if sum(use.share for use in uses) > _MOST_REPEATS:
        return "its result is read in too many places to compute it for each"
    checks_data = unit.kind in _GATHERS or any(step.formula.complaint for step in unit.steps)
    if checks_data and not any(use.is_whole for use in uses):
        return "only a part of its result is read, so bad data in the rest would not be found"
    return ""


def _is_cheap(unit: _Unit) -> bool:
    is_costly = any(step.formula.is_costly for step in unit.steps)
    return unit.kind == CHAIN and len(unit.steps) <= _MOST_BROADCAST_STEPS and not is_costly


def _passed_on(use: _Use, node: ir.Node, kind: str, index: int, value: ir.Value) -> _Use:
    """The use of one of the node's operands, from that of its result."""
    result = node.outputs[0]
    if kind == CHAIN or node.op_type == "Expand":
        return use._replace(is_broadcast=use.is_broadcast or _is_widened(value, result))
    if node.op_type == "Split":
        return use._replace(share=use.share / len(node.outputs), is_whole=False)
    if kind in _GATHERS and index == 0:
        return use._replace(is_whole=False, is_broadcast=use.is_broadcast or _may_repeat(node))
    if kind in _GATHERS:  # each index is computed again for each vector of its slice
        return use._replace(is_broadcast=use.is_broadcast or (rank(result) or 0) > _picks_rank(node))
    return use._replace(is_whole=use.is_whole and _keeps_all(node, kind, index))


def _keeps_all(node: ir.Node, kind: str, index: int) -> bool:
    if kind == SELECT:
        dims, axis = known_dims(node.inputs[0]) or (), attribute(node, "axis")
        return -len(dims) <= axis < len(dims) and dims[axis] == 1
    if kind == "Pad":
        pads = constant(optional_input(node, 1))
        return pads is not None and bool((pads >= 0).all())
    return index == 1 if kind == "Assign" else node.op_type != "Slice"


def _is_widened(value: ir.Value, result: ir.Value) -> bool:
    """As far as the sizes known at load tell."""
    own, whole = known_dims(value) or (), known_dims(result) or ()
    return any(a == 1 and b != 1 for a, b in zip((1,) * (len(whole) - len(own)) + own, whole))


def _picks_rank(gather: ir.Node) -> int:
    return (rank(operand(gather, 1)) or 0) - (gather.op_type == "GatherND")


def _may_repeat(gather: ir.Node) -> bool:
    """Whether it may take more elements than its data has."""
    data, indices = known_dims(gather.inputs[0]), known_dims(gather.inputs[1])
    if gather.op_type == "GatherND":
        return not is_from_nonzero(gather.inputs[1])
    if data is None or indices is None or not -len(data) <= (axis := attribute(gather, "axis")) < len(data):
        return True
    counts = indices if gather.op_type == "Gather" else indices[axis:][:1]
    return None in counts or prod(filter(None, counts)) > (data[axis] or 1)


def _commit(fuser: Fuser, root: ir.Node, group: dict[ir.Node, _Unit], finish: ir.Node | None) -> None:
    slots: dict[tuple[ir.Value, bool], Input] = {}  # by value, and whether it is read on the host

    def operands(node: ir.Node) -> Iterator[Term | Input | None]:
        unit, claim = group[node], fuser.placements[node].claim
        on_host = {1} if unit.kind == SELECT else claim.host_inputs if claim and unit.kind != CHAIN else ()
        for index, value in enumerate(unit.inputs):
            if value and value.producer() in group and index < unit.terms:
                yield term(value)
            else:
                yield None if value is None else slots.setdefault((value, index in on_host), Input(len(slots)))

    def term(value: ir.Value) -> Term:
        node, kind = value.producer(), dtype(value)
        assert node is not None and kind is not None
        unit = group[node]
        options = attributes_with_defaults(node) | {"chain": unit.steps, "depth": _depth(node)}
        claim, output = fuser.placements[node].claim, value.index() or 0
        return Term(unit.kind, list(operands(node)), kind, rank(value) or 0, options, describe(node), claim, output)

    tree = term(root.outputs[0])
    host = [slot.index for (_, on_host), slot in slots.items() if on_host]
    inputs, sources = [value for value, _ in slots], [*list(group)[::-1], *filter(None, [finish])]
    if group[root].kind in _REDUCTIONS:
        after = Chain(fuser)
        if finish:
            after.add(finish)
        fused = fuser.own("ChainedReduction", inputs, root, root=tree, host=host, finish=after.steps)
    else:
        fused = fuser.own("IndexedChain", inputs, root, root=tree, host=host)
    old, new, name = sources[-1].outputs[0], fused.outputs[0], sources[-1].outputs[0].name
    if fuser.commit(_NAME, sources, [fused], {old: new}):
        new.name = name  # a copy of it is reported by the name that the model has
