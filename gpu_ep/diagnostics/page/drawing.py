"""Lays out each group's view with Graphviz. It is given numbers alone, and views of one structure share a layout."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cpu_ep import errors

from .outline import Group, members
from .vertices import Vertex

Size = tuple[int, int]
_NODE, _GROUP, _BRANCH, _PORT = (232, 44), (256, 70), (256, 86), (168, 24)
_MOST_PORTS = 6  # on each side of a view
_POINTS_PER_INCH = 72


def draw(graph: Sequence[Vertex], root: Group) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The groups, the root first, and their layouts. A child is a vertex's number, or the complement of a group's.

    A layout's boxes are the group's children, and then its ports: lists of outside vertices that are joined to them.
    """
    readers = defaultdict(list)
    for index, vertex in enumerate(graph):
        for source in vertex.inputs:
            readers[source].append(index)
    groups, drawn = [root], []
    numbers: dict[tuple[tuple[Size, ...], tuple[tuple[int, int], ...]], int] = {}
    for group in groups:
        children = []
        for child in group.children:
            children.append(child if isinstance(child, int) else ~len(groups))
            groups += [] if isinstance(child, int) else [child]
        drawn.append(entry := dict[str, Any](kind=group.kind, owner=group.owner, children=children))
        if group.kind == "repeat":  # it is seen one block at a time
            continue
        boxes = {vertex: box for box, child in enumerate(group.children) for vertex in members(child)}
        edges = {(boxes[x], box) for y, box in boxes.items() for x in graph[y].inputs if boxes.get(x, box) != box}
        incoming = _ports(boxes, ((x, y) for y in boxes for x in graph[y].inputs))
        outgoing = _ports(boxes, ((y, x) for x in boxes for y in readers[x]))
        for port, (inside, _) in enumerate((*incoming, *outgoing), len(children)):
            edges |= {(port, box) if port < len(children) + len(incoming) else (box, port) for box in inside}
        entry["ports"] = [outside for _, outside in (*incoming, *outgoing)]
        sizes = (*map(_size, group.children), *[_PORT] * len(entry["ports"]))
        entry["layout"] = numbers.setdefault((sizes, tuple(sorted(edges))), len(numbers))
    return drawn, [_lay_out(*view) for view in numbers]


def _size(item: Group | int) -> Size:
    return _NODE if isinstance(item, int) else _BRANCH if item.kind in ("then", "else") else _GROUP


def _ports(boxes: Mapping[int, int], pairs: Iterable[tuple[int, int]]) -> list[tuple[frozenset[int], list[int]]]:
    """From pairs of neighbours. Outside vertices that touch the same boxes share a port."""
    touched = defaultdict(set)
    for other, inside in pairs:
        if other not in boxes:
            touched[other].add(boxes[inside])
    shared = defaultdict(list)
    for other, each in sorted(touched.items()):
        shared[frozenset(each)].append(other)
    ports = list(shared.items())
    if len(ports) > _MOST_PORTS:
        insides, outsides = zip(*ports[_MOST_PORTS - 1 :])
        ports[_MOST_PORTS - 1 :] = [(frozenset().union(*insides), [x for each in outsides for x in each])]
    return ports


def require_graphviz() -> Any:
    try:
        import pygraphviz
    except ImportError as error:
        fix = "install gpu-ep with its extra `html`, or run pip install 'pygraphviz>=2,<3'"
        raise errors.Fail(f"--html needs pygraphviz ({error}): {fix}") from error
    return pygraphviz


def _lay_out(sizes: Sequence[Size], edges: Sequence[tuple[int, int]]) -> dict[str, Any]:
    dot = require_graphviz().AGraph(directed=True, ranksep=0.34, nodesep=0.3, mclimit=0.5, nslimit=4)
    dot.edge_attr.update(arrowhead="none")
    for box, (width, height) in enumerate(sizes):
        inches = {"width": width / _POINTS_PER_INCH, "height": height / _POINTS_PER_INCH}
        dot.add_node(box, label="", shape="box", fixedsize="true", **inches)
    dot.add_edges_from(edges)
    dot.layout(prog="dot")
    width, height = (round(float(each)) for each in dot.graph_attr["bb"].split(",")[2:])

    def points(text: str) -> list[int]:
        pairs = (point.split(",") for point in text.replace("\\\n", "").split())
        return [each for x, y in pairs for each in (round(float(x)), round(height - float(y)))]

    return {
        "size": [width, height],
        "boxes": [[*points(dot.get_node(box).attr["pos"]), *size] for box, size in enumerate(sizes)],
        "edges": [[*edge, *points(dot.get_edge(*edge).attr["pos"] or "")] for edge in edges],
    }
