"""Folds a graph into nested groups, so that no view of it is large.

Every group is a stretch of one topological order, so the groups of a view form no cycle. Repeats are found from
operators and devices; names only label them.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from cpu_ep.dtypes import Array

from .scopes import Unit, units
from .vertices import PORTS, Vertex

MOST_IN_VIEW = 48
_MOST_SECTIONS = 16  # in one view: they may all be joined to each other
_LEAST_SAVED = 4  # vertices that a repeat must hide; more if its blocks are trivial
_LEAST_SHAPE_GROUP = 3
_LONGEST_BLOCK = 2000
_MOST_LANDMARKS = 8
_MOST_RESULTS = 3  # of an If, before they become one card
_TOGETHER = "together"


@dataclass
class Group:
    kind: str  # model, repeat (whose children are its blocks), block, section, shapes, results, or a Scope's kind
    children: "list[Group | int]"
    owner: str = ""  # a Scope's

    def vertices(self) -> Iterator[int]:
        for child in self.children:
            yield from members(child)


Item = Group | int


def members(item: Item) -> Iterator[int]:
    return item.vertices() if isinstance(item, Group) else iter((item,))


def outline(graph: Sequence[Vertex]) -> Group:
    return Group("model", _outline(graph, [at for at, vertex in enumerate(graph) if vertex.kind not in PORTS], 0))


def _outline(graph: Sequence[Vertex], vertices: Sequence[int], depth: int) -> list[Item]:
    return _Outliner(graph, vertices, depth).items()


def _spliced(items: Sequence[Item]) -> list[Item]:
    """Opens the groups that only kept their parts together while the rest was folded."""
    result: list[Item] = []
    for item in items:
        if isinstance(item, int):
            result.append(item)
        elif item.kind == _TOGETHER:
            result += item.children
        else:
            result.append(Group(item.kind, _spliced(item.children)))
    return result


def find_repeats(tokens: Array) -> list[tuple[int, int, int]]:
    """Stretches (start, end, period) that do not overlap, in order. Those that hide the most are taken first."""

    def candidate(start: int, end: int, period: int) -> list[tuple[int, int, int, int]]:
        saved = ((end - start) // period - 1) * period
        return [(-saved, period, start, end)] if saved >= (_LEAST_SAVED if period > 2 else 3 * _LEAST_SAVED) else []

    heap = []
    for period in range(1, min(len(tokens) // 2, _LONGEST_BLOCK) + 1):
        starts, ends = _runs(tokens[:-period] == tokens[period:])
        for start, end in zip(starts[long := ends - starts >= period].tolist(), ends[long].tolist()):
            heap += candidate(start, end + period, period)
    heapq.heapify(heap)
    free, taken = np.ones(len(tokens), bool), []
    while heap:
        _, period, start, end = heapq.heappop(heap)
        if free[start:end].all():
            free[start:end] = False
            taken.append((start, end, period))
            continue
        for first, last in zip(*_runs(free[start:end])):
            for rest in candidate(start + int(first), start + int(last), period):
                heapq.heappush(heap, rest)
    return sorted(taken)


def _runs(flags: Array) -> tuple[Array, Array]:
    changes = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return changes[::2], changes[1::2]


class _Outliner:
    """Of the model, a loop's body or a branch."""

    def __init__(self, graph: Sequence[Vertex], vertices: Sequence[int], depth: int) -> None:
        self._graph, self._depth, self._units = graph, depth, list(units(graph, vertices, depth))
        kinds: dict[object, int] = {}
        forms = ([(x.op, x.kind, len(x.sources)) for x in map(graph.__getitem__, y.vertices())] for y in self._units)
        self._tokens = np.array([kinds.setdefault(tuple(form), len(kinds)) for form in forms], int)
        self._places = {x: place for place, unit in enumerate(self._units) for x in (*unit.shapes, *unit.vertices())}
        last_read = {x: place for reader, place in self._places.items() for x in graph[reader].inputs}
        changes = [0] * (len(self._units) + 1)
        for vertex, place in last_read.items():
            if vertex in self._places and graph[vertex].kind != "shape":
                changes[self._places[vertex] + 1] += 1
                changes[place + 1] -= 1
        self._crossing = list(accumulate(changes))  # how many results pass over the gap before each unit

    def items(self) -> list[Item]:
        return _spliced(self._fold(0, len(self._units)))

    def _fold(self, first: int, last: int) -> list[Item]:
        return self._shorten(self._repeats(first, last))

    def _repeats(self, first: int, last: int) -> list[Item]:
        items, done = list[Item](), first
        for start, end, period in find_repeats(self._tokens[first:last]):
            count, slack = divmod(end - start, period)
            begin = min(range(first + start, first + start + slack + 1), key=lambda at: (self._crossing[at], -at))
            blocks = [
                Group("block", self._fold(at, at + period)) for at in range(begin, begin + count * period, period)
            ]
            items += [*self._loose(done, begin), Group("repeat", [*blocks])]
            done = begin + count * period
        return [*items, *self._loose(done, last)]

    def _loose(self, first: int, last: int) -> Iterator[Item]:
        for unit in self._units[first:last]:
            shapes = unit.shapes
            yield from [Group("shapes", self._sections([*shapes]))] if len(shapes) >= _LEAST_SHAPE_GROUP else shapes
            yield Group(_TOGETHER, self._with_scopes(unit)) if unit.inner else unit.own[0]

    def _with_scopes(self, unit: Unit) -> list[Item]:
        graph, own = self._graph, list[Item](unit.own)
        inner = [Group(x.kind, _outline(graph, inside, self._depth + 1), x.owner) for x, inside in unit.inner.items()]
        if inner[0].kind == "body":
            return [*own, *inner]
        return [*inner, *([Group("results", self._sections(own))] if len(own) > _MOST_RESULTS else own)]

    def _shorten(self, items: list[Item]) -> list[Item]:
        """Large groups stay in sight, and what lies between them is folded."""
        sizes = [len(list(members(item))) for item in items]
        least = max(MOST_IN_VIEW, sum(sizes) // (2 * _MOST_LANDMARKS))
        landmarks = sorted(at for at in np.argsort(sizes)[-_MOST_LANDMARKS:].tolist() if sizes[at] >= least)
        if not landmarks or len(items) <= MOST_IN_VIEW // 2:
            return self._sections(items)
        kept: list[Item] = []
        for before, after in pairwise([-1, *landmarks, len(items)]):
            between = items[before + 1 : after]
            kept += [Group("section", self._sections(between))] if len(between) > 3 else between
            kept += items[after : after + 1]
        return kept

    def _sections(self, items: list[Item]) -> list[Item]:
        """Cuts a long list near even intervals, where the fewest results cross."""
        if len(items) <= MOST_IN_VIEW:
            return items
        count = min(-(-len(items) * 3 // (2 * MOST_IN_VIEW)), _MOST_SECTIONS)
        size = len(items) // count
        cuts = [
            min(
                range(at - size // 4, at + size // 4),
                key=lambda cut: self._crossing[self._places[next(members(items[cut]))]],
            )
            for at in (len(items) * part // count for part in range(1, count))
        ]
        return [Group("section", self._sections(items[a:b])) for a, b in pairwise([0, *cuts, len(items)])]
