"""What a stage reports, and how it times."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple


class Cell(NamedTuple):
    """One entry of the final table."""

    row: str
    column: str
    text: str
    failed: bool = False


def median_ms(work: Callable[[], object], small: bool) -> float:
    """`work` must wait for the device. Three runs come first, so that every graph is captured."""
    times, deadline = list[float](), float("inf")
    while len(times) < (4 if small else 203) and (len(times) < 8 or time.perf_counter() < deadline):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
        if len(times) == 3:
            deadline = time.perf_counter() + 0.5
    return 1e3 * statistics.median(times[3:])
