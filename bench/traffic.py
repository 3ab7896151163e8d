"""One row of `bench.host_time`, printed as JSON: python bench/traffic.py NAME

It uses only the public interface, and imports nothing else from this repository, so it runs on any commit.
"""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import softgpu

import gpu_ep
from examples.decoding import generate

Feeds = dict[str, Any]
_CORPUS = Path(os.environ.get("CORPUS") or "~/.cache/gpu-ep-corpus").expanduser()


class Timer:
    """Host time is wall time less the software device's own."""

    def __init__(self, model: str) -> None:
        self.session = gpu_ep.InferenceSession(_CORPUS / model / "model.onnx", providers=["CUDAExecutionProvider"])
        self.times, self.calls, self.plans = list[float](), list[int](), 0

    def time(self, work: Callable[..., Any], *arguments: Any) -> None:
        softgpu.reset_stats()
        started = time.perf_counter()
        work(*arguments)
        ended, counts = time.perf_counter(), softgpu.stats()
        self.times.append(1e3 * (ended - started - counts["busy_seconds"]))
        self.calls.append(counts["api_calls"])
        self.plans += getattr(self.session.last_run, "plans_made", 0)

    def run(self, traffic: Iterable[Feeds]) -> Timer:
        for feeds in traffic:
            self.time(self.session.run, None, feeds)
        return self

    def summary(self, average: Callable[[list[Any]], float] = statistics.median, skipped: int = 0) -> dict[str, float]:
        return {"ms": average(self.times[skipped:]), "api_calls": average(self.calls[skipped:]), "plans": self.plans}


def _sentences(batch: int, length: int) -> Feeds:
    ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def new_lengths(model: str) -> dict[str, float]:
    """Each length from 1 to 128 once, from a session's first run on."""
    lengths = np.random.default_rng(0).permutation(np.arange(1, 129)).tolist()
    return Timer(model).run(_sentences(1, length) for length in lengths).summary()


def mixed(model: str) -> dict[str, float]:
    shapes = np.random.default_rng(0).integers(1, (9, 129), (1500, 2)).tolist()
    return Timer(model).run(_sentences(*shape) for shape in shapes).summary(statistics.mean)


def repeated(model: str) -> dict[str, float]:
    return Timer(model).run([_sentences(1, 16)] * 2000).summary(skipped=2)


def decoding(model: str) -> dict[str, float]:
    timer = Timer(model)
    steps = generate(timer.session, [464, 3139, 286])
    for _ in range(300):
        timer.time(next, steps)
    return timer.summary(skipped=1)


def _phonemes(lengths: Iterable[int]) -> Iterator[Feeds]:
    for length in lengths:
        ids = np.random.default_rng(length).integers(14, 60, (1, length))
        yield {"input": ids, "input_lengths": np.array([length]), "scales": np.array([0, 0.3, 0], np.float32)}


def speech(model: str) -> dict[str, float]:
    """Sizes depend on data, so the kernels must run. The speech is fast, which keeps them short."""
    return Timer(model).run(_phonemes(np.random.default_rng(0).permutation(np.arange(20, 60)).tolist())).summary()


if __name__ == "__main__":
    kind, model = sys.argv[1:]
    with contextlib.nullcontext() if kind == "speech" else softgpu.skipping():
        print(json.dumps(globals()[kind](model)))
