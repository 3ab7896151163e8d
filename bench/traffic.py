"""One row of `bench.host_time`, printed as JSON: python bench/traffic.py NAME

It uses only the public interface, so it runs on any commit. Before each turn it prints an empty line and reads one.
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

import cupy
import numpy as np
import softgpu

import gpu_ep
from examples.decoding import generate

Feeds = dict[str, Any]
_CORPUS = Path(os.environ.get("CORPUS") or "~/.cache/gpu-ep-corpus").expanduser()


class Timer:
    """Host time is wall time less the software device's own."""

    def __init__(self, model: str, turn: int = 16) -> None:
        self._turn = turn  # runs
        self.session = gpu_ep.InferenceSession(_CORPUS / model / "model.onnx", providers=["CUDAExecutionProvider"])
        self.times, self.calls, self.plans = list[float](), list[int](), 0

    def time(self, work: Callable[..., Any], *arguments: Any) -> None:
        if len(self.times) % self._turn == 0:
            input("\n")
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
    return Timer(model, turn=50).run([_sentences(1, 16)] * 5000).summary(skipped=2)


def decoding(model: str) -> dict[str, float]:
    timer = Timer(model)
    steps = generate(timer.session, [464, 3139, 286])
    for _ in range(300):
        timer.time(next, steps)
    return timer.summary(skipped=1)


def decoding_by_pointers(model: str) -> dict[str, float]:
    """As a client does that keeps the cache in tensors of its own, and makes a new binding for each step."""
    timer = Timer(model)
    session, pasts = timer.session, [port for port in timer.session.get_inputs() if "past" in port.name]
    heads, width = (int(pasts[0].shape[axis] or 0) for axis in (1, 3))
    room = [cupy.empty((2, 300, heads, width), np.float32) for _ in pasts]
    pointers = [[half.data.ptr for half in each] for each in room]
    names = [(port.name, port.name.replace("past_key_values", "present")) for port in pasts]

    def step(seen: int) -> None:
        binding, past, present = session.io_binding(), (1, heads, seen, width), (1, heads, seen + 1, width)
        binding.bind_cpu_input("input_ids", np.array([[464]]))
        binding.bind_cpu_input("attention_mask", np.ones((1, seen + 1), np.int64))
        binding.bind_cpu_input("position_ids", np.array([[seen]]))
        binding.bind_output("logits")
        for (read, written), halves in zip(names, pointers):
            binding.bind_input(read, "cuda", 0, np.float32, past, halves[seen % 2])
            binding.bind_output(written, "cuda", 0, np.float32, present, halves[1 - seen % 2])
        session.run_with_iobinding(binding)

    for seen in range(3, 200):
        timer.time(step, seen)
    return timer.summary()


def _phonemes(lengths: Iterable[int]) -> Iterator[Feeds]:
    for length in lengths:
        ids = np.random.default_rng(length).integers(14, 60, (1, length))
        yield {"input": ids, "input_lengths": np.array([length]), "scales": np.array([0, 0.3, 0], np.float32)}


def speech(model: str) -> dict[str, float]:
    """Sizes depend on data, so the kernels must run. The speech is fast, which keeps them short."""
    return (
        Timer(model, turn=1).run(_phonemes(np.random.default_rng(0).permutation(np.arange(20, 60)).tolist())).summary()
    )


def sessions(model: str) -> dict[str, float]:
    """The first has filled the kernel cache."""
    timer = Timer(model, turn=1)
    for _ in range(7):
        timer.time(Timer, model)
    return timer.summary()


if __name__ == "__main__":
    kind, model = sys.argv[1:]
    with contextlib.nullcontext() if kind in ("speech", "sessions") else softgpu.skipping():
        print(json.dumps(globals()[kind](model)))
