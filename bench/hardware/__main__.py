"""Checks every kernel on this machine's GPU, then times models beside PyTorch. It needs no network."""

import argparse
import os
import sys
import time
from collections.abc import Sequence

from gpu_ep.cli.tables import print_table

from .stages import run_stage, serve
from .table import COLUMNS, LEGEND, TARGETS, add_ratios, tabulate

BUDGET_SECONDS = 585  # for all stages
_SMALL_STAGE_SECONDS = 900  # a software device translates each kernel when it first runs
_CASES = "kernels.check_kernels"

# Each is MODULE.FUNCTION and its arguments, with the seconds that are kept for it. The most valuable come first.
STAGES = {
    "models.time_ours bert-base": 45,
    "models.time_pytorch bert-base": 20,
    "models.time_ours resnet50": 40,
    "models.time_pytorch resnet50": 45,
    _CASES: 120,
    "decoders.time_llama": 45,
    "models.time_pytorch bert-base compiled": 50,
    "traffic.check_patches": 12,
    "kernels.check_large_offsets": 8,
    "models.time_ours gpt2-step": 25,
    "models.time_pytorch gpt2-step": 12,
    "bandwidth.measure_bandwidth": 20,
    "models.time_ours minilm": 15,
    "models.time_pytorch minilm": 10,
    "traffic.time_mixed minilm": 15,
    "traffic.time_mixed bert-base": 25,
    "models.time_pytorch gpt2-step compiled": 28,
    "models.time_ours detector": 15,
    "models.time_pytorch detector": 9,
    "models.time_ours unet": 15,
    "models.time_pytorch unet": 9,
}
_SMALL_STAGES = [
    *(
        f"models.{function} small-{model}"
        for model in ("encoder", "resnet", "decoder", "detector", "unet")
        for function in ("time_ours", "time_pytorch")
    ),
    *(stage for stage in STAGES if " " not in stage),
    "traffic.time_mixed small-encoder",
    "models.time_pytorch small-encoder compiled",
]


def allowance(later: Sequence[str], seconds_left: float) -> float:
    """A stage may take all that is not kept for later ones, so what one saves goes to the next."""
    return seconds_left - sum(STAGES[stage] for stage in later)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.hardware", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models and few repeats, to test the check itself")
    parser.add_argument("--only", metavar="TEXT", action="append", help="run the stages with this in their names")
    parser.add_argument("--spread", type=int, default=1, metavar="N", help="load every operator case, but run one in N")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.spread < 1:
        parser.error("--spread expects 1 or more")
    if arguments.stage:
        serve(arguments.stage, arguments.small)
        return 0

    deadline, cells, small = time.monotonic() + BUDGET_SECONDS, [], arguments.small
    stages = [each for each in (_SMALL_STAGES if small else STAGES) if any(x in each for x in arguments.only or [""])]
    for number, stage in enumerate(stages, 1):
        print(f"running {stage}", file=sys.stderr, flush=True)
        seconds = _SMALL_STAGE_SECONDS if small else allowance(stages[number:], deadline - time.monotonic())
        command = [sys.executable, "-m", __package__, "--stage", stage, *["--small"] * small]
        cells += run_stage(stage, command, seconds, {"spread": arguments.spread} if stage == _CASES else {})

    table, emulated = tabulate(cells), bool(os.environ.get("SOFTGPU"))
    if not emulated:
        add_ratios(table)
    print_table(("", *COLUMNS), ((row, *(texts.get(each, "") for each in COLUMNS)) for row, texts in table.items()))
    print(LEGEND)
    print("This ran on a software device: none of these times or rates is a GPU's." if emulated else TARGETS)
    return not cells or any(cell.failed for cell in cells)


if __name__ == "__main__":
    sys.exit(main())
