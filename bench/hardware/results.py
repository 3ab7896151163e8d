"""What a stage reports, and how it times."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Cell(NamedTuple):
    """One entry of the final table."""

    row: str
    column: str
    text: str
    failed: bool = False


class Checkpoint(NamedTuple):
    """If the process now dies, `row` is to blame, and the stage is called again with `resume=state`."""

    row: str = ""
    state: Any = None


def failure(row: str, error: Exception, column: str = "result") -> Cell:
    return Cell(row, column, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}", failed=True)


def one_row(row: str, cells: Iterator[Cell], column: str = "result") -> Iterator[Cell]:
    """An error costs this row, and the stage goes on."""
    try:
        yield from cells
    except Exception as error:
        yield failure(row, error, column)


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
