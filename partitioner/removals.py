"""Says what became of the model's nodes that a report does not list. Only `explain` pays for this."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx
import onnx_ir as ir

from .graph.nodes import SOURCES, origin
from .graph.report import Removed

_REASONS = {
    "constant": "it only holds a constant",
    "inlined": "its condition is known at load, so the branch that it takes stands in its place",
    "untaken": "it is in a branch of an If that is never taken",
    "unused": "nothing reads its result, or nothing does after other rewrites",
    "identity": "it leaves its input as it is",
    "folded": "its result was computed at load, or folded into a neighbour",
    "duplicate": "another node computes the same value",
    "cancelled": "it cancels against a Transpose, or moved into a neighbour with one",
    "rewritten": "other nodes do its work",
}
_BY_OPERATOR = {"Constant": "constant", "If": "inlined"}


class _FileNode(NamedTuple):
    name: str
    op: str
    subgraphs: "list[list[_FileNode]]"


class Removals:
    """Is told of every node that goes. One that lives on in an expansion or a fused node has not been removed."""

    def __init__(self) -> None:
        self._file: list[_FileNode] = []
        self._loaded, self._merged = set[str](), set[str]()
        self._by_passes: dict[str, Removed] = {}
        self._alive: set[str | None] = set()

    def note_file(self, graph: onnx.GraphProto) -> None:
        """Before loading changes it."""
        self._file = _file_nodes(graph)

    def note_loaded(self, nodes: Iterable[ir.Node], merged: Iterable[str]) -> None:
        self._loaded.update(origin(node)[0] for node in nodes)
        self._merged.update(merged)

    def note_pass(self, name: str, cause: str, before: Iterable[ir.Node]) -> None:
        reason = _REASONS[cause] if cause else f"{_REASONS['rewritten']}, after the pass '{name}'"
        for node in before:
            if node.graph is None and origin(node)[0] in self._loaded:  # else an earlier pass made it
                self._by_passes[origin(node)[0]] = Removed(*origin(node), cause or "rewritten", reason)

    def note_alive(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            self._alive.update((node.name, origin(node)[0], *node.meta.data.get(SOURCES, ())))

    def removed(self) -> list[Removed]:
        by_passes = [each for name, each in self._by_passes.items() if name not in self._alive]
        return [*self._by_loading(self._file, is_untaken=False), *by_passes]

    def _any_loaded(self, nodes: Iterable[_FileNode]) -> bool:
        return any(node.name in self._loaded or any(map(self._any_loaded, node.subgraphs)) for node in nodes)

    def _by_loading(self, nodes: Iterable[_FileNode], is_untaken: bool) -> Iterator[Removed]:
        """Those that no pass ever saw."""
        for node in nodes:
            cause = "duplicate" if node.name in self._merged else _BY_OPERATOR.get(node.op, "rewritten")
            if node.name and node.name not in self._loaded:
                cause = "untaken" if is_untaken and cause != "constant" else cause
                yield Removed(node.name, node.op, cause, _REASONS[cause])
            is_inlined = node.op == "If" and node.name not in self._loaded
            for inner in node.subgraphs:
                yield from self._by_loading(inner, is_untaken or (is_inlined and not self._any_loaded(inner)))


def _file_nodes(graph: onnx.GraphProto) -> list[_FileNode]:
    return [
        _FileNode(node.name, node.op_type, [_file_nodes(each.g) for each in node.attribute if each.HasField("g")])
        for node in graph.node
    ]
