"""Orders the vertices of one scope so that an If stays with its branches, and a Loop with its body."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .vertices import Scope, Vertex


@dataclass
class Unit:
    """What no fold may cut: a vertex, or a Loop and its body, or an If's branches and its results."""

    own: list[int]
    inner: dict[Scope, list[int]] = field(default_factory=dict)
    shapes: list[int] = field(default_factory=list)  # the shape arithmetic that it is the first to need

    def vertices(self) -> list[int]:
        return [*self.own, *(vertex for inside in self.inner.values() for vertex in inside)]


def units(graph: Sequence[Vertex], vertices: Sequence[int], depth: int) -> Iterator[Unit]:
    """Shape arithmetic waits for its first reader. Layers share it, so where it is it would hide repeats."""
    found = _Gatherer(graph, depth).gather(vertices)
    read = {source for vertex in vertices for source in graph[vertex].inputs}
    waiting = set[int]()
    for unit in found:
        if not unit.inner and graph[first := unit.own[0]].kind == "shape" and first in read:
            waiting.add(first)
            continue
        pending = unit.vertices()
        for reader in pending:
            needed = waiting.intersection(graph[reader].inputs)
            waiting -= needed
            pending += needed
            unit.shapes += needed
        unit.shapes.sort()
        yield unit
    yield from (Unit([vertex]) for vertex in sorted(waiting))


class _Gatherer:
    """A branch holds all that only it needs, wherever the model has that. So its vertices wait until its If comes."""

    def __init__(self, graph: Sequence[Vertex], depth: int) -> None:
        self._graph, self._depth = graph, depth
        self._units: list[Unit] = []
        self._waiting = defaultdict[str, list[int]](list)  # by condition
        self._conditions: dict[int, str] = {}  # of those vertices

    def gather(self, vertices: Sequence[int]) -> list[Unit]:
        for index in vertices:
            vertex = self._graph[index]
            if len(vertex.scopes) == self._depth:
                self._release_inputs(index)
                self._release(vertex.condition)
                self._add(index)
            elif (scope := vertex.scopes[self._depth]).kind == "body":
                self._release_inputs(index)
                self._units[-1].inner.setdefault(scope, []).append(index)
            else:
                self._waiting[scope.owner].append(index)
                self._conditions[index] = scope.owner
        for condition in list(self._waiting):
            self._release(condition)
        return self._units

    def _add(self, index: int) -> None:
        vertex, last = self._graph[index], self._units[-1] if self._units else Unit([])
        conditions = {scope.owner for scope in last.inner if scope.kind != "body"}
        copies_result = vertex.kind == "copy" and not set(vertex.inputs).isdisjoint(last.own)
        if conditions and (vertex.condition in conditions or copies_result):
            last.own.append(index)
        else:
            self._units.append(Unit([index]))

    def _release_inputs(self, index: int) -> None:
        for source in self._graph[index].inputs:
            if source in self._conditions:
                self._release(self._conditions[source])

    def _release(self, condition: str) -> None:
        if not (inside := self._waiting.pop(condition, None)):
            return
        for index in inside:
            del self._conditions[index]
        for index in inside:
            self._release_inputs(index)
        sides = {Scope(side, condition): list[int]() for side in ("then", "else")}
        for index in inside:
            sides[self._graph[index].scopes[self._depth]].append(index)
        self._units.append(Unit([], {scope: each for scope, each in sides.items() if each}))
