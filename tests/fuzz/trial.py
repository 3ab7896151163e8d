"""One random graph, and the runs of it that must agree."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from cpu_ep.registry import import_families
from gpu_ep import OrtValue
from partitioner.graph.stages import unobserved
from partitioner.loading.load import load
from partitioner.saving import save
from tests.support.backends import open_session
from tests.support.builder import element_type
from tests.support.fresh_plans import checking_plans

from .maker import Maker, Unfit

# A module with PIECES is drawn as often as its WEIGHT says.
_FAMILIES = [each.PIECES for each in import_families(__package__) for _ in range(getattr(each, "WEIGHT", 0))]


def _objection(model, results):
    """That of onnx's checker, once the outputs have the types and ranks that it demands."""
    proto = onnx.load_from_string(model)
    for port, y in zip(proto.graph.output, results):
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type(y.dtype), [None] * y.ndim))
    try:
        return onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        return str(error)


class Trial:
    def __init__(self, seed):
        m = self._maker = Maker(seed)
        pieces = m.choose(1, 2, 4, 6, 8)
        while pieces > 0 or not m.values:
            pieces -= self._try(m.random.choice(m.random.choice(_FAMILIES)))
        read = {name for node in m.g.nodes for name in node.input}
        self.outputs = [x for x in m.values if x.name not in read or m.chance(0.1)] or m.values[-1:]
        for unusual in (m.inputs, m.constants, self.outputs):
            self.outputs += m.random.sample(unusual, bool(unusual) and m.chance(0.05))
        overridable = m.random.sample(m.constants, bool(m.constants) and m.chance(0.1))
        for x in overridable:
            m.g.input(x.name, x.shape, x.dtype)
        proto, declared = m.g.proto(*[x.name for x in self.outputs]), {each.name: each for each in m.g.inputs}
        for port in proto.graph.output:
            port.CopyFrom(declared.get(port.name, port))
        self.model, self._is_saved = proto.SerializeToString(), m.chance(0.2)
        sizes = [m.sizes() for _ in range(6)]
        # A plan's first run launches directly, its second captures, and later ones patch. Values always change.
        self.feeds = [m.feeds(sizes[which]) for which in (0, 1, 0, 2, 3, 0, 4, 5, 1)]
        self.feeds[1] |= {x.name: m.array(x.shape, x.dtype, bound=x.bound) for x in overridable}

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
        results = [session.run(None, feeds) for feeds in self.feeds]
        for port, array in (pair for each in results for pair in zip(session.get_outputs(), each)):
            fits = (said == size or not isinstance(said, int) for said, size in zip(port.shape, array.shape))
            assert len(port.shape) in (0, array.ndim) and all(fits), f"'{port.name}' is not {port.shape}, as inferred"
        return results

    def saved(self):
        """The model as `gpu-ep optimize` writes it."""
        model, signature = load(self.model, {}, for_saving=True)
        save.optimize(model, save.TARGETS["cuda"], unobserved)
        save.restore_interface(model, signature)
        with tempfile.TemporaryDirectory() as folder:
            save.save(model, str(path := Path(folder, "model.onnx")))
            return path.read_bytes()

    def forced_placement(self):
        """Some nodes and operators to keep on the CPU. An If itself runs nowhere."""
        nodes = self._maker.random.choices([node for node in self._maker.g.nodes if node.op_type != "If"], k=2)
        return [nodes[0].name, nodes[1].op_type]

    def compare(self, got, want, what, part=slice(None)):
        for output, ours, theirs in zip(self.outputs[part], got, want[part], strict=True):
            label = f"{what}: output '{output.name}'"
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{label} has another shape or type"
            difference = np.abs(ours.astype(float) - theirs.astype(float)).max(initial=0)
            assert difference <= 2 * output.error, f"{label} is off by {difference:g}, not {2 * output.error:g} at most"

    def check_bound(self, session, backend, wanted):
        """Every other output, with all data on the device. None is read until all the runs have ended."""
        names = [x.name for x in self.outputs[::2]]
        bound = [{name: OrtValue.ortvalue_from_numpy(x, backend) for name, x in each.items()} for each in self.feeds]
        for got, want in zip([session.run_with_ort_values(names, feeds) for feeds in bound], wanted):
            self.compare([x.numpy() for x in got], want, f"{backend}, bound", slice(None, None, 2))

    def check(self, backend):
        """Optimised, and at times saved, against unoptimised. On a device, also forced, patched and bound."""
        with checking_plans():
            self._check(backend, self.reference())

    def _check(self, backend, wanted):
        if backend == "cpu" and self._is_saved:
            session = open_session(saved := self.saved(), backend, optimize=False)
            assert _objection(self.model, wanted[0]) or not (said := _objection(saved, wanted[0])), said
            for feeds, want in zip(self.feeds[:2], wanted):
                self.compare(session.run(None, feeds), want, "saved")
        for cpu in [()] if backend == "cpu" else [(), self.forced_placement()]:
            session, what = open_session(self.model, backend, cpu=cpu), f"{backend}, keeping {cpu} on the CPU"
            results = [session.run(None, feeds) for feeds in self.feeds]
            for got, want in zip(results, wanted):
                self.compare(got, want, what)
            for first, again in zip(results[0], session.run(None, self.feeds[0])):
                np.testing.assert_array_equal(again, first, f"{what}: a replay differs from the first run")
            if backend != "cpu" and not cpu:
                for last, alone in zip(results[-2], open_session(self.model, backend).run(None, self.feeds[-2])):
                    np.testing.assert_array_equal(last, alone, f"{what}: a result depends on the shapes before it")
            assert cpu or backend == "cpu" or not session.last_run.cpu_nodes, f"{what}: nodes ran on the CPU"
            if backend != "cpu":
                self.check_bound(session, backend, wanted)
