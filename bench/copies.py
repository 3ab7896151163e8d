"""Prints the page of interior copies for the ten real models, beside ONNX Runtime's.

python -m bench.copies > docs/copies.md
"""

from __future__ import annotations

import argparse
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from gpu_ep.provider import GpuProvider
from partitioner import Settings, partition
from partitioner.placement import Role
from partitioner.report import Copy
from tests.support.backends import open_session

from . import corpus

# From the plans that onnxruntime-gpu 1.32.0 makes for its CUDA provider: Memcpy nodes, and read-backs within NonZero.
ONNX_RUNTIME = {
    "minilm": (0, 0), "minilm-fp16": (0, 0), "minilm-int8": (84, 0), "distilbert": (1, 0), "bert-base": (0, 0),
    "distilgpt2": (2, 0), "whisper-encoder": (0, 0), "resnet50": (0, 0), "resnet50-qdq": (54, 0), "piper": (28, 12),
}  # fmt: skip
_INTRODUCTION = """\
An interior copy is a transfer between host and device other than the feeds and the fetches. `python -m bench.copies`
makes this page from the [real models](testing.md#real-models), and `gpu-ep explain` tells the same of any model."""
_SOURCES = """\
ONNX Runtime's figures are recorded, not measured by that command. They count the Memcpy nodes in the plans of
onnxruntime-gpu 1.32.0's CUDA provider, and the read-backs that its NonZero kernel makes besides. Ours come from the
placed graph. A model that has any value to copy is also run on its stored inputs, and its figure is the largest
`last_run.interior_copies`, since read-backs that are ready together share one transfer. CPU nodes leave out shape
arithmetic."""
_NODE = re.compile(r"node '.*?' \((\w+)\)")
_DIRECTIONS = {"to_gpu": "to the GPU", "to_cpu": "to the CPU"}


def _transfers(name: str, device: str) -> int:
    session, most = open_session(corpus.model_path(name), device), 0
    for feeds in corpus.stored_feeds(name):
        session.run(None, feeds)
        most = max(most, session.last_run.interior_copies)
    return most


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _table(*headings: str) -> list[str]:
    return [_row(*headings), f"|{'---|' * len(headings)}"]


def _causes(name: str, copies: list[Copy]) -> Iterator[str]:
    """One row for the values whose reasons differ only in the names of nodes."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for copy in copies:
        alike[_DIRECTIONS[copy.direction], _NODE.sub(r"\1", copy.reason)].append(f"`{copy.value}`")
    for (direction, cause), values in alike.items():
        yield _row(name, len(values), direction, cause, ", ".join(values))


def page(device: str) -> str:
    counts = _table("Model", "ONNX Runtime's copies", "Our copies", "Values that they carry", "CPU nodes")
    causes = _table("Model", "Values", "Direction", "Cause", "Names")
    for name, (theirs, hidden) in ONNX_RUNTIME.items():
        placed = partition(corpus.model_path(name), GpuProvider(), Settings())
        copies, on_cpu = placed.report.copies, sum(each.role is Role.CPU for each in placed.placements.values())
        ours = _transfers(name, device) if copies else 0
        counts.append(_row(name, f"{theirs}, and {hidden} read-backs" if hidden else theirs, ours, len(copies), on_cpu))
        causes += _causes(name, copies)
    introduction, sources = (textwrap.fill(text, 120, break_on_hyphens=False) for text in (_INTRODUCTION, _SOURCES))
    parts = ["# Copies", introduction, "\n".join(counts), sources, "## Why each one remains", "\n".join(causes)]
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("emulated", "cuda"), default="emulated")
    print(page(parser.parse_args().device))


if __name__ == "__main__":
    main()
