"""Checks every kernel on this machine's GPU, then times models beside PyTorch. It needs no network."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from gpu_ep.cli.tables import print_table

from .results import Cell

_BUDGET_SECONDS = 560  # for all stages
_STAGE_SECONDS = 270
_SMALL_STAGE_SECONDS = 900  # a software device translates each kernel when it first runs
_MARK = "cell: "


def _stages(small: bool) -> list[str]:
    """Each is MODULE.FUNCTION, then its arguments."""
    models = (
        ["small-encoder", "small-decoder", "small-resnet"]
        if small
        else ["bert-base", "gpt2-step", "minilm", "resnet50"]
    )
    return [
        "kernels.check_kernels",
        "kernels.check_large_offsets",
        "traffic.check_patches",
        *(f"traffic.time_mixed {model}" for model in (models[:1] if small else ["minilm", "bert-base"])),
        *(f"models.{function} {model}" for model in models for function in ("time_ours", "time_pytorch")),
        "bandwidth.measure_bandwidth",
        *(f"models.time_pytorch {model} compiled" for model in models[:2]),  # last, being the slowest to start
    ]


def _add_speed_ratio(texts: dict[str, str]) -> None:
    times = {column: float(text) for column, text in texts.items() if text.replace(".", "").isdecimal()}
    if (ours := times.pop("gpu-ep", None)) and times:
        texts["speed-up"] = f"{min(times.values()) / ours:.2f}"


def _serve(stage: str, small: bool) -> None:
    target, *arguments = stage.split()
    module, function = target.split(".")
    for cell in getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments, small=small):
        print(_MARK + json.dumps(cell), flush=True)


def _run(stage: str, small: bool, seconds: float) -> list[Cell]:
    """In a process of its own, since a CUDA fault is sticky. What it reported before dying is kept."""
    if seconds < 5:
        return [Cell(stage, "result", "not run: out of time", failed=True)]
    command = [sys.executable, "-m", __package__, "--stage", stage, *["--small"] * small]
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, cwd=Path(__file__).parents[2])
        out, err, failure = done.stdout, done.stderr, f"exit status {done.returncode}" if done.returncode else ""
    except subprocess.TimeoutExpired as expired:
        out, err, failure = expired.stdout or b"", b"", f"stopped after {seconds:.0f} s"
    lines = out.decode(errors="replace").splitlines()
    cells = [Cell(*json.loads(line.removeprefix(_MARK))) for line in lines if line.startswith(_MARK)]
    if failure:
        print(log := err.decode(errors="replace")[-3000:], file=sys.stderr)
        cells.append(Cell(stage, "result", f"{failure}: {log.strip().rpartition(os.linesep)[2][:200]}", failed=True))
    return cells


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.hardware", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models and few repeats, to test the check itself")
    parser.add_argument("--only", metavar="TEXT", default="", help="run the stages whose names contain this")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        _serve(arguments.stage, arguments.small)
        return 0

    deadline, cells = time.monotonic() + _BUDGET_SECONDS, []
    for stage in _stages(arguments.small):
        if arguments.only in stage:
            print(f"running {stage}", file=sys.stderr, flush=True)
            seconds = _SMALL_STAGE_SECONDS if arguments.small else min(deadline - time.monotonic(), _STAGE_SECONDS)
            cells += _run(stage, arguments.small, seconds)

    table: dict[str, dict[str, str]] = defaultdict(dict)
    for cell in cells:
        table[cell.row][cell.column] = "FAILED: " * cell.failed + cell.text
    emulated = bool(os.environ.get("SOFTGPU"))
    for texts in () if emulated else table.values():
        _add_speed_ratio(texts)
    columns = ["gpu-ep", "torch eager", "torch graphs", "torch.compile", "speed-up", "result"]
    print_table(("", *columns), ((row, *(texts.get(each, "") for each in columns)) for row, texts in table.items()))
    print("Times are medians in ms, or means for mixed batches, from inputs on the host to outputs on the host.")
    if emulated:
        print("This ran on a software device: none of these times or rates is a GPU's.")
    else:
        print("The speed-up is over PyTorch's best time. A transformer's target is 1.3 at batch 1, and 1 at 32.")
        print("ResNet-50's is above 1 at every batch size. PyTorch runs it channels-last.")
    return not cells or any(cell.failed for cell in cells)


if __name__ == "__main__":
    sys.exit(main())
