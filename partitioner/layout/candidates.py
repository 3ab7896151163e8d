"""A forward sweep that changes nothing: it finds the nodes where a handler and the cost check allow a push.

A Transpose must not go into what fusion joins, or where onnxruntime has no kernel, although it could.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from cpu_ep.dtypes import FLOATS, PLAIN

from ..graph.nodes import (
    attribute,
    constant,
    data_readers,
    dtype,
    known_dims,
    operand,
    opset,
    optional_input,
    present_inputs,
    producer,
    rank,
)
from ..graph.perms import Perm, channels_first, channels_last, compose, normal, perm_of, permuted
from .handlers import Push, find_handler, is_elementwise
from .quantization import is_constant

_UNKNOWN_RANK_WEIGHT = 5

Candidate = Mapping[ir.Node, Push]  # nodes that are pushed together or not at all


@dataclass(frozen=True)
class Policy:
    find_pinned: Callable[[ir.Graph], set[ir.Node]]  # the elementwise nodes and ReduceMeans that must stay as they are
    saving: bool = False  # the result is a file for any runtime, not a graph that our fusions see next
    layout: bool = False  # channels-first and channels-last Transposes skip the cost check, but at a Concat
    may_change: Callable[[ir.Node], bool] = lambda node: True


def _has_handler(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("", "Transpose") or find_handler(node) is not None


def _weight(value: ir.Value) -> int:
    dims = known_dims(value)
    return _UNKNOWN_RANK_WEIGHT if dims is None else sum(size != 1 for size in dims)


class Sweep:
    def __init__(self, graph: ir.Graph, policy: Policy) -> None:
        self._graph, self._policy = graph, policy
        self._pending: dict[ir.Value, Perm] = {}  # the values that a Transpose gives, or would after the pushes so far

    def candidates(self, merging: bool) -> list[Candidate]:
        """With `merging`, a Transpose that another reaches goes on as the two together."""
        candidates, decided = [], set[ir.Node]()
        for node in filter(self._meets_a_transpose, self._graph):
            arriving = [(index, self._pending[x]) for index, x in present_inputs(node) if x in self._pending]
            if perm := perm_of(node):
                self._mark(node.outputs[0], compose(arriving[0][1] if arriving and merging else (), normal(perm)))
            elif node not in decided:
                pushes = (push for index, perm in arriving if (push := self._push(node, perm)) and index in push.data)
                if push := next((push for push in pushes if self._is_worth_it(node, push)), None):
                    chain = self._chains.get(node, [node]) if is_elementwise(node) else [node]
                    decided.update(chain)
                    candidates += self._accept(chain, push.perm)
        return candidates

    def _meets_a_transpose(self, node: ir.Node) -> bool:
        return (node.domain, node.op_type) == ("", "Transpose") or not self._pending.keys().isdisjoint(node.inputs)

    def _accept(self, chain: list[ir.Node], perm: Perm) -> list[Candidate]:
        pushes = {node: push for node in chain if (push := self._push(node, perm)) and not self._is_pinned(node)}
        if len(pushes) < len(chain):
            return []
        for node, push in pushes.items():
            for output, result in zip(node.outputs, push.outputs):
                self._mark(output, result)
        return [pushes]

    def _mark(self, value: ir.Value, perm: Perm) -> None:
        if perm:
            self._pending[value] = perm
            if value.shape is None:
                value.shape = permuted(None, perm)

    def _push(self, node: ir.Node, perm: Perm) -> Push | None:
        handler = find_handler(node)
        try:
            push = handler(node, perm) if handler else None
        except ValueError:  # a run reports what is wrong, in the model's own terms
            return None
        if push is None or not all(output.name for output in node.outputs):
            return None
        data = [value for index, value in present_inputs(node) if index in push.data]
        # A run could not transpose the narrow types everywhere.
        if any(dtype(value) not in PLAIN for value in (*data, *node.outputs) if value.const_value is None):
            return None
        if not is_elementwise(node) and any(x.shape is not None and len(x.shape) != len(perm) for x in data):
            return None
        if self._policy.saving and not onnxruntime_can_resize(node, perm, self._policy.layout):
            return None
        return push

    def _is_pinned(self, node: ir.Node) -> bool:
        may_be_pinned = is_elementwise(node) or node.op_type == "ReduceMean"
        return (may_be_pinned and node in self._pinned) or not self._policy.may_change(node)

    def _is_worth_it(self, node: ir.Node, push: Push) -> bool:
        """The cost check: the weight of the Transposes that the push adds, less those that it removes."""
        rank = len(push.perm)
        if (
            self._policy.layout
            and node.op_type != "Concat"
            and push.perm in (channels_first(rank), channels_last(rank))
        ):
            return True
        cost = 0
        for value in {value for index, value in present_inputs(node) if index in push.data}:
            if value not in self._pending:
                cost += 0 if is_constant(value) else _weight(value)
            elif self._pending[value] == push.perm and all(map(_has_handler, value.consumers())):
                cost -= _weight(value)
        if cost < 0 and any(push.outputs) and self._leading_to_transposes.isdisjoint(node.outputs):
            cost += max(map(_weight, node.outputs))
        return cost < 0

    @cached_property
    def _leading_to_transposes(self) -> set[ir.Value]:
        """Through nodes that have handlers."""
        values = set[ir.Value]()
        for node in filter(_has_handler, reversed(self._graph)):
            if node.op_type == "Transpose" or not values.isdisjoint(node.outputs):
                values.update(value for _, value in present_inputs(node))
        return values

    @cached_property
    def _pinned(self) -> set[ir.Node]:
        return self._policy.find_pinned(self._graph)

    @cached_property
    def _chains(self) -> Mapping[ir.Node, list[ir.Node]]:
        return {} if self._policy.saving else elementwise_chains(self._graph, self._is_pinned)


def elementwise_chains(graph: ir.Graph, is_pinned: Callable[[ir.Node], bool]) -> dict[ir.Node, list[ir.Node]]:
    """Each elementwise node's chain. On the GPU a Transpose is free, but one inside a chain would cost a launch."""
    chains: dict[ir.Node, list[ir.Node]] = {}
    for node in reversed(graph):
        if not is_elementwise(node) or is_constant(result := node.outputs[0]) or is_pinned(node):
            continue
        readers = data_readers(result)
        chain = chains.get(readers[0], []) if readers else []
        is_epilogue = any(producer(value, "MatMul", "Gemm") for _, value in present_inputs(node))
        if (
            is_epilogue
            or result.is_graph_output()
            or any(chains.get(reader) is not chain or rank(reader.outputs[0]) != rank(result) for reader in readers)
        ):
            chain = []
        chain.append(node)
        chains[node] = chain
    return chains


def onnxruntime_can_resize(node: ir.Node, perm: Perm, layout: bool) -> bool:
    """It interpolates only along an image's sides: linearly in either layout, and cubically with channels first."""
    mode = attribute(node, "mode") if node.op_type in ("Resize", "Upsample") else "nearest"
    if mode == "nearest":
        return True
    if len(perm) != 4 or dtype(operand(node)) not in FLOATS:
        return False
    if (resized := _resized_axes(node)) is None:
        return layout and mode == "linear" and perm == channels_first(4)
    moved = {perm[axis] for axis in resized}
    return moved <= {2, 3} or (mode == "linear" and moved <= {1, 2})


def _resized_axes(node: ir.Node) -> list[int] | None:
    if axes := node.attributes.get_ints("axes"):
        return list(axes)
    scales = node.attributes.get_floats("scales") or constant(optional_input(node, 1 if opset(node) < 11 else 2))
    if scales is not None and len(scales):
        return [axis for axis, scale in enumerate(scales) if scale != 1]
    sizes, dims = constant(optional_input(node, 3)), known_dims(operand(node))
    if sizes is None or dims is None:
        return None
    return [axis for axis, (size, have) in enumerate(zip(sizes, dims)) if size != have]
