"""What real traffic costs the host, beside an earlier commit. Run it under softgpu: python -m bench.host_time

Host time is wall time less the software device's own. A real driver adds a few microseconds for each API call.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_ep.cli.tables import print_table

from . import corpus

_ROOT = Path(__file__).parents[1]


class Row(NamedTuple):
    model: str
    traffic: str  # a function of traffic.py
    what: str
    most_share: float | None = None  # of the earlier commit's time
    most_plans: int | None = None


ROWS = (
    Row("minilm", "new_lengths", "a length not seen before, median", 1 / 10),
    Row("bert-base", "new_lengths", "a length not seen before, median", 1 / 10),
    Row("minilm", "mixed", "1,500 random batches, mean", 1 / 6, 20),
    Row("bert-base", "mixed", "1,500 random batches, mean"),
    Row("distilgpt2", "decoding", "a decoding step, median", 1 / 10),
    Row("smollm2", "decoding", "a decoding step, median", 1 / 10),
    Row("smollm2", "decoding_by_pointers", "the same, bound anew by pointers"),
    Row("piper", "speech", "a sentence of a new length, median", 1 / 5),
    Row("piper", "sessions", "a new session, with kernels cached, median", 1 / 2),
    Row("minilm", "repeated", "a repeated shape, median", 1),
)


def _measure(row: Row, checkouts: Sequence[Path]) -> list[dict[str, float]]:
    """The processes take turns on one core, since a shared machine's speed varies from second to second."""
    workers = [
        subprocess.Popen(
            [sys.executable, str(_ROOT / "bench" / "traffic.py"), row.traffic, row.model],
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for checkout in checkouts
    ]
    for worker in workers:
        os.sched_setaffinity(worker.pid, [min(os.sched_getaffinity(0))])
    lines = [_next_line(worker) for worker in workers]
    while not all(lines):
        lines = [line or _next_line(worker, go=True) for line, worker in zip(lines, workers)]
    for worker in workers:
        worker.communicate()
    return list(map(json.loads, lines))


def _next_line(worker: subprocess.Popen[str], go: bool = False) -> str:
    """Empty at the end of a turn, and else the result."""
    assert worker.stdin and worker.stdout
    if go:
        print(file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        raise SystemExit(f"a measurement failed with status {worker.wait()}")
    return line.strip()


def _cells(row: Row, earlier: dict[str, float], now: dict[str, float]) -> tuple[str, ...]:
    share = now["ms"] / earlier["ms"]
    is_met = share <= (row.most_share or share) and now["plans"] <= (row.most_plans or now["plans"])
    figures = (earlier["ms"], now["ms"], share, row.most_share, now["plans"], earlier["api_calls"], now["api_calls"])
    texts = ["" if x is None else f"{x:.3g}" if x < 1000 else f"{x:,.0f}" for x in figures]
    return f"{row.model}: {row.what}", *texts, "ok" if is_met else "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", metavar="MODEL_OR_TRAFFIC")
    parser.add_argument(
        "--against", default="9c0ad6d", metavar="COMMIT", help="the targets are shares of the default's"
    )
    arguments = parser.parse_args()
    rows = [row for row in ROWS if not arguments.only or {row.model, row.traffic} & set(arguments.only)]
    for row in rows:
        corpus.model_path(row.model)
    if any(row.model == "piper" for row in rows) and not importlib.util.find_spec("cudnn"):
        raise SystemExit("commit 9c0ad6d needs nvidia-cudnn-frontend for piper's convolutions; see .ci/host_time")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", arguments.against], cwd=_ROOT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        table = [_cells(row, *_measure(row, [Path(folder), _ROOT])) for row in rows]
    print_table(("host time", "earlier ms", "ms", "share", "target", "plans", "earlier calls", "API calls", ""), table)
    print("Taken on a software device, less its own time: none of these is a GPU's time.", file=sys.stderr)
    return any(cells[-1] != "ok" for cells in table)


if __name__ == "__main__":
    sys.exit(main())
