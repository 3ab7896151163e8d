"""Joins elementwise chains that stay apart only because each result is needed, into one kernel that writes them all.

One reads the other's result, as in `x = x + y; z = x * mask`, or they are siblings, such as a Sin and a Cos.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import onnx_ir as ir

from cpu_ep.dtypes import PLAIN

from ..graph.nodes import dtype, is_one_of, known_dims, present_inputs, rank, reads_only_shapes
from ..placement.causes import reads_on_device
from ..placement.predicates import node_predicates
from ..placement.roles import Role
from .chain import Chain, is_chain
from .fuser import Fuser
from .terms import MAX_RANK

_MOST_INPUTS, _MOST_RESULTS, _MOST_STEPS = 8, 4, 48  # keep registers and compile time in bounds
_MOST_TRIED = 16  # readers of one value, or a wide graph would take quadratic time


class _Time(NamedTuple):
    """When a value is made. Joining two chains of different times would delay one, or repeat it."""

    read_backs: int = 0  # before it
    varies: bool = False  # with the feeds' contents, and not only their shapes


def fuse_shared_chains(fuser: Fuser) -> None:
    position = {node: index for index, node in enumerate(fuser.graph)}
    waiting = _Waiting([node for node in position if _may_join(fuser, node)])
    if not any(map(waiting.partners, waiting.chains)):
        return
    times, predicates = _times(fuser), node_predicates(fuser.graph)
    while waiting.chains:
        first = next(iter(waiting.chains))
        group, alike = [first], (times[first], predicates[first], known_dims(first.outputs[0]))
        waiting.remove(first)
        for member in group:
            for node in sorted(waiting.partners(member), key=position.__getitem__):
                if (times[node], predicates[node], known_dims(node.outputs[0])) != alike:
                    continue
                joined = sorted([*group, node], key=position.__getitem__)
                if len(joined) <= _MOST_RESULTS and _fits(fuser, joined) and _place(joined, position):
                    group.append(node)
                    waiting.remove(node)
        if len(group) > 1:
            _commit(fuser, sorted(group, key=position.__getitem__), position)


def _may_join(fuser: Fuser, node: ir.Node) -> bool:
    if not is_chain(fuser, node) or not fuser.is_live(node):
        return False
    result, chain = node.outputs[0], Chain(fuser)
    chain.add(node)
    if (own := rank(result)) is None or own > MAX_RANK or any(step.formula.complaint for step in chain.steps):
        return False
    is_plain = all(dtype(value) in PLAIN for value in (result, *chain.inputs))
    return is_plain and not any(is_one_of(reader, ["Concat"]) for reader in fuser.readers(result))  # it writes there


class _Waiting:
    """The chains that have not had their turn, in order."""

    def __init__(self, chains: Sequence[ir.Node]) -> None:
        self.chains = {node: [x for _, x in present_inputs(node) if x.const_value is None] for node in chains}
        self._readers = defaultdict[ir.Value, dict[ir.Node, None]](dict)
        self._shared: dict[ir.Node, list[ir.Value]] = {}  # its result, and each input that is as large
        for node, inputs in self.chains.items():
            dims = known_dims(result := node.outputs[0])
            self._shared[node] = [result, *(x for x in inputs if known_dims(x) == dims)]
            for value in inputs:
                self._readers[value][node] = None

    def remove(self, node: ir.Node) -> None:
        for value in self.chains.pop(node):
            self._readers[value].pop(node, None)

    def partners(self, node: ir.Node) -> set[ir.Node]:
        return {other for x in self._shared[node] for other in islice(self._readers[x], _MOST_TRIED)} - {node}


def _times(fuser: Fuser) -> dict[ir.Node | None, _Time]:
    times: dict[ir.Node | None, _Time] = {}
    for node in fuser.graph:
        placement, read_backs, varies = fuser.placements[node], 0, False
        for index, value in present_inputs(node):
            source = value.producer()
            time = times[source] if source else _Time(varies=value.const_value is None)
            is_read_back = source is not None and fuser.on_gpu(source) and not reads_on_device(placement, index)
            read_backs = max(read_backs, time.read_backs + (is_read_back and not reads_only_shapes(node)))
            varies |= time.varies
        times[node] = _Time(read_backs, varies and placement.role is not Role.SHAPE)
    return times


def _chain(fuser: Fuser, group: list[ir.Node]) -> tuple[Chain, list[int]]:
    chain = Chain(fuser)
    return chain, [chain.add(node).index for node in group]


def _fits(fuser: Fuser, group: list[ir.Node]) -> bool:
    chain, _ = _chain(fuser, group)
    return len(chain.inputs) <= _MOST_INPUTS and len(chain.steps) <= _MOST_STEPS


def _place(group: list[ir.Node], position: dict[ir.Node, int]) -> ir.Node | None:
    """A member that comes after all of the group's inputs, and before all of its readers."""
    sources = {value.producer() for node in group for _, value in present_inputs(node)} - {None, *group}
    readers = {reader for node in group for reader in node.outputs[0].consumers()} - set(group)
    ready = max((position[node] for node in sources if node), default=-1)
    needed = min((position[node] for node in readers), default=len(position))
    return next((node for node in group if ready < position[node] < needed), None)


def _commit(fuser: Fuser, group: list[ir.Node], position: dict[ir.Node, int]) -> None:
    (chain, results), place = _chain(fuser, group), _place(group, position)
    assert place is not None
    options = {"chain": chain.steps, "results": results, "rank": rank(place.outputs[0])}
    fused = fuser.own("SharedElementwise", chain.inputs, group[-1], len(group), **options)
    position[fused] = position[place]
    replacements = {node.outputs[0]: result for node, result in zip(group, fused.outputs)}
    fuser.commit("elementwise chains", group, [fused], replacements, before=place)
