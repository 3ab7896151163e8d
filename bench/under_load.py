"""The promises about threads and memory, at full size: python -m bench.under_load [cuda|emulated]"""

from __future__ import annotations

import sys

from gpu_ep.cli.tables import print_table
from tests.support import load

_HOST_SLACK = 1 << 20


def main(backend: str = "cuda") -> int:
    wrong = load.wrong_results_of_threads(backend, 8, 2000)
    rows = [("8 threads, 2,000 runs", f"{wrong} wrong", not wrong)]
    for what, (before, after) in (
        ("runs 500 to 5,000, of 48 shapes", load.memory_over_runs(backend, 500, 4500, 4, 12)),
        ("runs 500 to 5,000, of 512 shapes", load.memory_over_runs(backend, 500, 4500, 8, 64)),
        ("runs 500 to 5,000, of 4,096 shapes", load.memory_over_runs(backend, 500, 4500, 32, 128)),
        ("100 sessions", load.memory_over_sessions(backend, 100)),
    ):
        seen = f"host {before[0]:,} to {after[0]:,} bytes; device {before[1]:,} to {after[1]:,}"
        rows.append((what, seen, after[0] <= before[0] + _HOST_SLACK and after[1] <= 1.02 * before[1]))
    print_table(("load", "seen", ""), [(what, seen, "ok" if good else "FAILED") for what, seen, good in rows])
    return not all(good for *_, good in rows)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
