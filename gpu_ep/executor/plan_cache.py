"""One segment's plans, by key.

Most shapes never come again. A plan is therefore kept only from its second run on: shapes that come once neither
push out those that repeat, nor leave objects behind for the garbage collector to walk.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from ..device.protocol import Replay
from ..plan.templates import Templates
from .planner import Key, Plan
from .stats import RunStats

MAX_PLANS = 256  # the least recently used goes first
_MAX_REMEMBERED_KEYS = 1024


@dataclass(slots=True)
class CachedPlan:
    plan: Plan
    repeats: bool = False
    counts: RunStats | None = None  # what enqueueing it last did
    replay: Replay | None = None
    failed_captures: int = 0


class PlanCache:
    def __init__(self) -> None:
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

    def drop_graphs(self) -> None:
        for cached in self.repeated.values():
            cached.replay = None
