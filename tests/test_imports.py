"""Imports go one way, only the devices touch NVIDIA's libraries, and nothing leans on onnxruntime."""

import ast

import pytest

from tests.support.processes import ROOT

NVIDIA = {"cupy", "cupyx", "cupy_backends", "cuda", "cudnn", "nvidia", "nvmath"}
NEVER = {"onnxruntime", "softgpu", "tests", "bench"}
FORBIDDEN = {"cpu_ep": {"partitioner", "gpu_ep"}, "partitioner": {"gpu_ep"}, "gpu_ep": set()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    for path in paths:
        nvidia = set() if path.is_relative_to(ROOT / "gpu_ep/device") else NVIDIA
        never = NEVER - {"onnxruntime"} if path == ROOT / "gpu_ep/cli/peer.py" else NEVER  # `bench` times it
        assert not set(imported(path)) & (FORBIDDEN[package] | never | nvidia), path


def test_the_executors_folders_import_one_way():
    order = ["program", "memory", "plan", "run"]
    for path in (ROOT / "gpu_ep/executor").glob("*/*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        siblings = {node.module.partition(".")[0] for node in imports if node.level == 2}
        assert siblings <= set(order[: order.index(path.parent.name)]), path
