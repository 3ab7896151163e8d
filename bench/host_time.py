"""What a run costs the host. Run it under softgpu, whose own time is subtracted: python -m bench.host_time

A real driver adds a few microseconds for each launch of a new shape, and for each graph launch.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import softgpu

from cpu_ep.dtypes import Array
from examples.decoding import generate
from gpu_ep import InferenceSession
from gpu_ep.cli.tables import print_table
from tests.support.backends import open_session

from . import corpus

Row = tuple[str, list[float], float]  # what was measured, the samples, and the target for their median


def _host_ms(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    softgpu.reset_stats()
    started = time.perf_counter()
    result = work(*arguments)
    return 1e3 * (time.perf_counter() - started - softgpu.stats()["busy_seconds"]), result


def _sentence(length: int) -> dict[str, Array]:
    ids = np.random.default_rng(length).integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def encoder() -> Iterator[Row]:
    path = corpus.model_path("minilm")
    session, creations = open_session(path, "cuda"), []
    for _ in range(3):
        started = time.perf_counter()
        session = open_session(path, "cuda")
        creations.append(1e3 * (time.perf_counter() - started))
    yield "minilm: creating the session, kernels cached (ms)", creations, 1000

    warm = (1, 7, 16, 65, 128)
    for length in warm:
        session.run(None, _sentence(length))
    new, modules = [], 0
    for length in np.random.default_rng(0).permutation([n for n in range(1, 129) if n not in warm]).tolist():
        new.append(_host_ms(session.run, None, _sentence(length))[0])
        modules += softgpu.stats()["modules_loaded"]
    yield "minilm: a new length (ms)", new, 3
    yield "minilm: modules loaded for those lengths", [modules], 0
    for length in (16, 128):
        repeats = [_host_ms(session.run, None, _sentence(length))[0] for _ in range(42)]
        yield f"minilm: {length} tokens again (ms)", repeats[2:], 0.25


def _next_step(session: InferenceSession, feeds: dict[str, Array], outputs: list[Array]) -> dict[str, Array]:
    past = {
        port.name.replace("present", "past_key_values"): x for port, x in zip(session.get_outputs()[1:], outputs[1:])
    }
    return {
        "input_ids": outputs[0][:, -1:].argmax(-1),
        "attention_mask": np.pad(feeds["attention_mask"], ((0, 0), (0, 1)), constant_values=1),
        "position_ids": feeds["position_ids"][:, -1:] + 1,
        **past,
    }


def decoder() -> Iterator[Row]:
    session = open_session(corpus.model_path("distilgpt2"), "cuda")
    feeds, times = {name: feed[:1] for name, feed in corpus.stored_feeds("distilgpt2")[0].items()}, []
    for _ in range(42):
        milliseconds, outputs = _host_ms(session.run, None, feeds)
        feeds = _next_step(session, feeds, outputs)
        times.append(milliseconds)
    yield "distilgpt2: a decoding step at a new length (ms)", times[2:], 3
    steps = generate(session, [464, 3139, 286])
    times = [_host_ms(next, steps)[0] for _ in range(42)]
    yield "distilgpt2: the same, with the cache bound on the device (ms)", times[2:], 3


def main() -> None:
    rows = (
        (what, *(f"{x:.3g}" for x in (statistics.median(samples), np.percentile(samples, 90), target)))
        for what, samples, target in (*encoder(), *decoder())
    )
    print_table(("host time", "median", "90th percentile", "target"), rows)
    print("Taken on a software device, less its own time: none of these is a GPU's time.", file=sys.stderr)


if __name__ == "__main__":
    main()
