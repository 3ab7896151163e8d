"""Checks real models against onnxruntime, and counts their copies.

python -m bench.real_models minilm distilbert resnet50 --device cpu emulated

Under softgpu, `last_run` is also compared with that device's own counters.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys

from gpu_ep.cli.tables import print_table
from gpu_ep.options import PRECISIONS
from tests.support.backends import BACKENDS, explain, open_session
from tests.support.counters import REPLAY, counted_run, mismatches
from tests.support.oracle import run_onnxruntime

from . import corpus

_RUNS = 3
_MOST_LAUNCHES = {
    "minilm": 56, "minilm-fp16": 56, "distilbert": 58, "bert-base": 108, "distilgpt2": 70, "whisper-encoder": 44,
    "minilm-int8": 70, "resnet50-qdq": 62, "piper": 450,
    "resnet50": 130 if os.environ.get("SOFTGPU_CUDNN") else 60,  # the variable takes cuDNN away
}  # fmt: skip
_MOST_COPIES = {"piper": 4}  # its sizes depend on data; any other model has none


def check(name: str, device: str, cpu: list[str], precision: str) -> tuple[str, ...]:
    path = corpus.model_path(name)
    session = open_session(path, device, cpu=cpu, precision=precision)
    counting = device == "cuda" and importlib.util.find_spec("softgpu") is not None
    explained = len(explain(path, cpu).copies) if (cpu or name in _MOST_COPIES) and device != "cpu" else 0
    error, problems, runs = 0.0, set(), []
    for feeds in corpus.stored_feeds(name):
        want = run_onnxruntime(path, feeds)
        for _ in range(_RUNS):
            got, seen = counted_run(session, feeds) if counting else (session.run(None, feeds), None)
            error = max(error, *map(corpus.relative_error, got, want))
            if seen and (differing := mismatches(session.last_run, seen)):
                problems.add(f"last_run differs from the device's counts: {differing}")
        if seen and not cpu and name not in _MOST_COPIES and (replay := {key: seen[key] for key in REPLAY}) != REPLAY:
            problems.add(f"the third run is not a plain replay: {replay}")
        runs.append(session.last_run)

    stats = max(runs, key=lambda run: run.launches)
    tolerance = corpus.tolerance(name, precision)
    if not error <= tolerance:
        problems.add(f"the error is above {tolerance}")
    if not cpu and precision == "float32" and stats.launches > _MOST_LAUNCHES.get(name, stats.launches):
        problems.add(f"expected at most {_MOST_LAUNCHES[name]} launches")
    if not cpu and explained > (most := _MOST_COPIES.get(name, 0)):
        problems.add(f"expected at most {most} interior copies")
    if any(run.interior_copies != explained for run in runs):
        problems.add(f"expected {explained} interior copies")
    if stats.cpu_nodes and device != "cpu" and not cpu:
        problems.add("nodes ran on the CPU")
    counts = (stats.uploads, stats.downloads, stats.interior_copies, stats.cpu_nodes, stats.launches)
    return name, device, f"{error:.1e}", *map(str, counts), "; ".join(problems) or "ok"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", nargs="+", choices=BACKENDS, default=["cuda"])
    parser.add_argument("--cpu", action="append", default=[], metavar="OP_OR_NODE")
    parser.add_argument("--precision", choices=PRECISIONS, default=PRECISIONS[0])
    arguments = parser.parse_args()
    rows = [
        check(name, device, arguments.cpu, arguments.precision)
        for name in arguments.models
        for device in arguments.device
    ]
    print_table(("model", "device", "error", "uploads", "downloads", "interior", "CPU nodes", "launches", ""), rows)
    return any(row[-1] != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
