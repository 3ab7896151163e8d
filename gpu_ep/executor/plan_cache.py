"""One segment's plans, by key.

Most shapes never come again. A plan is therefore kept only from its second run on: shapes that come once neither
push out those that repeat, nor leave objects behind for the garbage collector to walk.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..device.protocol import Device, Replay
from ..plan.templates import Templates
from .planner import Key, Plan
from .stats import RunStats

MAX_PLANS = 256  # the least recently used goes first
_MAX_REMEMBERED_KEYS = 1024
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
    unreplayed: set[Addresses] = field(default_factory=set)  # graphs that have run only once
    direct_runs: int = 1  # since the graphs were last dropped; its first run comes before it is kept
    failed_captures: int = 0
    offered: deque[Addresses] | None = None  # the caller's latest

    def forget_moved(self) -> None:
        if moved := [addresses for addresses in self.graphs if addresses[0]() is None]:
            for addresses in moved:
                self.unreplayed.discard(addresses)
                del self.graphs[addresses]
            self.direct_runs = 1

    def suits_a_graph(self, addresses: Addresses) -> bool:
        """A caller's addresses get a graph of their own if they have come before, and there are few such graphs."""
        if addresses in self.graphs:
            return True
        self.forget_moved()
        offered = self.offered = self.offered or deque(maxlen=_MOST_GRAPHS_IN_PLACE)
        seen = addresses[1:] in offered
        offered.append(addresses[1:])
        return seen and len(self.graphs) < _MOST_GRAPHS_IN_PLACE


class PlanCache:
    def __init__(self, is_steady: bool) -> None:
        """Unless it `is_steady`, the segment's sizes may depend on data, and a repeat may be mere chance."""
        self._is_steady, self._wasted_captures = is_steady, 0
        self._last: CachedPlan | None = None
        self._streak = 0
        self.repeated: OrderedDict[Key, CachedPlan] = OrderedDict()
        self._seen_once: OrderedDict[Key, None] = OrderedDict()
        self._latest: dict[Key, CachedPlan] = {}  # of those seen once, since a repeat often follows at once
        self._templates = Templates()

    def find(self, key: Key, make: Callable[[Key, Templates], Plan]) -> CachedPlan:
        if (cached := self.repeated.get(key)) is not None:
            self.repeated.move_to_end(key)
            return cached
        cached, self._latest = self._latest.get(key), {}
        if cached is None:
            self._templates.age()
            cached = CachedPlan(make(key, self._templates))
        if key in self._seen_once:
            del self._seen_once[key]
            cached.repeats, self.repeated[key] = True, cached
            if len(self.repeated) > MAX_PLANS:
                self.repeated.popitem(last=False)
        else:
            self._seen_once[key], self._latest = None, {key: cached}
            if len(self._seen_once) > _MAX_REMEMBERED_KEYS:
                self._seen_once.popitem(last=False)
        return cached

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
            cached.unreplayed.add(addresses)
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
            cached.graphs, cached.unreplayed, cached.direct_runs = {}, set(), 1
