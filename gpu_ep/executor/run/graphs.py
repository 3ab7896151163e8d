"""Replays plans as captured graphs, in which the launches that a new shape or address changes are patched.

A library's nodes cannot be patched, so a graph is kept for each set of sizes and addresses that its calls have. Where
buckets keep such sets few, each is captured at once; any other only if it soon comes again. A plan's first run launches
directly, since many plans have no second.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cpu_ep.dtypes import Array

from ...device.protocol import Device, Graph
from ..memory.workspace import Generation
from ..plan.plan import Instance, Plan
from ..plan.table import Stretch
from .launching import Launcher

MAX_GRAPHS = 128  # the least recently used goes first
_SOON = 16  # direct runs
_MOST_FAILED_CAPTURES = 3

# After the plan: the workspace, if the stretch has library calls; the stretch's identity; and those calls' inputs.
Key = tuple[Plan, Generation | None, int, bytes]


@dataclass(slots=True)
class _Captured:
    graph: Graph
    nodes: Array  # for each of its launches
    words: Array  # what the table held when it was captured or last patched
    prepared: object  # the libraries' plans, which must outlive it


class _Run:
    """One run of a plan, with its table filled in."""

    def __init__(self, device: Device, plan: Plan, instance: Instance, generation: Generation, bases: Sequence[int]):
        self.device, self.plan, self.generation, self._problems = device, plan, generation, instance.problems
        self.vector = plan.table.vector(bases, instance.sizes)
        self.words = plan.table.fill(self.vector)
        self._launcher: Launcher | None = None

    @property
    def launcher(self) -> Launcher:
        self._launcher = self._launcher or Launcher(self.device, self.plan.table, self._problems, self.vector)
        return self._launcher


class GraphCache:
    """The graphs of one stretch of GPU work."""

    def __init__(self) -> None:
        self._failed_captures, self._may_patch = 0, True
        self.clear()

    def clear(self) -> None:
        self._last: tuple[object, Graph] | None = None  # a run that one graph served, and which it still holds
        self.graphs = collections.OrderedDict[Key, _Captured]()
        self._launched = collections.deque[Key](maxlen=_SOON)

    def forget(self, plan: Plan) -> None:
        """Its slots have moved."""
        self._last = None
        self.graphs = collections.OrderedDict(item for item in self.graphs.items() if item[0][0] is not plan)

    def launch(
        self, device: Device, plan: Plan, instance: Instance, generation: Generation, bases: Sequence[int]
    ) -> int:
        """Enqueues all the plan's steps. Returns the number of graphs that it launched."""
        state = (plan, instance.sizes, bases, generation)
        if self._last and self._last[0] == state:
            self._last[1].launch()
            return 1
        self._last, run = None, _Run(device, plan, instance, generation, bases)
        if graph := self._ready_graph(run, plan.whole):
            graph.launch()
            self._last = state, graph
            return 1
        if plan.thirds is None or (graph := self._ready_graph(run, plan.thirds[1])) is None:
            run.launcher.launch(plan.whole)
            plan.has_run = True
            return 0
        run.launcher.launch(plan.thirds[0])
        graph.launch()
        run.launcher.launch(plan.thirds[2])
        return 1

    def prepare(
        self, device: Device, plan: Plan, instance: Instance, generation: Generation, bases: Sequence[int]
    ) -> None:
        """Captures the graph that will serve this shape and its neighbours, and launches nothing."""
        stretch, plan.has_run = plan.steady or plan.whole, True
        run = _Run(device, plan, instance, generation, bases)
        if (key := self._key(run, stretch)) not in self.graphs and len(self.graphs) < MAX_GRAPHS:
            self._capture(run, stretch, key)

    def _key(self, run: _Run, stretch: Stretch) -> Key:
        fixed = run.vector[stretch.inputs] if self._may_patch else run.vector
        return run.plan, run.generation if len(fixed) else None, id(stretch), fixed.tobytes()

    def _ready_graph(self, run: _Run, stretch: Stretch) -> Graph | None:
        key = self._key(run, stretch)
        if (captured := self.graphs.pop(key, None)) is not None:  # it stays out if the patching is interrupted
            if not _patch(captured, run, stretch):
                self._may_patch = False
                self.clear()
                return None
            self.graphs[key] = captured
            return captured.graph
        is_due = stretch is run.plan.steady and run.plan.has_run and self._may_patch and len(self.graphs) < MAX_GRAPHS
        if is_due or key in self._launched:
            return self._capture(run, stretch, key)
        self._launched.append(key)
        return None

    def _capture(self, run: _Run, stretch: Stretch, key: Key) -> Graph | None:
        if self._failed_captures >= _MOST_FAILED_CAPTURES:
            return None
        device, launcher, nodes = run.device, run.launcher, list[int]()

        def launch_and_note(heads: Sequence[Sequence[int]]) -> None:
            for head in heads:
                device.launch([head])
                nodes.append(device.captured_node())

        if (graph := device.capture(lambda: launcher.launch(stretch, launch_and_note))) is None:
            self._failed_captures += 1
            return None
        self._failed_captures = 0
        for stale in [each for each in self.graphs if each[1] and each[1].has_ended]:
            del self.graphs[stale]
        self.graphs[key] = _Captured(graph, np.array(nodes, np.int64), run.words, launcher.prepared)
        if len(self.graphs) > MAX_GRAPHS:
            self.graphs.popitem(last=False)
        return graph


def _patch(captured: _Captured, run: _Run, stretch: Stretch) -> bool:
    """False if the driver refuses."""
    table, rows = run.plan.table, slice(stretch.launches.start, stretch.launches.stop)
    if not stretch.launches:
        return True
    (changed,) = table.differing(run.words, captured.words)[rows].nonzero()
    captured.words = run.words
    return not len(changed) or captured.graph.patch(captured.nodes[changed].tolist(), table.heads[rows][changed])
