"""A report as a graph, in which copies and the model's inputs and outputs are vertices too."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from partitioner import Partition
from partitioner.report import Copy

PORTS = ("input", "output")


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
    remedy: str = ""


def vertices(placed: Partition) -> list[Vertex]:
    """In the report's order, with each copy after the node that makes its value."""
    report, graph = placed.report, list[Vertex]()
    makers: dict[str | tuple[str, str], int] = {}  # of a value, or of a value as one reader gets it
    copies: dict[str, list[Copy]] = defaultdict(list)
    for copy in report.copies:
        copies[copy.value].append(copy)

    def add_copy(copy: Copy) -> None:
        makers.update({(copy.value, reader): len(graph) for reader in copy.readers})
        op = f"Copy to the {'GPU' if copy.direction == 'to_gpu' else 'CPU'}"
        inputs = [makers[copy.value]] if copy.value in makers else []
        graph.append(
            Vertex(
                "copy",
                op,
                copy.value,
                copy.reason,
                inputs,
                [copy.size.replace(" * ", " \N{MULTIPLICATION SIGN} ")],
                remedy=copy.remedy,
            )
        )

    for port, value in zip(placed.signature.inputs, placed.graph.inputs):
        makers[value.name or ""] = len(graph)
        reason = "uploaded with the other feeds" if port.name in report.feeds else "stays on the host"
        graph.append(Vertex("input", "Input", port.name, reason))
    for node in report.nodes:
        found = (makers.get((name, node.name), makers.get(name)) for name in node.inputs)
        inputs = list(dict.fromkeys(each for each in found if each is not None))
        makers.update(dict.fromkeys(node.outputs, len(graph)))
        kind = "shape" if node.shape_arithmetic else node.device
        values = list(node.outputs)
        graph.append(
            Vertex(kind, node.op, node.name, node.reason, inputs, [*node.outputs.values()], node.sources, values)
        )
        for copy in (copy for name in values for copy in copies.pop(name, ())):
            add_copy(copy)
    for copy in (copy for left in copies.values() for copy in left):  # of values that enter a loop's body
        add_copy(copy)
    for port, value in zip(placed.signature.outputs, placed.graph.outputs):
        maker = makers.get(name := value.name or "", makers.get(name.removesuffix("@cpu")))
        reason = "downloaded with the other fetches" if port.name in report.fetches else "already on the host"
        graph.append(Vertex("output", "Output", port.name, reason, [] if maker is None else [maker]))
    return graph
