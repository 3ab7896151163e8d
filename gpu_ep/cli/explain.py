"""`gpu-ep explain`: where each node runs and why, each copy with its cause, and the launches. It needs no device."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path

from cpu_ep import errors
from partitioner import partition
from partitioner.graph.report import PlacedNode, Report
from partitioner.saving.save import check_destination, writing

from ..diagnostics.copy_sizes import with_exact_sizes
from ..diagnostics.launches import Launches, count_launches
from ..diagnostics.launches.wording import summary
from ..diagnostics.page import render_page
from ..diagnostics.page.drawing import require_graphviz
from ..ops.provider import GpuProvider
from ..options import parse_cuda_options, partition_settings
from ..values.feeds import listed
from .loading import check_dim_names, cuda_options, model_path, session_options
from .tables import (
    DIRECTIONS,
    counted,
    placement_summary,
    print_copies,
    print_json,
    print_launches,
    print_table,
    printable,
)

_MOST_NAMED = 8  # copies, in an error


def explain(arguments: Namespace) -> None:
    if arguments.html:
        require_graphviz()  # before a download or a long load
    settings = partition_settings(session_options(arguments), parse_cuda_options(cuda_options(arguments)))
    settings = replace(settings, names_removed=bool(arguments.html or arguments.json))
    source = model_path(arguments.model)
    placed = with_exact_sizes(partition(source, GpuProvider(), settings))
    check_dim_names(arguments, placed.signature.symbols)
    report, launches = placed.report, count_launches(placed)
    if arguments.html:
        page = render_page(_title(arguments.model), placed, launches)
        path = Path(arguments.html)
        with writing(arguments.html):
            check_destination(path, source, in_place=True)
            path.write_text(page, encoding="utf-8", newline="\n")
    if arguments.json:
        print_json(asdict(report) | {"launches": asdict(launches)})
    elif arguments.html:
        print(f"{printable(summary(launches))}\n{placement_summary(report)}\nWrote {printable(arguments.html)}")
    else:
        _print_report(report, launches)
    if arguments.max_copies is not None and len(report.copies) > arguments.max_copies:
        copies = counted(len(report.copies), "interior copy", "interior copies")
        named = [f"'{copy.value}' {DIRECTIONS[copy.direction]}" for copy in report.copies[:_MOST_NAMED]]
        names = ", ".join(named) + (f" and {others} more" if (others := len(report.copies) - len(named)) else "")
        unprinted = f": {names}" if arguments.html else ""
        raise errors.Error(f"the model has {copies}; --max-copies allows {arguments.max_copies}{unprinted}")


def _title(model: str) -> str:
    """Pages get shared, and need not give away a whole path."""
    return model if model.startswith("hf:") else "/".join(Path(model).parts[-2:])


def _sources(node: PlacedNode) -> str:
    return f" ({counted(len(node.sources), 'node')}, from '{node.sources[0]}')" if len(node.sources) > 1 else ""


def _print_report(report: Report, launches: Launches) -> None:
    rows = ((node.name, node.op, node.device, node.reason + _sources(node)) for node in report.nodes)
    print_table(("node", "operator", "device", "reason"), rows)
    print()
    if report.removed:
        print("Nodes removed at load: " + ", ".join(f"{count} {cause}" for cause, count in report.removed.items()))
    for change in report.rewritten:
        print(printable(f"Rewrote '{change.node}' ({change.rewrite}): {change.effect}"))
    print(printable(f"Feeds uploaded: {listed(report.feeds)}"))
    print(printable(f"Fetches downloaded: {listed(report.fetches)}"))
    for argument in report.arguments:
        print(printable(f"Passed as an argument, with no copy: '{argument.value}', {argument.reason}"))
    declined = defaultdict(list)
    for each in report.declined:
        declined[each.fusion, each.reason].append(each.node)
    for (fusion, reason), (first, *others) in declined.items():
        print(printable(f"Declined {fusion} at '{first}'{f' and {len(others)} more' if others else ''}: {reason}"))
    print_copies(report, launches)
    print_launches(launches)
    print(printable(summary(launches)))
    print(placement_summary(report))
