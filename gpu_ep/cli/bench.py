"""`gpu-ep bench`: times, copies, launches and memory over batch sizes and lengths, beside onnxruntime."""

from __future__ import annotations

import json
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import Array

from ..progress import show_progress
from ..random_inputs import free_axes, random_inputs
from ..session import InferenceSession
from .arrays import load_inputs
from .loading import explain_random_inputs, model_path, open_session
from .peer import open_equal_peer
from .tables import describe_device, is_real_gpu, print_table

_SECONDS_FOR_A_ROW, _LEAST_RUNS, _WARM_UP_RUNS = 2.0, 5, 2
_NEW_SHAPES = 3

Feeds = Mapping[str, Array]


class _Size(NamedTuple):
    batch: int | None  # None: the model, or --inputs, fixes it
    length: int | None


def bench(arguments: Namespace) -> None:
    given = load_inputs(arguments.inputs) if arguments.inputs else None
    path = model_path(arguments.model)
    session, load_ms = open_session(path, arguments)
    ports = session._loaded.signature.inputs
    kinds = set() if given else {kind for port in ports for kind in free_axes(port, ports)}
    sizes = [
        _Size(batch, length)
        for batch in (sorted(set(arguments.batch)) if "batch" in kinds else [None])
        for length in (sorted(set(arguments.length)) if "length" in kinds else [None])
    ]

    def feeds(size: _Size) -> Feeds:
        return given or random_inputs(ports, *size)

    runtimes = [_runtime("gpu-ep", describe_device(session), is_real_gpu(session), load_ms)]
    runs: list[Callable[..., Any]] = [session.run]
    precision = arguments.precision if session._loaded.cuda else "float32"  # the CPU provider has no other
    peer, note = open_equal_peer(path, is_real_gpu(session), precision)
    if peer:
        runtimes.append(_runtime(peer.name, peer.device, peer.real_gpu, peer.load_ms))
        runs.append(peer.run)
    for runtime, run in zip(runtimes, runs):
        seen = set(sizes)
        for size in show_progress(sizes, len(sizes), f"timing {runtime['name']}"):
            with explain_random_inputs(given is None):
                row = size._asdict() | _time_repeats(run, feeds(size), arguments.runs)
            row |= _counts(session) if runtime is runtimes[0] else {}
            row["new_shape_ms"] = _time_new_shapes(run, map(feeds, _neighbours(size, seen)))
            runtime["rows"].append(row)
    if arguments.json:
        print(
            json.dumps(
                {"model": arguments.model, "precision": precision, "runtimes": runtimes, "note": note},
                indent=2,
            )
        )
    else:
        _print(runtimes, note)


def _runtime(name: str, device: str, real_gpu: bool, load_ms: float) -> dict[str, Any]:
    return {"name": name, "device": device, "real_gpu": real_gpu, "load_ms": load_ms, "rows": []}


def _ms(run: Callable[..., Any], feeds: Feeds) -> float:
    started = time.perf_counter()
    run(None, feeds)
    return 1e3 * (time.perf_counter() - started)


def _time_repeats(run: Callable[..., Any], feeds: Feeds, most: int) -> dict[str, Any]:
    first, *_ = (_ms(run, feeds) for _ in range(_WARM_UP_RUNS))
    times = [_ms(run, feeds)]
    while len(times) < most and (len(times) < _LEAST_RUNS or sum(times) < 1e3 * _SECONDS_FOR_A_ROW):
        times.append(_ms(run, feeds))
    p50, p99 = np.percentile(times, [50, 99]).tolist()
    return {"first_run_ms": first, "p50_ms": p50, "p99_ms": p99, "runs": len(times)}


def _neighbours(size: _Size, seen: set[_Size]) -> Iterator[_Size]:
    """Sizes nearby that have not run yet, smaller ones first, since those need no more memory."""
    field = "length" if size.length else "batch"
    if centre := getattr(size, field):
        nearby = (size._replace(**{field: centre + step}) for step in (-1, -2, -3, 1, 2, 3) if centre + step > 0)
        for other in [each for each in nearby if each not in seen][:_NEW_SHAPES]:
            seen.add(other)
            yield other


def _time_new_shapes(run: Callable[..., Any], shapes: Iterator[Feeds]) -> float | None:
    try:
        times = [_ms(run, feeds) for feeds in shapes]
    except errors.InvalidArgument:  # the model takes only some sizes
        return None
    return statistics.median(times) if times else None


def _counts(session: InferenceSession) -> dict[str, int]:
    stats = session.last_run
    assert stats is not None
    names = ("uploads", "downloads", "interior_copies", "launches", "cpu_nodes")
    return {**{name: getattr(stats, name) for name in names}, "peak_device_bytes": session._loaded.device_bytes}


def _print(runtimes: Sequence[Mapping[str, Any]], note: str) -> None:
    def cells(name: str, row: Mapping[str, Any]) -> list[str]:
        times = [row[key] for key in ("first_run_ms", "new_shape_ms", "p50_ms", "p99_ms")]
        texts = [
            name,
            str(row["batch"] or "-"),
            str(row["length"] or "-"),
            *("-" if x is None else f"{x:.2f}" for x in times),
        ]
        if "launches" in row:
            copies = f"{row['uploads']} up, {row['downloads']} down, {row['interior_copies']} interior"
            texts += [copies, str(row["launches"]), f"{row['peak_device_bytes'] / 1e6:.1f}"]
        return texts

    for each in runtimes:
        label = "" if each["real_gpu"] else "; not a real GPU, so its times are not GPU times"
        print(f"{each['name']} on {each['device']}: loaded in {each['load_ms']:.0f} ms{label}")
    print(f"{note}\n" if note else "")
    headings = (
        "",
        "batch",
        "length",
        "first ms",
        "new shape ms",
        "p50 ms",
        "p99 ms",
        "copies",
        "launches",
        "device MB",
    )
    rows = zip(*([cells(each["name"], row) for row in each["rows"]] for each in runtimes))
    print_table(headings, (row for side_by_side in rows for row in side_by_side))
