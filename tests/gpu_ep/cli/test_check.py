"""`gpu-ep check`, on sound models and on faults that are planted in the GPU's kernels."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from gpu_ep.cli.main import main
from gpu_ep.diagnostics.check import search
from gpu_ep.lowering.formula import Formula
from gpu_ep.lowering.registry import LOWERINGS
from gpu_ep.ops.elementwise import elementwise
from tests.support.builder import Graph
from tests.support.networks import encoder


@pytest.fixture
def check(tmp_path, capsys):
    """Returns the JSON, having seen that the exit status agrees with it."""

    def run(model, flags="", **feeds):
        # The weights' file is named like one that the command writes.
        onnx.save(onnx.load_from_string(model), tmp_path / "m.onnx", save_as_external_data=True, location="probe.onnx")
        np.savez(tmp_path / "in.npz", **feeds)
        inputs = ["--inputs", str(tmp_path / "in.npz")] * bool(feeds)
        status = main(["check", str(tmp_path / "m.onnx"), "--device", "emulated", "--json", *inputs, *flags.split()])
        out, err = capsys.readouterr()
        assert out, err
        result = json.loads(out)
        assert status == (not result["ok"]) == (result["node"] is not None)
        return result

    return run


@pytest.fixture
def faulty_tanh(monkeypatch):
    faulty = replace(LOWERINGS.find("", "Tanh", 18), prepare=lambda node: elementwise.mapped(node, "sin(x0)"))
    monkeypatch.setitem(LOWERINGS._variants["", "Tanh"], 1, faulty)


@pytest.fixture
def faulty_chains(monkeypatch):
    sound = elementwise.links
    monkeypatch.setattr(elementwise, "links", lambda x: [*sound(x)[:-1], sound(x)[-1]._replace(formula=Formula("x0"))])


def chain(source=lambda g, x: x):
    g = Graph()
    x = source(g, g.Softmax(g.input("x", [4, 8]), name="first"))
    y = g.Neg(g.Tanh(g.Exp(x, name="exp"), name="tanh"), name="neg")
    return g.model(g.MatMul(y, np.eye(8, dtype=np.float32), name="last"))


def found(result, *keys):
    return tuple(result["node"][key] for key in ("name", "problem", *keys))


@pytest.mark.parametrize("flags", ["", "--against onnxruntime", "--precision float16", "--device cpu"])
def test_a_sound_model_passes(check, flags):
    result = check(encoder(), flags)
    assert result["ok"]
    assert result["compared"] > 10
    assert result["outputs"][0]["error"] < result["tolerance"]


@pytest.mark.parametrize("elements", [1, 1000])
def test_names_a_faulty_node_inside_a_fused_kernel(check, faulty_tanh, monkeypatch, elements):
    monkeypatch.setattr(search, "BATCH_ELEMENTS", elements)
    assert found(check(chain()), "op", "sources") == ("tanh", "diverges", "Tanh", [])
    assert check(chain(), "--tolerance 10")["ok"]


def test_names_the_sources_of_a_kernel_that_is_wrong_only_when_fused(check, faulty_chains):
    assert found(check(chain()), "sources") == ("neg", "diverges", ["exp", "tanh", "neg"])


def test_finds_a_fault_that_exposing_values_hides(check, faulty_chains, monkeypatch):
    monkeypatch.setattr(search.Search, "_is_inside", lambda *_: False)
    assert found(check(chain()), "sources") == ("exp", "diverges", ["exp", "tanh", "neg"])


def test_names_the_node_that_makes_a_nan_but_not_one_that_the_model_replaces(check):
    def replaced(g, x):
        root = g.Sqrt(g.Neg(x), name="harmless")
        return g.Where(g.IsNaN(root), x, root)

    assert check(chain(replaced))["ok"]
    assert found(check(chain(lambda g, x: g.Log(g.Neg(replaced(g, x)), name="log")))) == ("log", "nan")


def test_names_the_matmul_that_overflows_in_float16(check):
    g = Graph()
    y = g.MatMul(g.input("x", [2, 8]), np.full((8, 8), 300, np.float32), name="matmul")
    result = check(g.model(g.Softmax(y)), "--precision float16", x=np.full((2, 8), 300, np.float32))
    assert found(result, "error") == ("matmul", "diverges", None)


def test_names_where_rounding_has_built_up(check):
    g = Graph()
    y = g.MatMul(g.input("x", [2, 8]), np.eye(8, dtype=np.float32))
    model = g.model(g.Softmax(g.Sub(y, 9000.0, name="cancels")))
    result = check(model, "--precision float16", x=np.linspace(9000, 9020, 16, dtype=np.float32).reshape(2, 8))
    assert found(result) == ("cancels", "accumulates")


def test_random_numbers_raise_no_alarm_and_hide_no_fault(check, request):
    model = chain(lambda g, x: g.Add(x, g.RandomUniformLike(x)))
    result = check(model, "--against onnxruntime")
    assert (result["ok"], result["outputs"][0]["random"]) == (True, True)
    request.getfixturevalue("faulty_tanh")
    assert found(check(model)) == ("tanh", "diverges")


def test_a_loop_is_checked_as_one_node(check, faulty_tanh):
    def looped(g, x):
        body = Graph()
        _, going, carried = body.input("i", [], "int64"), body.input("going", [], bool), body.input("carried", [4, 8])
        step = body.Tanh(body.Add(carried, x, name="reads_outside"), name="inside")
        return g.Loop(2, None, x, body=body.proto(body.Identity(going, name="goes_on"), step).graph, name="loop")

    assert found(check(chain(looped))) == ("loop", "diverges")


@pytest.mark.parametrize("flags", ["--cpu Exp", "--against onnxruntime"])
def test_names_a_node_in_the_branch_that_is_taken(check, faulty_tanh, flags):
    g = Graph()
    x, flag = g.input("x", [4, 8]), g.input("flag", [], bool)

    def inner(b):  # each If here has values of the same names
        y = b.Neg(b.Neg(x, name="same"), name="again")
        return b.branch(flag, lambda c: c.Tanh(c.Add(y, 1.0), name="inside"), lambda c: c.Neg(y, name="inside"))

    y = g.branch(np.array(True), inner, lambda b: b.Neg(x, name="same"))
    model = g.model(g.branch(flag, lambda b: b.Neg(y, name="same"), lambda b: b.Exp(y, name="same")))
    assert check(model, flags, x=np.ones((4, 8), np.float32), flag=False)["ok"]
    assert found(check(model, flags, x=np.ones((4, 8), np.float32), flag=True)) == ("inside", "diverges")


def test_a_loop_that_never_runs_raises_no_alarm(check):
    g = Graph()
    y = g.Softmax(g.input("x", [4, 8]))
    rows = g.loop(g.input("trips", [], "int64"), None, lambda b, i, going: (going, b.Neg(y)))
    assert check(g.model(rows), x=np.ones((4, 8), np.float32), trips=0)["ok"]


def test_says_it_in_words(tmp_path, capsys, faulty_tanh):
    (tmp_path / "m.onnx").write_bytes(chain())
    assert main(["check", str(tmp_path / "m.onnx"), "--device", "emulated"]) == 1
    out, err = capsys.readouterr()
    assert "Node 'tanh' (Tanh) diverges from the CPU provider by" in out
    assert "at node 'tanh'" in err
