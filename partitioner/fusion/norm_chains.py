"""Norms take in the elementwise nodes before and after them, look-ups, and a second norm that follows.

That covers gated residuals, adaLN's modulation, activations, masks and float16's Casts. An L2 norm is the same thing
around a sum of squares.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from math import inf
from typing import Any, cast

import onnx_ir as ir

from cpu_ep.dtypes import FLOATS

from ..graph.nodes import (
    GROUP_NORMS,
    NHWC,
    attribute,
    attributes,
    dtype,
    is_one_of,
    known_dims,
    operand,
    other_operand,
    present_inputs,
    producer,
    rank,
)
from ..inference.targets import is_shape_of
from ..placement.predicates import Predicate, node_predicates
from .chain import Formula, is_repeated
from .fuser import Fuser
from .norm_patterns import reduced_axes
from .norm_stages import LENGTHS, Source, Staged, Unfit, is_row_norm, is_smaller, measured_by
from .norms import looks_up_rows

_FUSION = "norm and its neighbours"
_MOST_NODES, _MOST_OPERANDS, _MOST_STAGES, _MOST_NORMS = 24, 8, 5, 2  # a thread holds its part of a row too
_LONGEST_ROW = 1 << 15  # of an L2 norm. A reduction shares a longer one among blocks.

Position = tuple[float, ...]


def fuse_norm_chains(fuser: Fuser) -> None:
    order = _Order(fuser.graph)
    for norm in [node for node in fuser.graph if is_row_norm(node) or is_one_of(node, (*GROUP_NORMS, *LENGTHS))]:
        if fuser.is_live(norm) and fuser.on_gpu(norm) and (whole := _measured(fuser, norm)):
            _Growth(fuser, order, norm, whole).fuse()


def postpone_expands(fuser: Fuser) -> None:
    """Turns `x / Expand(length)` into `Expand(x / length)`, for a target that is not known to be the shape of x."""
    for length in fuser.nodes(*LENGTHS):
        _postpone_expand(fuser, length)


def _postpone_expand(fuser: Fuser, length: ir.Node) -> None:
    x, value = measured_by(length), length.outputs[0]
    while len(readers := fuser.readers(value)) == 1 and fuser.formula(readers[0]):
        value = readers[0].outputs[0]
    spread = fuser.only_reader(value, "Expand")
    if x is None or spread is None or is_shape_of(target := spread.inputs[1], x):
        return
    scaling = fuser.only_reader(spread.outputs[0], "Div", "Mul")
    if scaling and other_operand(scaling, spread.outputs[0]) is x:
        op = fuser.builder(scaling)
        (scaled,) = op.add(scaling.op_type, [x if each is x else value for each in scaling.inputs], {})
        result = op.Expand(scaled, target)
        fuser.commit("L2 norm", [spread, scaling], op.made, {scaling.outputs[0]: result})


class _Order:
    """Where nodes stand in the graph, and under which conditions they run."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    @cached_property
    def _positions(self) -> dict[ir.Node, Position]:
        return {node: (index, inf) for index, node in enumerate(self._graph)}

    @cached_property
    def predicates(self) -> dict[ir.Node, Predicate]:
        return node_predicates(self._graph)

    def __call__(self, node: ir.Node) -> Position:
        return self._positions[node]

    def insert(self, node: ir.Node, before: ir.Node) -> None:
        self._positions[node] = (*self(before)[:-1], len(self._positions), inf)


def _measured(fuser: Fuser, norm: ir.Node) -> ir.Value | None:
    """A value of the shape that it normalises. None if it can take in nothing."""
    if is_row_norm(norm):
        return norm.outputs[0] if _takes_chains(norm) else None
    if norm.op_type in GROUP_NORMS:
        if norm.op_type == "InstanceNormalization" and _is_between_reshapes(fuser, norm):
            fuser.decline("group norm", norm, "its Reshapes are not known to keep images apart and channels whole")
        return operand(norm) if (rank(operand(norm)) or 0) > 1 else None
    x = measured_by(norm)
    if x is None or dtype(x) not in FLOATS or not rank(x) or reduced_axes(norm) != [-1]:
        return None
    if ((known_dims(x) or ())[-1] or 0) > _LONGEST_ROW:
        fuser.decline("L2 norm", norm, f"its rows are longer than {_LONGEST_ROW:,}")
        return None
    return x


def _is_between_reshapes(fuser: Fuser, norm: ir.Node) -> bool:
    x, y = operand(norm), norm.outputs[0]
    if (before := producer(x, "Transpose")) and (after := fuser.only_reader(y, "Transpose")):
        x, y = operand(before), after.outputs[0]
    return bool(producer(x, "Reshape") and fuser.only_reader(y, "Reshape"))


def _takes_chains(norm: ir.Node) -> bool:
    """Over more axes there are few rows, and so few blocks. Ranges must be those of the norm's own result."""
    options = attributes(norm)
    return options["axis"] in (-1, (rank(norm.outputs[0]) or 0) - 1) and "reports" not in options


class _Growth:
    def __init__(self, fuser: Fuser, order: _Order, norm: ir.Node, whole: ir.Value) -> None:
        self._fuser, self._order, self._norm, self._whole = fuser, order, norm, whole
        self._by_rows = norm.op_type not in GROUP_NORMS
        self._declined = False

    def fuse(self) -> None:
        square = operand(self._norm).producer() if self._norm.op_type == "ReduceSum" else None
        if square and self._fuser.escapes(square.outputs[0], [self._norm]):
            return
        staged = self._with_followers([*filter(None, [square]), self._norm])
        staged = staged and self._with_feeders(staged)
        if staged and (len(staged.nodes) > 1 or staged.repeated):
            self._commit(staged)

    def _with_followers(self, nodes: list[ir.Node]) -> Staged | None:
        """Takes readers, earliest first, and keeps the most of them that make a line of stages."""
        best, refused = self._staged(nodes), set[ir.Node]()
        while len(nodes) < _MOST_NODES and (
            node := min({*self._readers(nodes)} - refused, key=self._order, default=None)
        ):
            if not self._may_follow(node, nodes):
                refused.add(node)
                continue
            nodes = sorted([*nodes, node], key=self._order)
            staged = self._staged(nodes)
            if staged and (not best or len(staged.results) <= len(best.results) or not self._is_left(node)):
                best = staged
        return best

    def _readers(self, nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
        """Of their results, apart from the sums before norms."""
        return (reader for node in nodes for reader in self._fuser.readers(node.outputs[0]) if reader not in nodes)

    def _may_follow(self, node: ir.Node, nodes: Sequence[ir.Node]) -> bool:
        if not self._may_be_inside(node):
            return False
        if is_row_norm(node) and sum(map(is_row_norm, nodes)) + (self._norm.op_type in LENGTHS) >= _MOST_NORMS:
            return False
        readers = (x for each in nodes for value in each.outputs for x in self._fuser.readers(value) if x not in nodes)
        first = min((x for x in readers if not self._may_be_inside(x)), key=self._order, default=None)
        return first is None or self._come_before(node.inputs, first, nodes)

    def _may_be_inside(self, node: ir.Node) -> bool:
        if is_row_norm(node):
            fits = self._by_rows and _takes_chains(node)
        elif is_one_of(node, ["Expand"]):
            fits = self._norm.op_type in LENGTHS and is_shape_of(node.inputs[1], self._whole)
        else:
            fits = self._formula(node) is not None
        return fits and self._runs_with_the_norm(node)

    def _formula(self, node: ir.Node) -> Formula | None:
        """None also if it may have a fault to report."""
        formula = cast(Formula | None, self._fuser.formula(node))
        return None if formula is None or formula.complaint else formula

    def _runs_with_the_norm(self, node: ir.Node) -> bool:
        predicates = self._order.predicates
        return self._fuser.on_gpu(node) and predicates.get(node) == predicates[self._norm]

    def _is_left(self, node: ir.Node) -> bool:
        """To a later kernel, which runs anyway and can compute it with no need to store it."""
        readers = self._fuser.readers(result := node.outputs[0])
        is_inlined = len(readers) == 1 or is_repeated(self._fuser, node)
        return is_inlined and not result.is_graph_output() and all(map(self._fuser.formula, readers))

    def _with_feeders(self, staged: Staged) -> Staged:
        """Takes producers, latest first."""
        tried = set[ir.Node]()
        while len(staged.nodes) < _MOST_NODES:
            inputs = (x for each in staged.nodes for _, x in present_inputs(each))
            sources = [
                node for x in inputs if (node := x.producer()) and node not in tried and node not in staged.nodes
            ]
            if not sources:
                break
            tried.add(node := max(sources, key=self._order))
            if self._may_feed(node, staged):
                staged = self._staged(sorted([*staged.nodes, node], key=self._order)) or staged
        return staged

    def _may_feed(self, node: ir.Node, staged: Staged) -> bool:
        result, formula = node.outputs[0], self._formula(node)
        if not formula and not (self._by_rows and looks_up_rows(self._fuser, node)):
            return False
        if is_repeated(self._fuser, node) and self._fuser.escapes(result, staged.nodes):
            return False
        if formula and formula.is_costly and is_smaller(result, self._whole):  # each row would compute it again
            return False
        return self._runs_with_the_norm(node)

    def _staged(self, nodes: Sequence[ir.Node]) -> Staged | None:
        try:
            staged = Staged(self._fuser, nodes, self._whole)
        except Unfit:
            return None
        if not self._by_rows and not all(map(self._has_the_norms_axes, staged.operands)):
            return None
        inputs = self._inputs(staged)
        if any(x and x.producer() in nodes for x in inputs) or not self._come_before(inputs, self._place(staged), ()):
            return None
        if len(staged.operands) > _MOST_OPERANDS or len(staged.stages) > _MOST_STAGES:
            if not self._declined:
                reason = f"a norm takes at most {_MOST_OPERANDS} operands, in {_MOST_STAGES} stages"
                self._fuser.decline(_FUSION, self._norm, reason)
            self._declined = True
            return None
        return staged

    def _has_the_norms_axes(self, each: Source) -> bool:
        """More would move those of the images and the channels."""
        axes = rank(each.tensor)
        return axes is not None and axes <= (rank(self._whole) or 0)

    def _inputs(self, staged: Staged) -> list[ir.Value | None]:
        if self._by_rows:
            return [x for each in staged.operands for x in (each.tensor, each.indices)]
        return [*self._norm.inputs[1:], *(each.tensor for each in staged.operands)]

    def _place(self, staged: Staged) -> ir.Node:
        """The node before which the fused one must stand."""
        readers = [x for result in staged.results for x in self._fuser.readers(result) if x not in staged.nodes]
        return min([staged.nodes[-1], *readers], key=self._order)

    def _come_before(self, values: Sequence[ir.Value | None], node: ir.Node, ignored: Collection[ir.Node]) -> bool:
        sources = (source for x in values if x and (source := x.producer()) and source not in ignored)
        return all(self._order(source) < self._order(node) for source in sources)

    def _options(self, staged: Staged) -> dict[str, Any]:
        if self._by_rows:
            return {"lookups": [each.lookup for each in staged.operands]}
        groups = attribute(self._norm, "num_groups") if self._norm.op_type == "GroupNormalization" else None
        return {"groups": groups, "nhwc": self._norm.domain == NHWC, "rank": rank(self._whole)}

    def _commit(self, staged: Staged) -> None:
        norm, place, inputs = self._norm, self._place(staged), self._inputs(staged)
        op_type = "FusedNormalization" if self._by_rows else "FusedGroupNormalization"
        options = self._options(staged)
        fused = self._fuser.own(op_type, inputs, norm, len(staged.results), stages=staged.stages, **options)
        earlier = {x for result in staged.results for x in result.consumers() if self._order(x) < self._order(place)}
        self._order.insert(fused, place)
        sources = [*staged.nodes[:-1], *staged.repeated, staged.nodes[-1]]
        self._fuser.commit(_FUSION, sources, [fused], dict(zip(staged.results, fused.outputs)), place, earlier)
