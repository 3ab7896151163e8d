"""Every example runs, and every code block of the README. Both are found here, so that a new one is covered too."""

import os
import re
import sys
import tomllib

import numpy as np
import pytest

from gpu_ep.device.cache import cache_folder
from tests.support.builder import Graph
from tests.support.processes import ROOT, python, run

FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
ONLINE = re.compile(r"hf:|hf_hub_download|pip install")
ON_CUDA = re.compile(r"gpu-ep doctor|--device cuda|import cupy")


def case(*values, text, name):
    needs = (pytest.mark.online, ONLINE), (pytest.mark.cuda, ON_CUDA)
    return pytest.param(*values, id=name, marks=[mark for mark, sign in needs if sign.search(text)])


EXAMPLES = [
    case(path, text=path.read_text(), name=path.stem)
    for path in sorted((ROOT / "examples").glob("[!_]*.py"))
    if path.stem != "ray_batch"
]
BLOCKS = [
    case(language, code, text=code, name=f"{number}-{language}")
    for number, (language, code) in enumerate(FENCED.findall((ROOT / "README.md").read_text()))
    if language != "text"  # which shows output
]


@pytest.mark.parametrize("path", EXAMPLES)
def test_an_example_runs(path, tmp_path):
    assert python(path, folder=tmp_path).stdout


@pytest.fixture
def local_ray(tmp_path):
    """The variables for a Ray of the test's own, with two pretended GPUs, which talks to nothing but this machine."""
    pytest.importorskip("ray.data")
    # Without this file, Ray asks the metadata servers of three clouds where it is, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    return {
        "HOME": str(tmp_path),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to the loopback address
        "RAY_OVERRIDE_RESOURCES": '{"CPU": 4, "GPU": 2}',
        "GPU_EP_DEVICE": "emulated",
        "GPU_EP_CACHE_DIR": str(cache_folder()),
    }


def test_ray_runs_one_session_on_each_gpu(local_ray, tmp_path):
    said = python(ROOT / "examples/ray_batch.py", folder=tmp_path, **local_ray).stdout
    workers = re.findall(r"(\d+) by process (\d+) on CUDAExecutionProvider, GPU \['?(\d)'?\]", said)
    counts, processes, gpus = zip(*workers)
    assert "4096 rows agree with NumPy" in said and sum(map(int, counts)) == 4096
    assert len(set(processes)) == len(set(gpus)) == len(workers)


def test_ray_reads_and_writes_parquet(local_ray, tmp_path):
    import pyarrow
    from pyarrow import parquet

    g = Graph()
    largest = g.ReduceMax(g.input("x", ["n", 2], "int64"), [1], keepdims=0, name="y")
    (tmp_path / "model.onnx").write_bytes(g.model(largest))
    parquet.write_table(pyarrow.table({"x": [[1, 5], [7, 2], [3, 3]]}), tmp_path / "in.parquet")
    python(ROOT / "examples/ray_batch.py", "model.onnx", "in.parquet", "out", folder=tmp_path, **local_ray)
    assert sorted(parquet.read_table(tmp_path / "out")["y:0"].to_pylist()) == [3, 5, 7]


# What the README takes its reader to have: a model, its inputs, and a program written for onnxruntime.
GIVEN = "import numpy as np\nids, mask = np.array([[1, 5, 2]]), np.ones((1, 3), np.int64)\n"
PROGRAM = f"""{GIVEN}import onnxruntime
onnxruntime.InferenceSession("model.onnx").run(None, {{"input_ids": ids, "attention_mask": mask}})
"""


@pytest.fixture
def desk(tmp_path):
    g = Graph()
    ids, mask = (g.input(name, ["batch", "length"], "int64") for name in ("input_ids", "attention_mask"))
    words = g.MatMul(g.Gather(np.eye(8, 64, dtype="f"), ids), np.eye(64, dtype="f"))
    (tmp_path / "model.onnx").write_bytes(g.model(g.Mul(words, g.Cast(g.Unsqueeze(mask, [2]), to=1))))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "bin").mkdir()
    for name, command in (("python", ""), ("gpu-ep", "-m gpu_ep")):
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {command} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    return tmp_path


@pytest.mark.parametrize(("language", "code"), BLOCKS)
def test_a_block_of_the_readme_runs(language, code, desk):
    assert language in ("python", "sh"), "mark the block as python, sh or text"
    if language == "python":
        python("-c", GIVEN + code, folder=desk)
        return
    for script in re.findall(r" (\w+\.py)\b", code):
        (desk / script).write_text(PROGRAM)
    for line in code.replace("\\\n", " ").splitlines():
        run_command(line.partition(" #")[0].strip(), desk)


def run_command(command, desk):
    if command.startswith("make "):  # CI runs these for real, and one of them runs this test
        assert command in (ROOT / ".ci/run").read_text().splitlines()
        run(["sh", "-c", f"{command} --dry-run"], ROOT)
    elif command.startswith("pip install "):  # .ci/packaging installs for real, but for the 2 GB of NVIDIA's libraries
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert {name for names in re.findall(r"\.\[(.*?)\]", command) for name in names.split(",")} <= extras.keys()
        run(["sh", "-c", f'"{sys.executable}" -m {command} --dry-run --no-deps'], ROOT)
    else:
        if command.startswith("gpu-ep bench") and "SOFTGPU" in os.environ:
            command += " --batch 1 --length 4 --runs 1"  # the default sizes take that device many minutes
        run(["sh", "-c", command], desk, PATH=f"{desk / 'bin'}{os.pathsep}{os.environ['PATH']}")
