import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import onnx
import pytest

from gpu_ep.cli.main import main
from gpu_ep.cli.peer import open_equal_peer
from tests.support.builder import Graph
from tests.support.networks import encoder, sentences
from tests.support.oracle import assert_close, run_onnxruntime


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds model.onnx; returns its status and both streams."""
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(encoder())
    return lambda command: (main(command.split()), *capsys.readouterr())


def test_run_reads_and_writes_npz(cli, backend):
    np.savez("in.npz", **sentences(2, 5))
    status, out, _ = cli(f"run model.onnx --device {backend} --inputs in.npz -o out.npz")
    assert status == 0
    assert_close(list(np.load("out.npz").values()), run_onnxruntime(encoder(), sentences(2, 5)))
    assert "[2, 5, 32]" in out
    assert ("1 upload (160 bytes)" in out) == (backend != "cpu")
    assert "not a GPU's times" in out or backend == "cuda"


def test_run_makes_valid_random_inputs(cli):
    status, out, _ = cli("run model.onnx --device emulated --dim batch=3 --json")
    result = json.loads(out)
    assert (status, result["outputs"][0]["shape"]) == (0, [3, 16, 32])
    assert (result["last_run"]["graph_launches"], result["last_run"]["cpu_nodes"]) == (1, 0)


def test_random_inputs_give_a_decoder_an_empty_past(cli):
    g = Graph()
    tokens = g.Unsqueeze(g.Cast(g.input("ids", ["b", "new"], "int64"), to=1), [1, 3])
    keys = g.Concat(g.input("cache", ["b", 1, "old", 1]), tokens, axis=2)
    Path("decoder.onnx").write_bytes(g.model(g.Mul(g.Flatten(keys), g.input("mask", ["b", "total"]))))
    assert json.loads(cli("run decoder.onnx --device cpu --json")[1])["outputs"][0]["shape"] == [1, 16]


def test_bench_covers_each_size_beside_onnxruntime(cli):
    ours, theirs = json.loads(cli("bench model.onnx --device emulated --batch 1,2 --length 9,4 --runs 2 --json")[1])[
        "runtimes"
    ]
    assert theirs["name"].startswith("onnxruntime")
    for runtime in (ours, theirs):
        assert [(row["batch"], row["length"]) for row in runtime["rows"]] == [(1, 4), (1, 9), (2, 4), (2, 9)]
        assert all(0 < row["p50_ms"] <= row["p99_ms"] and row["new_shape_ms"] > 0 for row in runtime["rows"])
        assert not runtime["real_gpu"]
    assert {(row["uploads"], row["launches"], row["peak_device_bytes"] > 0) for row in ours["rows"]} == {(1, 17, True)}


def test_bench_times_mixed_traffic_and_names_the_cause_of_each_further_plan(cli):
    command = "bench model.onnx --device emulated --batch 2 --length 9 --runs 12"
    ours, theirs = (each["mixed"] for each in json.loads(cli(f"{command} --json")[1])["runtimes"])
    assert ours["runs"] == theirs["runs"] == 12 and ours["mean_ms"] > 0 < theirs["mean_ms"]
    assert len(ours["conditions"]) == ours["plans_made"] - 1 > 0
    out = cli(command)[1]
    assert all(f"{each['node']} needed {each['text']} ({each['source']})" in out for each in ours["conditions"])
    assert any(each["node"].startswith("node '") and each["text"] == "ids.shape[0] != 1" for each in ours["conditions"])


@pytest.mark.parametrize("precision", ["tf32", "float16"])
def test_bench_never_compares_unequal_precisions(precision, cli):
    said = json.loads(cli(f"bench model.onnx --device emulated --precision {precision} --batch 1 --runs 1 --json")[1])
    assert [each["name"] for each in said["runtimes"]] == ["gpu-ep"]
    assert "it would compute in float32" in said["note"]


@pytest.mark.parametrize(("precision", "use_tf32"), [("float32", 0), ("tf32", 1)])
def test_onnxruntime_on_a_gpu_is_given_our_precision(precision, use_tf32, monkeypatch):
    peer = mock.MagicMock(__version__="1")
    peer.get_available_providers.return_value = ["CUDAExecutionProvider"]
    monkeypatch.setitem(sys.modules, "onnxruntime", peer)
    open_equal_peer("model.onnx", True, precision)
    assert peer.InferenceSession.call_args.kwargs["providers"][0] == ("CUDAExecutionProvider", {"use_tf32": use_tf32})


def test_bench_labels_its_times_and_needs_no_peer(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    np.savez("in.npz", **sentences(1, 3))
    status, out, _ = cli("bench model.onnx --device emulated --inputs in.npz --runs 1")
    assert status == 0
    assert all(text in out for text in ("not GPU times", "onnxruntime is not installed", "1 up, 1 down, 0 interior"))


def test_explain_shows_fusions_made_and_declined(cli):
    assert "fused: attention" in cli("explain model.onnx")[1]
    assert "Declined attention" in cli("explain model.onnx --cpu Softmax")[1]


def test_explain_lists_the_copies_that_run_makes(cli, device):
    report = json.loads(cli("explain model.onnx --cpu Softmax --json")[1])
    stats = json.loads(cli(f"run model.onnx --cpu Softmax --device {device} --json")[1])["last_run"]
    assert [copy["direction"] for copy in report["copies"]] == ["to_cpu", "to_gpu"] * 2
    assert stats["interior_copies"] == 4
    assert all(node["device"] in ("gpu", "cpu") and node["name"] and node["reason"] for node in report["nodes"])
    assert report["feeds"] == ["ids", "mask"]


def test_explain_gives_a_cause_and_a_remedy(cli):
    _, out, _ = cli("explain model.onnx --cpu Softmax")
    assert "arithmetic on shapes and small constants" in out
    assert out.count("remedy: drop --cpu Softmax") == out.count("cause: ") == 4


def test_max_copies(cli):
    assert cli("explain model.onnx --max-copies 0")[0] == 0
    status, _, err = cli("explain model.onnx --max-copies 3 --cpu Softmax")
    assert (status, err) == (1, "gpu-ep: error: the model has 4 interior copies; --max-copies allows 3\n")
    status, _, err = cli("explain model.onnx --max-copies 3 --cpu Softmax --html page.html")  # which lists none
    assert (status, err.count("' to the CPU"), err.count("' to the GPU")) == (1, 2, 2)


def test_names_from_the_model_stay_text(cli):
    g = Graph()
    Path("odd.onnx").write_bytes(g.model(g.Neg(g.input("x", [1]), name="[red]\x1b[2J")))
    _, out, _ = cli("explain odd.onnx")
    assert "\x1b" not in out
    assert "[red]" in out


def test_a_hub_model_comes_with_its_external_data(cli, monkeypatch):
    asked = []
    Path("onnx").mkdir()
    onnx.save(onnx.load("model.onnx"), "onnx/m.onnx", save_as_external_data=True, location="m.data")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *what: asked.append(what) or what[1])
    assert cli("explain hf:owner/repo/onnx/m.onnx")[0] == 0
    assert asked == [("owner/repo", "onnx/m.onnx"), ("owner/repo", "onnx/m.data")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.onnx --device cpu", "absent.onnx"),
        ("explain wrong.npz", "expected an ONNX model"),
        ("explain hf:owner", "expected hf:OWNER/REPO/FILE"),
        ("explain model.onnx --dim bach=2", "'bach'; expected 'batch', 'length'"),
        ("explain model.onnx --cpu Softmux", "Softmux"),
        ("run model.onnx --device emulated --inputs absent.npz", "absent.npz"),
        ("run model.onnx --device emulated --inputs model.onnx", "expected an .npz file"),
        ("run model.onnx --device cpu --inputs damaged.npz", "cannot load 'damaged.npz'"),
        ("run model.onnx --device emulated --inputs wrong.npz", "'mask' has type float64; expected int64"),
        ("run model.onnx --device emulated --dim length=600", "see --dim"),
        ("run model.onnx --device cpu -o absent/out.npz", "cannot write 'absent/out.npz'"),
        ("run model.onnx --device cpu -o model.onnx", "being read"),
        ("explain model.onnx --html model.onnx", "being read"),
    ],
)
def test_an_error_is_one_line(cli, command, message):
    np.savez("wrong.npz", ids=[[1]], mask=[[1.0]])
    np.savez_compressed("damaged.npz", ids=np.arange(99))
    with open("damaged.npz", "r+b") as file:
        file.seek(57)  # where the stream starts
        file.write(b"\xff" * 8)
    status, out, err = cli(command)
    assert (status, out, err.count("gpu-ep: error: ")) == (1, "", 1)
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("command", ["", "run", "run model.onnx --dim batch", "explain model.onnx --device cpu"])
def test_wrong_usage(cli, command):
    with pytest.raises(SystemExit, match="2"):
        cli(command)


def test_without_cupy_it_runs_on_the_cpu_and_says_why(cli):
    program = "import sys; sys.modules['cupy'] = None; import gpu_ep.__main__"
    done = subprocess.run([sys.executable, "-c", program, "run", "model.onnx"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    assert "CuPy is not installed" in done.stderr
    assert "Ran on the CPU provider" in done.stdout


def test_run_saves_narrow_types_as_numbers(cli):
    g = Graph(21)
    x = g.input("x", [2])
    Path("narrow.onnx").write_bytes(g.model(*(g.Cast(x, to=to) for to in (16, 19, 22))))
    np.savez("in.npz", x=np.float32([3, -2]))
    assert cli("run narrow.onnx --device cpu --inputs in.npz -o out.npz")[0] == 0
    assert [each.tolist() for each in np.load("out.npz").values()] == [[3, -2]] * 3
