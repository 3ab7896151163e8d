"""A report as a graph, in which copies and the model's inputs and outputs are vertices too."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import NamedTuple

from partitioner import Partition
from partitioner.graph.report import Copy, PlacedNode, Report
from partitioner.graph.sizes import describe_type

from ..launches import Counts, Launches
from ..launches.wording import size_hint

PORTS = ("input", "output")


class Scope(NamedTuple):
    kind: str  # body, then or else
    owner: str  # the name of the Loop, or of the If's condition


@dataclass
class Vertex:
    kind: str  # gpu, cpu, shape, copy, or one of PORTS
    op: str
    name: str
    reason: str
    inputs: list[int] = field(default_factory=list)
    types: list[str] = field(default_factory=list)  # of its results
    sources: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)  # the names of its results
    scopes: tuple[Scope, ...] = ()  # that it lies in, outermost first
    condition: str = ""  # of an If, which picks between its branches' results
    counts: Counts | None = None
    remedy: str = ""
    transfer: int | None = None  # of a copy: a number that it shares with the others in its download


def vertices(placed: Partition, launches: Launches) -> list[Vertex]:
    """In the report's order, with each copy after the node that makes its value."""
    report, builder = placed.report, _Builder(placed.report, launches)
    graph, makers = builder.graph, builder.makers
    for port, value in zip(placed.signature.inputs, placed.graph.inputs):
        makers[value.name or ""] = len(graph)
        reason = "uploaded with the other feeds" if port.name in report.feeds else "stays on the host"
        graph.append(Vertex("input", "Input", port.name, reason, types=[describe_type(value)]))
    builder.add_nodes(iter(report.nodes), loop=None, outer=())
    builder.add_copies(list(builder.copies), None, ())  # of values that only pass through a loop's body
    for port, value in zip(placed.signature.outputs, placed.graph.outputs):
        maker = makers.get(name := value.name or "", makers.get(name.removesuffix("@cpu")))
        reason = "downloaded with the other fetches" if port.name in report.fetches else "already on the host"
        inputs = [] if maker is None else [maker]
        graph.append(Vertex("output", "Output", port.name, reason, inputs, [describe_type(value)]))
    _move_copies_into_branches(graph)
    return graph


def _move_copies_into_branches(graph: list[Vertex]) -> None:
    """A copy that only one branch reads is made only if that branch is taken."""
    readers = defaultdict[int, list[tuple[Scope, ...]]](list)
    for vertex in graph:
        for source in vertex.inputs:
            readers[source].append(vertex.scopes)
    for index, copy in enumerate(graph):
        if copy.kind == "copy":
            common = [first for first, *_ in takewhile(lambda x: len(set(x)) == 1, zip(*readers[index]))]
            if tuple(common[: len(copy.scopes)]) == copy.scopes:
                copy.scopes += tuple(takewhile(lambda scope: scope.kind != "body", common[len(copy.scopes) :]))


class _Builder:
    def __init__(self, report: Report, launches: Launches) -> None:
        self._launches = launches
        self.graph: list[Vertex] = []
        self.makers: dict[str | tuple[str, str], int] = {}  # of a value, or of a value as one reader gets it
        self.copies: dict[str, list[tuple[int, Copy]]] = defaultdict(list)  # that are not yet in the graph
        for transfer, first in enumerate(report.copies):
            for copy in (first, *first.sharers):
                self.copies[copy.value].append((transfer, copy))

    def add_nodes(self, nodes: Iterator[PlacedNode], loop: int | None, outer: tuple[Scope, ...]) -> None:
        """A body's own inputs come from its Loop."""
        for node in nodes:
            self.add_copies(node.inputs, loop, outer)
            found = (self.makers.get((name, node.name), self.makers.get(name, loop)) for name in node.inputs)
            inputs = list(dict.fromkeys(each for each in found if each is not None))
            kind, index = "shape" if node.shape_arithmetic else node.device, len(self.graph)
            types, values = list(node.outputs.values()), list(node.outputs)
            scopes = (*outer, *(Scope("then" if each.holds else "else", each.value) for each in node.only_if))
            vertex = Vertex(kind, node.op, node.name, node.reason, inputs, types, node.sources, values, scopes)
            vertex.condition = next(iter(node.inputs), "") if node.op == "If" else ""
            vertex.counts = self._launches.by_result.get(values[0]) if values else None
            self.graph.append(vertex)
            if node.body:
                self.add_nodes(islice(nodes, node.body), index, (*scopes, Scope("body", node.name)))
            self.makers.update(dict.fromkeys(values, index))
            self.add_copies(values, None, scopes)

    def add_copies(self, values: Iterable[str], loop: int | None, scopes: tuple[Scope, ...]) -> None:
        for transfer, copy in (each for name in values for each in self.copies.pop(name, ())):
            self.makers.update({(copy.value, reader): len(self.graph) for reader in copy.readers})
            op = f"Copy to the {'GPU' if copy.direction == 'to_gpu' else 'CPU'}"
            inputs = [] if (maker := self.makers.get(copy.value, loop)) is None else [maker]
            size = copy.size.replace(" * ", " \N{MULTIPLICATION SIGN} ")
            sizes = list(filter(None, (size, size_hint(copy, self._launches))))
            vertex = Vertex("copy", op, copy.value, copy.reason, inputs, sizes, scopes=scopes)
            vertex.remedy, vertex.transfer = copy.remedy, transfer
            self.graph.append(vertex)
