"""One random graph, and the runs of it that must agree."""

import numpy as np

from tests.support.backends import open_session

from . import basic, layers
from .maker import LONGEST, SYMBOLS, Maker, Unfit


class Trial:
    def __init__(self, seed):
        m = self._maker = Maker(seed)
        pieces = m.choose(2, 4, 6, 10)
        while pieces > 0 or not m.values:
            pieces -= self._try(m.random.choice(m.choose(basic.PIECES, basic.PIECES, layers.PIECES)))
        read = {name for node in m.g.nodes for name in node.input}
        self.outputs = [x for x in m.values if x.name not in read or m.chance(0.1)] or m.values[-1:]
        self.model = m.g.model(*[x.name for x in self.outputs])
        sizes = [{symbol: m.choose(0, 1, 1, 2, 3, 4, 5, LONGEST) for symbol in SYMBOLS} for _ in range(2)]
        # A shape's first run launches directly, its second captures, and its third replays. Values always change.
        self.feeds = [m.feeds(sizes[which]) for which in (0, 1, 0, 0, 1)]

    def _try(self, piece):
        m = self._maker
        parts = (m.g.nodes, m.g.inputs, m.inputs, m.values)
        lengths = list(map(len, parts))
        try:
            piece(m)
        except Unfit:
            for part, length in zip(parts, lengths):
                del part[length:]
            return False
        return True

    def reference(self):
        session = open_session(self.model, "cpu", optimize=False)
        return [session.run(None, feeds) for feeds in self.feeds]

    def forced_placement(self):
        """Some nodes and operators to keep on the CPU. An If itself runs nowhere."""
        nodes = self._maker.random.choices([node for node in self._maker.g.nodes if node.op_type != "If"], k=2)
        return [nodes[0].name, nodes[1].op_type]

    def compare(self, got, want, what):
        for output, ours, theirs in zip(self.outputs, got, want, strict=True):
            label = f"{what}: output '{output.name}'"
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{label} has another shape or type"
            difference = np.abs(ours.astype(float) - theirs.astype(float)).max(initial=0)
            assert difference <= 2 * output.error, f"{label} is off by {difference:g}, not {2 * output.error:g} at most"

    def check(self, backend):
        """Optimised against unoptimised. On a device, also a forced placement, and a replay against the first run."""
        wanted = self.reference()
        for cpu in [()] if backend == "cpu" else [(), self.forced_placement()]:
            session, what = open_session(self.model, backend, cpu=cpu), f"{backend}, keeping {cpu} on the CPU"
            results = [session.run(None, feeds) for feeds in self.feeds]
            for got, want in zip(results, wanted):
                self.compare(got, want, what)
            for first, again in zip(results[0], session.run(None, self.feeds[0])):
                np.testing.assert_array_equal(again, first, f"{what}: a replay differs from the first run")
            assert cpu or backend == "cpu" or not session.last_run.cpu_nodes, f"{what}: nodes ran on the CPU"
