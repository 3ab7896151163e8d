"""`gpu-ep run`: outputs in brief, time, and copies."""

from __future__ import annotations

import json
import sys
import time
import warnings
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import PLAIN, Array

from ..executor.stats import RunStats
from ..options import CPU, CUDA, Providers
from ..session import InferenceSession
from .arrays import load_inputs, random_inputs, save_outputs
from .loading import check_dim_names, cuda_options, model_path, require_no_gpu_flags, session_options
from .tables import counted, print_table

_RUNS = 3  # direct launches, the capture, and a replay
_SHOWN_VALUES = 4


def run(arguments: Namespace) -> None:
    feeds = load_inputs(arguments.inputs) if arguments.inputs else None
    path, started = model_path(arguments.model), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        session = InferenceSession(path, session_options(arguments), _providers(arguments))
    seconds = [time.perf_counter() - started]
    check_dim_names(arguments, session._signature.symbols)
    if feeds is None:
        feeds = random_inputs(session._signature.inputs)

    for _ in range(_RUNS):
        started = time.perf_counter()
        try:
            results = session.run(None, feeds)
        except errors.InvalidArgument as error:
            if arguments.inputs:
                raise
            raise errors.InvalidArgument(f"{error}. These inputs are random: see --dim and --inputs") from error
        seconds.append(time.perf_counter() - started)
    outputs = {port.name: result for port, result in zip(session.get_outputs(), results)}
    if arguments.output:
        save_outputs(arguments.output, outputs)

    for warning in caught:
        print(f"gpu-ep: warning: {warning.message}", file=sys.stderr)
    stats, device = session.last_run, describe_device(session)
    assert stats is not None
    times = {"load_ms": 1e3 * seconds[0], "first_run_ms": 1e3 * seconds[1], "repeat_ms": 1e3 * seconds[-1]}
    briefs = [_brief(name, array) for name, array in outputs.items()]
    if arguments.json:
        print(json.dumps({"device": device, "outputs": briefs, **times, "last_run": asdict(stats)}, indent=2))
        return
    print(f"Ran on {device}, with {f'inputs from {arguments.inputs}' if arguments.inputs else 'random inputs'}.\n")
    rows = ((each["name"], each["type"], str(each["shape"]), each["range"], each["first"]) for each in briefs)
    print_table(("output", "type", "shape", "range", "first values"), rows)
    print("\nTime:   load {:.0f} ms, first run {:.2f} ms, repeated run {:.2f} ms".format(*times.values()), end="")
    print("" if device.startswith("cuda") else " (on the CPU: not a GPU's times)")
    print_counts(stats)


def _providers(arguments: Namespace) -> Providers:
    if arguments.device == "cpu":
        require_no_gpu_flags(arguments, "have no meaning with --device cpu")
        return [CPU]
    if arguments.device == "auto":
        return [(CUDA, cuda_options(arguments)), CPU]
    return [(CUDA, {**cuda_options(arguments), "device": arguments.device})]


def describe_device(session: InferenceSession) -> str:
    return session._device.description if session._device else "the CPU provider"


def print_counts(stats: RunStats) -> None:
    print(
        f"Copies: {counted(stats.uploads, 'upload')} ({counted(stats.upload_bytes, 'byte')}), "
        f"{counted(stats.downloads, 'download')} ({counted(stats.download_bytes, 'byte')}); "
        f"{stats.interior_copies} of them inside the model"
    )
    print(
        f"Work:   {counted(stats.launches, 'launch', 'launches')} in {counted(stats.graph_launches, 'graph')}; "
        f"{counted(stats.cpu_nodes, 'CPU node')} besides shape arithmetic"
    )


def _brief(name: str, array: Array) -> dict[str, Any]:
    first, span = array.ravel()[:_SHOWN_VALUES].tolist(), ""
    if array.dtype in PLAIN and array.size:
        with np.errstate(all="ignore"):
            span = f"{_number(array.min().item())} to {_number(array.max().item())}"
    shown = " ".join(map(_number, first)) + (" ..." if array.size > _SHOWN_VALUES else "")
    return {"name": name, "type": str(array.dtype), "shape": list(array.shape), "range": span, "first": shown}


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else repr(value)
