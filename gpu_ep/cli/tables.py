"""Plain-text output."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

from partitioner.graph.report import Report
from partitioner.graph.sizes import describe_bytes

from ..diagnostics.launches import Counts, Launches
from ..diagnostics.launches.wording import counted as counted
from ..diagnostics.launches.wording import notes, size_hint
from ..executor.program.stats import RunStats
from ..session import InferenceSession

DIRECTIONS = {"to_gpu": "to the GPU", "to_cpu": "to the CPU"}


def printable(text: str) -> str:
    """Names come from the model, and must not drive the terminal."""
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)  # in a pipe, a row stays on one line
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def placement_summary(report: Report) -> str:
    on_gpu = sum(node.device == "gpu" for node in report.nodes)
    return (
        f"{counted(len(report.nodes), 'node')}: {on_gpu} on the GPU, {len(report.nodes) - on_gpu} on the CPU; "
        f"{counted(len(report.copies), 'interior copy', 'interior copies')}"
    )


def print_copies(report: Report, launches: Launches | None = None) -> None:
    for number, copy in enumerate(report.copies, 1):
        print(printable(f"Copy {number}: '{copy.value}' {DIRECTIONS[copy.direction]}"))
        print(printable(f"  size:   {copy.size}"))
        if hint := launches and size_hint(copy, launches):
            print(printable(f"          {hint}"))
        for other in copy.sharers:
            print(printable(f"  with:   '{other.value}', in the same download: {other.size}"))
        print(printable(f"  cause:  {copy.reason}"))
        print(printable(f"  remedy: {copy.remedy}"))


def print_launches(launches: Launches) -> None:
    def row(operator: str, x: Counts) -> tuple[str, ...]:
        pairs = (x.launches - x.copies, x.bytes - x.copy_bytes), (x.copies, x.copy_bytes), (x.skipped, x.skipped_bytes)
        return operator, *(cell if n else "" for n, nbytes in pairs for cell in (f"{n:,}", describe_bytes(nbytes)))

    if launches.by_operator:
        rows = (row(*each) for each in (*launches.by_operator.items(), ("all", launches.total)))
        print()
        print_table(("operator", "computing", "bytes", "pure copies", "bytes", "skipped on a repeat", "bytes"), rows)
        print()
    for note in notes(launches):
        print(printable(note))


def describe_device(session: InferenceSession) -> str:
    return session.loaded_model.description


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


def is_real_gpu(session: InferenceSession) -> bool:
    """Times are labelled unless the driver names one of NVIDIA's cards."""
    return re.search("NVIDIA|Tesla|Quadro|GeForce|GRID|Orin", describe_device(session)) is not None
