"""Host memory and processor time for large models, each step in a process of its own. It needs Linux.

python -m bench.large weights    generates a model of 2.5 GB, runs it, saves it and runs that; needs 5 GB of disk
python -m bench.large nodes      loads graphs of 5,000 and of 50,000 nodes
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cpu_ep.dtypes import Array
from gpu_ep.cli.main import main as command
from tests.support.backends import BACKENDS, explain, open_session, why_no_cuda
from tests.support.large import GRAPHS, MATRICES_IN_A_LAYER, ones, write_heavy_model

WIDTH = 4000
MOST_HELD = 0.4  # of the weights
MOST_GROWTH = 2.0  # of the time or the memory for a node


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _measured(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    held, start = _megabytes("VmRSS"), time.process_time()
    result = function(*arguments)
    return result, time.process_time() - start, _megabytes("VmHWM") - held


def apart(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """The result, the seconds, and the peak of resident memory in MB, mapped pages included."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measured, (function, *arguments))


def _run(path: Path, device: str, precision: str, feeds: dict[str, Array], want: Array) -> float:
    """Returns the MB that must be in host memory: the CPU's weights, or a device's that only pretends to be one."""
    session = open_session(path, device, precision=precision)
    tolerance = 2e-2 if precision == "float16" else 1e-3
    np.testing.assert_allclose(session.run(None, feeds)[0], want, atol=tolerance * abs(want).max())
    if device == "cpu":
        return path.with_name("weights").stat().st_size / 1e6
    is_software = device == "emulated" or "soft" in session._loaded.device.description.lower()
    return float(session._loaded.device_bytes / 1e6 * is_software)


def _save(path: Path, saved: Path) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        assert command(["optimize", str(path), "-o", str(saved)]) == 0
    return 0


def _explain(path: Path) -> float:
    explain(path, half=True)
    return 0


def weights(gigabytes: float, device: str) -> bool:
    layers, fine = max(round(gigabytes * 1e9 / (MATRICES_IN_A_LAYER * WIDTH**2 * 4)), 1), True
    with tempfile.TemporaryDirectory() as folder:
        path, saved = Path(folder, "model.onnx"), Path(folder, "saved.onnx")
        answer = write_heavy_model(path, layers, WIDTH)
        total = path.with_name("weights").stat().st_size / 1e6
        print(f"{total:,.0f} MB of weights\n{'':32}{'CPU s':>8}{'peak MB':>10}{'beyond the weights in use':>28}")
        steps: dict[str, tuple[Any, ...]] = {
            "explain, float16": (_explain, path),
            "run on cpu": (_run, path, "cpu", "float32", *answer),
            f"run on {device}": (_run, path, device, "float32", *answer),
            f"run on {device}, float16": (_run, path, device, "float16", *answer),
            "optimize and save": (_save, path, saved),
            f"run the saved one on {device}": (_run, saved, device, "float32", *answer),
        }
        for name, step in steps.items():
            in_use, seconds, peak = apart(*step)
            print(f"{name:32}{seconds:8.1f}{peak:10,.0f}{peak - in_use:28,.0f}", flush=True)
            fine &= peak - in_use < MOST_HELD * total
    return fine


def _load(model: bytes, device: str) -> tuple[float, float]:
    start = time.process_time()
    session = open_session(model, device)
    loaded = time.process_time()
    session.run(None, ones(session))
    return loaded - start, time.process_time() - loaded


def nodes(names: list[str], sizes: list[int], device: str) -> bool:
    fine = True
    print(f"{'':14}{'nodes':>8}{'load s':>9}{'first run s':>13}{'peak MB':>9}")
    for name in names:
        apart(_load, GRAPHS[name](200), device)  # compiles the kernels
        costs = []
        for size in sizes:
            (load, run), _, peak = apart(_load, GRAPHS[name](size), device)
            print(f"{name:14}{size:8,}{load:9.1f}{run:13.1f}{peak:9,.0f}", flush=True)
            costs.append(np.array([load + run, peak]) / size)
        fine &= bool((costs[-1] < MOST_GROWTH * costs[0]).all())
    return fine


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("weights", "nodes"))
    parser.add_argument("--device", choices=BACKENDS, help="default: cuda, or else emulated")
    parser.add_argument("--gigabytes", type=float, default=2.5)
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[5000, 50_000])
    arguments = parser.parse_args()
    device = arguments.device or ("emulated" if why_no_cuda() else "cuda")
    if arguments.what == "weights":
        return not weights(arguments.gigabytes, device)
    return not nodes(arguments.graphs, arguments.sizes, device)


if __name__ == "__main__":
    sys.exit(main())
