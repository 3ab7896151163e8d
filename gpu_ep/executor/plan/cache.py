"""The plans of one stretch of GPU work, whichever outputs are asked for and wherever the inputs are.

Every plan is kept until the cache is full, so that memory reaches its plateau early. From then on a plan enters only
when it repeats: most shapes never come again, and would push out those that do, and keep the garbage collector busy.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...device.protocol import Device, Replay
from ..program.schedule import Segment
from ..program.stats import RunStats
from .planner import Key, Plan

MAX_PLANS = 256  # one that has not repeated goes first, and then the least recently used
_MAX_REMEMBERED = 256  # keys that found the cache full
_MAX_GRAPHS, _MAX_FAILED_CAPTURES = 32, 3  # of one plan
_CONVINCING_STREAK, _MOST_PATIENCE = 3, 8

_MOST_GRAPHS_IN_PLACE = 4  # of one plan, on the caller's own addresses

# A weak reference to the workspace's placement, then the addresses of the segment's other regions.
Addresses = tuple[Any, ...]


@dataclass(slots=True)
class CachedPlan:
    plan: Plan
    repeats: bool = False
    counts: RunStats | None = None  # what enqueueing it last did
    graphs: dict[Addresses, Replay] = field(default_factory=dict)
    unreplayed: list[Addresses] = field(default_factory=list)  # graphs that have run only once
    direct_runs: int = 1  # since the graphs were last dropped
    failed_captures: int = 0
    offered: tuple[Addresses, ...] = ()  # the caller's latest

    def forget_moved(self) -> None:
        if any(addresses[0]() is None for addresses in self.graphs):
            self.unreplayed = [addresses for addresses in self.unreplayed if addresses[0]()]
            self.graphs = {addresses: graph for addresses, graph in self.graphs.items() if addresses[0]()}
            self.direct_runs = 1

    def suits_a_graph(self, addresses: Addresses) -> bool:
        """A caller's addresses get a graph of their own if they have come before, and there are few such graphs."""
        if addresses in self.graphs:
            return True
        self.forget_moved()
        seen = addresses[1:] in self.offered
        self.offered = (*self.offered, addresses[1:])[-_MOST_GRAPHS_IN_PLACE:]
        return seen and len(self.graphs) < _MOST_GRAPHS_IN_PLACE


class PlanCache:
    def __init__(self, is_steady: bool) -> None:
        """Unless it `is_steady`, the segment's sizes may depend on data, and a repeat may be mere chance."""
        self._is_steady, self._wasted_captures = is_steady, 0
        self._last: CachedPlan | None = None
        self._streak = 0
        self.repeated = OrderedDict[tuple[Segment, Key], CachedPlan]()
        self._seen_once = OrderedDict[tuple[Segment, Key], CachedPlan]()  # the latest, even if it is full
        self._remembered = OrderedDict[int, bool]()  # by their hashes, since a mistake only lets a plan in early

    def find(self, segment: Segment, key: Key, make: Callable[[Segment, Key], Plan]) -> CachedPlan:
        if (cached := self.repeated.get(entry := (segment, key))) is not None:
            self.repeated.move_to_end(entry)
            return cached
        if (cached := self._seen_once.pop(entry, None)) is not None:
            cached.repeats = True
        else:
            cached = CachedPlan(make(segment, key), repeats=self._remembered.pop(hash(entry), False))
            if self._seen_once and len(self.repeated) + len(self._seen_once) >= MAX_PLANS:
                # Newcomers take turns in one place, so that they die young.
                self._remember(self._seen_once.popitem(last=not cached.repeats)[0])
        (self.repeated if cached.repeats else self._seen_once)[entry] = cached
        if len(self.repeated) > MAX_PLANS:
            self.repeated.popitem(last=False)
        return cached

    def _remember(self, entry: tuple[Segment, Key]) -> None:
        self._remembered[hash(entry)] = True
        if len(self._remembered) > _MAX_REMEMBERED:
            self._remembered.popitem(last=False)

    def graph(
        self, cached: CachedPlan, addresses: Addresses, device: Device, enqueue: Callable[[], None]
    ) -> Replay | None:
        """The plan's graph for these addresses, which is captured now if that is likely to pay."""
        self._last, self._streak = cached, self._streak + 1 if cached is self._last else 1
        if (replay := cached.graphs.get(addresses)) is not None:
            if addresses in cached.unreplayed:
                cached.unreplayed.remove(addresses)
                self._wasted_captures -= 1
            return replay
        cached.forget_moved()
        if cached.repeats and self._is_worth_capturing(cached) and (replay := device.capture(enqueue)):
            cached.graphs[addresses] = replay
            cached.unreplayed.append(addresses)
            self._wasted_captures += 1  # until it is replayed
        else:
            cached.failed_captures += cached.repeats and self._is_worth_capturing(cached)
            cached.direct_runs += cached.repeats
        return replay

    def _is_worth_capturing(self, cached: CachedPlan) -> bool:
        """Where repeats may be chance, each capture that has not paid makes the next wait for one more repeat."""
        plan = cached.plan
        if not (plan.steps or plan.uploads or plan.downloads):
            return False
        if len(cached.graphs) >= _MAX_GRAPHS or cached.failed_captures >= _MAX_FAILED_CAPTURES:
            return False
        patience = min(self._wasted_captures, _MOST_PATIENCE)
        return self._is_steady or self._streak >= _CONVINCING_STREAK or cached.direct_runs > patience

    def drop_graphs(self) -> None:
        for cached in self.repeated.values():
            cached.graphs, cached.unreplayed, cached.direct_runs = {}, [], 1
