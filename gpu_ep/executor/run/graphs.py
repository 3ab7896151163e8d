"""Replays plans as captured graphs, in which the launches that a new shape or address changes are patched.

A library's nodes cannot be patched, so a graph is kept for each set of sizes and addresses that its calls have. Where
buckets keep such sets few, each is captured at once, and any other when it comes again. A plan's first run launches
directly, since many plans have no second.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cpu_ep.dtypes import Array

from ...device.protocol import Device, Graph, Head
from ...lowering.steps import Bases
from ..memory.workspace import Generation
from ..plan.plan import Instance, Plan, Split
from .launching import PlanRun

MAX_GRAPHS = 128  # the least recently used goes first
_REMEMBERED, _SOON = 256, 16  # misses, within which a key must come again: while there is room, and after that
_MOST_FAILED_CAPTURES = 3

# After the plan: the workspace, if the graph has library calls; the split's identity; and those calls' inputs.
Key = tuple[Plan, Generation | None, int, bytes]


@dataclass(slots=True)
class _Captured:
    graph: Graph
    nodes: Array  # for each of its launches
    words: Array  # what the table held when it was captured or last patched
    prepared: object  # the libraries' plans, which must outlive it


class GraphCache:
    """The graphs of one stretch of GPU work."""

    def __init__(self) -> None:
        self._failed_captures, self._may_patch, self._misses = 0, True, 0
        self.clear()

    def clear(self) -> None:
        self._last: tuple[object, Graph, object] | None = None  # a run that one graph served, which it still holds
        self._before: object = None  # the last run, however it was launched
        self.graphs = OrderedDict[Key, _Captured]()
        self._missed = OrderedDict[int, int]()  # when, by the keys' hashes: a collision only captures a graph early

    def forget(self, plan: Plan) -> None:
        """Its slots have moved, so its graphs would only take up room."""
        self._last = None
        self.graphs = OrderedDict(item for item in self.graphs.items() if item[0][0] is not plan)

    def launch(
        self, device: Device, plan: Plan, instance: Instance, generation: Generation, bases: Bases, skipped: int
    ) -> int:
        """Enqueues the plan's steps, less its prologue if that is `skipped`. Returns the number of graphs launched."""
        state, splits = (plan, instance.sizes, bases, generation), plan.body_splits if skipped else plan.splits
        if self._last and self._last[0] == state and self._last[2] is splits:
            self._last[1].launch()
            return 1
        is_repeat, self._before = bool(skipped) and self._before == state, state
        self._last, run = None, PlanRun(device, plan, instance, bases)
        for split in splits:
            if graph := self._ready_graph(run, split, self._key(run, split, generation), is_repeat):
                run.launch(split.before)
                graph.launch()
                run.launch(split.after)
                self._last = (state, graph, splits) if split is splits[0] else None
                return 1
        run.launch(splits[0].middle)
        plan.has_run = True
        return 0

    def prepare(self, device: Device, plan: Plan, instance: Instance, generation: Generation, bases: Bases) -> None:
        """Captures the graphs that will serve this shape and the most others, and launches nothing."""
        run, plan.has_run = PlanRun(device, plan, instance, bases), True
        for split in (*plan.splits[-1:], *plan.body_splits[-1:]):
            if (key := self._key(run, split, generation)) not in self.graphs and self._has_room():
                self._capture(run, split, key)

    def _key(self, run: PlanRun, split: Split, generation: Generation) -> Key:
        fixed = run.vector[split.middle.inputs] if self._may_patch else run.vector
        return run.plan, generation if len(fixed) else None, id(split), fixed.tobytes()

    def _has_room(self) -> bool:
        for stale in [key for key in self.graphs if key[1] and key[1].has_ended]:
            del self.graphs[stale]
        return len(self.graphs) < MAX_GRAPHS

    def _ready_graph(self, run: PlanRun, split: Split, key: Key, is_repeat: bool) -> Graph | None:
        if (captured := self.graphs.pop(key, None)) is None:  # it stays out if the patching is interrupted
            return self._capture(run, split, key) if is_repeat or self._is_worth_capturing(split, key) else None
        if not _patch(captured, run, split.middle.launches):
            self._may_patch = False
            self.clear()
            return None
        self.graphs[key] = captured
        return captured.graph

    def _is_worth_capturing(self, split: Split, key: Key) -> bool:
        self._misses += 1
        earlier = self._missed.pop(name := hash(key), None)
        self._missed[name] = self._misses
        if len(self._missed) > _REMEMBERED:
            self._missed.popitem(last=False)
        if earlier is None:
            return split.is_steady and key[0].has_run and self._may_patch and self._has_room()
        return self._has_room() or self._misses - earlier <= _SOON

    def _capture(self, run: PlanRun, split: Split, key: Key) -> Graph | None:
        if self._failed_captures >= _MOST_FAILED_CAPTURES:
            return None
        device, prepared, nodes = run.device, run.prepare(split.middle), list[int]()  # asking may ruin a capture

        def launch_and_note(heads: Sequence[Head]) -> None:
            for head in heads:
                device.launch([head])
                nodes.append(device.captured_node())

        if (graph := device.capture(lambda: run.launch(split.middle, launch_and_note))) is None:
            self._failed_captures += 1
            return None
        self._failed_captures = 0
        self.graphs[key] = _Captured(graph, np.array(nodes, np.int64), run.words, prepared)
        if len(self.graphs) > MAX_GRAPHS:
            self.graphs.popitem(last=False)
        return graph


def _patch(captured: _Captured, run: PlanRun, launches: slice) -> bool:
    """False if the driver refuses."""
    if not len(captured.nodes):
        return True
    table = run.plan.table
    (changed,) = table.differing(run.words, captured.words)[launches].nonzero()
    captured.words = run.words
    return not len(changed) or captured.graph.patch(captured.nodes[changed].tolist(), table.heads[launches][changed])
