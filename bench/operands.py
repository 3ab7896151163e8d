"""Counts a real model's launches and the bytes of their operands, from its plan. It needs no GPU, and runs nothing.

python -m bench.operands resnet50-qdq [--batch 32] [--precision float16] [--launches]

Each tensor counts once for each launch or library call that reads or writes it: the least that they can move.
"""

import argparse
import sys
from math import prod
from typing import Any
from unittest import mock

import numpy as np

from cpu_ep.shapes.size import peek
from gpu_ep.cli.tables import print_table
from gpu_ep.diagnostics.launches.planning import operand_bytes
from gpu_ep.executor.plan import planner
from gpu_ep.executor.plan.table import Table
from gpu_ep.lowering.steps import Launch, Step
from gpu_ep.options import PRECISIONS
from tests.support.backends import open_session
from tests.support.fresh_plans import launching_nothing

from . import corpus

_MOST_BYTES = {("resnet50-qdq", 32): 1.2e9}


def planned_steps(model: Any, feeds: dict[str, Any], precision: str) -> list[Step]:
    with launching_nothing(), mock.patch.object(planner, "Table", side_effect=Table) as table:
        open_session(model, "emulated", precision=precision).run(None, feeds)
    return [step for call in table.call_args_list for step in call.args[0]]


def kernel_name(launch: Launch) -> str:
    kernel = launch.kernel
    return kernel if isinstance(kernel, str) else kernel._replace(width=peek(kernel.width)).name


def _line(step: Step) -> tuple[str, ...]:
    megabytes = f"{operand_bytes(step) / 1e6:.2f}"
    if isinstance(step, Launch):
        return kernel_name(step), str(prod(map(peek, step.geometry[:3]))), megabytes
    return type(step.problem).__name__, "", megabytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--precision", choices=PRECISIONS, default=PRECISIONS[0])
    parser.add_argument("--launches", action="store_true", help="also list each launch")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.models:
        feeds = {key: np.repeat(x[:1], arguments.batch, 0) for key, x in corpus.stored_feeds(name)[0].items()}
        steps = planned_steps(corpus.model_path(name), feeds, arguments.precision)
        if arguments.launches:
            print_table(("kernel", "blocks", "MB"), map(_line, steps))
        total = sum(map(operand_bytes, steps))
        most = _MOST_BYTES.get((name, arguments.batch), total)
        verdict = "ok" if total <= most else f"expected at most {most / 1e9} GB"
        rows.append((name, str(arguments.batch), str(len(steps)), f"{total / 1e9:.3f}", verdict))
    print_table(("model", "batch", "launches", "GB of operands", ""), rows)
    return any(row[-1] != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
