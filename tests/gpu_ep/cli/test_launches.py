"""The launches that `gpu-ep explain` counts, against those of real runs."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from gpu_ep.cli.main import main
from gpu_ep.diagnostics import launches as counting
from gpu_ep.executor.plan.planner import Planner
from tests.cases.case import normal
from tests.support import control_flow
from tests.support.backends import open_session
from tests.support.builder import Graph
from tests.support.networks import detector, encoder, residual_network
from tests.support.processes import ROOT


@pytest.fixture
def cli(tmp_path, capsys):
    def command(name, model, *flags):
        (path := tmp_path / "model.onnx").write_bytes(model)
        assert main([name, str(path), *flags]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else out

    return command


def positions():
    """A table that only the length decides, and a Transpose that has to be copied."""
    g = Graph()
    x = g.input("x", ["batch", "length", 8])
    table = g.Softmax(g.Cast(g.Range(0, g.Gather(g.Shape(x), 1), 1), to=1))
    return g.model(g.Transpose(g.Add(x, g.Unsqueeze(table, [1]), name="add"), perm=[0, 2, 1]))


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (encoder, ""),
        (encoder, "--dim batch=3 --dim length=5"),
        (encoder, "--cpu Softmax"),
        (encoder, "--precision float16"),
        (residual_network, ""),
        (detector, ""),
        (positions, ""),
        (lambda: control_flow.build(control_flow.squeeze_if), ""),
        (lambda: control_flow.build(control_flow.if_on_a_feed), ""),
    ],
)
def test_the_count_is_that_of_a_repeated_run(cli, model, flags):
    counted = cli("explain", model(), "--json", *flags.split())["launches"]
    stats = cli("run", model(), "--json", "--device", "emulated", *flags.split())["last_run"]
    assert counted["total"]["launches"] == stats["launches"] > 0
    for key, total in counted["total"].items():
        assert sum(each[key] for each in counted["by_operator"].values()) == total


def test_copies_and_the_prologue_are_counted_apart(cli):
    counted, session = cli("explain", positions(), "--json")["launches"], open_session(positions(), "emulated")
    total, ran = counted["total"], []
    for _ in range(2):
        session.run(None, {"x": normal(1, 16, 8)})
        ran.append(session.last_run.launches)
    assert ran == [total["launches"] + total["skipped"], total["launches"]]
    assert counted["assumed_dims"] == {"batch": 1, "length": 16}
    x_bytes = 16 * 8 * 4
    assert (total["copies"], total["copy_bytes"]) == (1, 2 * x_bytes)
    assert counted["by_operator"]["Add"]["bytes"] == 2 * x_bytes + 16 * 4
    assert (counted["by_operator"]["Softmax"]["launches"], counted["by_operator"]["Softmax"]["skipped"]) == (0, 1)
    text = cli("explain", positions())
    assert "2 launches in a repeated run, with 2.1 kB of operands; 1 pure copy among them, with 1 kB" in text
    assert "--dim batch=1 --dim length=16" in text and "Skipped when the shapes repeat" in text


def test_one_branch_is_counted_and_the_other_named(cli):
    model = control_flow.build(control_flow.if_on_data)
    counted, session = cli("explain", model, "--json")["launches"], open_session(model, "emulated")
    session.run(None, {"x": -np.ones((1, 8), np.float32)})
    assert counted["total"]["launches"] == session.last_run.launches
    (condition,), (other,) = counted["assumed_true"], counted["left_out"]
    assert other["reason"] == f"they run only if '{condition}' is false"


def test_a_size_that_is_read_back_is_assumed_and_said(cli):
    g = Graph()
    x = g.input("x", [40])
    model = g.model(g.Softmax(g.Compress(x, g.Greater(x, 0.0))))
    counted, session = cli("explain", model, "--json")["launches"], open_session(model, "emulated")
    (size,) = counted["assumed_read_backs"].values()
    session.run(None, {"x": np.float32(np.arange(40) < size)})
    assert counted["total"]["launches"] == session.last_run.launches
    assert "only a run can tell these sizes" in cli("explain", model)


def test_what_follows_from_the_values_of_an_input_is_left_out(cli):
    g = Graph()
    x = g.Softmax(g.input("x", [4, 6]))
    model = g.model(g.Neg(g.Reshape(x, g.input("to", [2], "int64"), name="reshape"), name="neg"), x)
    counted = cli("explain", model, "--json")["launches"]
    assert list(counted["by_operator"]) == ["Softmax"]
    assert counted["left_out"] == [{"nodes": ["reshape", "neg"], "reason": "their sizes depend on the data in 'to'"}]


def test_a_loop_is_counted_once_and_so_is_what_follows_it(cli):
    g = Graph()
    body = lambda b, i, going, h: (going, b.LogSoftmax(h))  # noqa: E731
    looped = g.loop(5, control_flow.ALWAYS, body, name="loop", h=(g.input("x", ["n", 8]), "float32"))
    counted = cli("explain", model := g.model(g.Softmax(looped)), "--json")["launches"]
    assert [counted["by_operator"][op]["launches"] for op in ("LogSoftmax", "Softmax")] == [1, 1]
    assert (counted["loops"], counted["left_out"]) == (["loop"], [])
    assert "all iterations but the first of 'loop'" in cli("explain", model)


@pytest.mark.parametrize("function", control_flow.MODELS)
def test_no_control_flow_makes_the_count_fail(cli, function):
    counted = cli("explain", control_flow.build(function), "--json")["launches"]
    assert counted["error"] is None and not any("fails" in each["reason"] for each in counted["left_out"])


def test_sizes_that_the_model_refuses_leave_the_rest(cli):
    g = Graph()
    x = g.Softmax(g.input("x", ["batch", "length"]))
    model = g.model(g.Neg(g.Reshape(x, [-1, 5], name="fives")), x)
    text = cli("explain", model)
    assert "node 'fives' (Reshape) fails at these sizes" in text and "1 launch counted" in text
    assert "Left out" not in cli("explain", model, "--dim", "length=10")


@pytest.mark.parametrize(("owner", "name"), [(Planner, "plan"), (counting, "build_program")])
def test_a_failure_to_plan_leaves_the_report(cli, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *arguments: 1 / 0)
    text = cli("explain", encoder())
    assert "fused: attention" in text and "division by zero" in text and "0 interior copies" in text


def test_it_needs_no_device_and_no_compiler(tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(encoder())
    program = "import sys; sys.modules['cupy'] = None; import gpu_ep.__main__"
    variables = os.environ | {"CXX": "absent", "GPU_EP_CACHE_DIR": str(cache := tmp_path / "cache")}
    command = [sys.executable, "-c", program, "explain", model, "--json"]
    done = subprocess.run(command, capture_output=True, env=variables, cwd=ROOT, check=True)
    assert json.loads(done.stdout)["launches"]["total"]["launches"] and not cache.exists()
