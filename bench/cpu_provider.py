"""Times the CPU provider beside onnxruntime's, with all its optimisations, on the cores that this process may use.

taskset -c 0 python -m bench.cpu_provider minilm resnet50 piper
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

from cpu_ep.dtypes import Array
from gpu_ep.cli.tables import print_table
from tests.support.backends import open_session

from . import corpus

TARGET = 4  # times as long as onnxruntime, at most
_BATCH, _LENGTH = 8, 128


def feeds_of(name: str) -> dict[str, Array]:
    """The largest stored case. A text encoder's is repeated to fill the batch and the length."""
    feeds = max(corpus.stored_feeds(name), key=lambda case: sum(array.size for array in case.values()))
    if set(feeds) <= {"input_ids", "attention_mask", "token_type_ids"}:
        return {key: np.resize(array, (_BATCH, _LENGTH)) for key, array in feeds.items()}
    return feeds


def best_time(session: Any, feeds: dict[str, Array], runs: int, clock: Callable[[], float]) -> float:
    times = []
    for _ in range(runs + 1):
        started = clock()
        session.run(None, feeds)
        times.append(clock() - started)
    return min(times[1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["minilm", "resnet50", "piper"])
    parser.add_argument("--runs", type=int, default=7, help="the best of these counts")
    parser.add_argument("--cpu-time", action="store_true", help="instead of wall time; for one core of a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = cores, 3

    rows, ratios = [], []
    for name in arguments.models:
        path, feeds = corpus.model_path(name), feeds_of(name)
        ours = best_time(open_session(path, "cpu"), feeds, arguments.runs, clock)
        peer = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        theirs = best_time(peer, feeds, arguments.runs, clock)
        del peer  # its idle threads spin
        ratios.append(ours / theirs)
        shape = str(list(next(iter(feeds.values())).shape))
        rows.append((name, shape, f"{1e3 * ours:.0f}", f"{1e3 * theirs:.0f}", f"{ratios[-1]:.2f}"))
    print_table(("model", "input", "gpu-ep ms", f"onnxruntime {onnxruntime.__version__} ms", "ratio"), rows)
    print(f"Cores: {cores}. The target is a ratio of {TARGET} at most.")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
