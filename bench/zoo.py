"""Checks small models of many architectures: their launches, their bytes, their results, and their plans.

python -m bench.zoo [NAME...] --device cpu emulated cuda [--precision float16]

Launches and bytes are those of the second stored case. Results are compared with the stored outputs, and with
onnxruntime at other shapes. Plans are those that 40 new shapes make.
"""

import argparse
import sys
from typing import NamedTuple

from gpu_ep.cli.tables import print_table
from gpu_ep.diagnostics.launches.planning import operand_bytes
from gpu_ep.options import PRECISIONS
from tests.support.backends import BACKENDS, open_session
from tests.support.fresh_plans import checking_plans, launching_nothing
from tests.support.oracle import run_onnxruntime

from . import corpus
from .operands import planned_steps
from .plans import fitting


class _Limits(NamedTuple):
    launches: int  # float16 may take a tenth more
    operand_bytes: int


_MODELS = {
    "modernbert": _Limits(24, 7_003_814),
    "deberta": _Limits(28, 10_351_896),
    "qwen3": _Limits(26, 3_316_740),
    "gemma2": _Limits(28, 3_364_612),
    "bloom": _Limits(26, 2_190_528),
    "gptj": _Limits(22, 2_194_836),
    "t5-decoder": _Limits(36, 2_647_626),
    "clip": _Limits(50, 5_959_532),
    "swin": _Limits(46, 10_253_120),
    "convnext": _Limits(30, 4_670_528),
    "efficientnet": _Limits(34, 11_083_840),
    "sam-encoder": _Limits(32, 10_766_720),
    "sd-unet": _Limits(150, 17_043_544),
    "sd-vae": _Limits(46, 84_103_004),
    "rt-detr": _Limits(165, 9_253_202),
}
_OTHER_SHAPES, _NEW_SHAPES, _MOST_PLANS = 3, 40, 12
_SIZES = {"batch": (1, 2, 3, 5), "length": range(3, 60), "past": range(1, 60)}


def check(name: str, device: str, precision: str) -> tuple[str, ...]:
    folder, most = f"zoo-{name}", _MODELS[name]
    path, stored = corpus.model_path(folder), corpus.stored_feeds(folder)
    session, problems = open_session(path, device, precision=precision), []
    ports = session._loaded.signature.inputs
    side = stored[0][ports[0].name].shape[-1]  # of an image, or of the far smaller latents
    sizes = _SIZES | {"side": (side, side + 8, side + 16) if side > 16 else (4, 8, 12)}

    names = [port.name for port in session.get_outputs()]
    cases = [(feeds, [want[x] for x in names]) for feeds, want in zip(stored, corpus.stored_outputs(folder))]
    cases += [(feeds, run_onnxruntime(path, feeds)) for feeds in fitting(ports, stored[1], _OTHER_SHAPES, sizes)]
    errors: list[float] = []
    for feeds, want in (*cases, cases[1], cases[1]):
        errors += map(corpus.relative_error, session.run(None, feeds), want)
    if not max(errors) <= (tolerance := corpus.tolerance(folder, precision)):
        problems.append(f"the error is above {tolerance}")
    if device == "cpu":
        return name, device, f"{max(errors):.1e}", "", "", "", "; ".join(problems) or "ok"

    repeat, allowed = session.last_run, most.launches * (11 if precision == "float16" else 10) // 10
    nbytes = sum(map(operand_bytes, planned_steps(path, stored[1], precision)))
    with checking_plans() as oracle, launching_nothing():
        session = open_session(path, device, precision=precision)
        for feeds in fitting(ports, stored[1], _NEW_SHAPES, sizes):
            session.run(None, feeds)
    limits = {
        "launches": (repeat.launches, allowed),
        "bytes": (nbytes, most.operand_bytes),
        "plans": (oracle.made, _MOST_PLANS),
        "CPU nodes and interior copies": (repeat.cpu_nodes + repeat.interior_copies, 0),
    }
    problems += [f"expected at most {limit:,} {what}" for what, (count, limit) in limits.items() if count > limit]
    counts = str(repeat.launches), f"{nbytes / 1e6:.1f}", str(oracle.made)
    return name, device, f"{max(errors):.1e}", *counts, "; ".join(problems) or "ok"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="NAME", help=", ".join(_MODELS))
    parser.add_argument("--device", nargs="+", choices=BACKENDS, default=["cuda"])
    parser.add_argument("--precision", choices=PRECISIONS, default=PRECISIONS[0])
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - _MODELS.keys():
        parser.error(f"there is no model '{min(unknown)}'")
    rows = [check(name, x, arguments.precision) for name in arguments.models or _MODELS for x in arguments.device]
    print_table(("model", "device", "error", "launches", "MB of operands", "plans", ""), rows)
    return any(row[-1] != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
