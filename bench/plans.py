"""Walks real models through shapes, and compares each run's plan word by word with one made from plain integers.

python -m bench.plans minilm distilgpt2 piper --device emulated

No kernel runs unless the model's sizes depend on data. `--why` lists the condition behind each further plan.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import gpu_ep
from cpu_ep.dtypes import Array
from gpu_ep.cli.tables import print_table
from gpu_ep.diagnostics.random_inputs import free_axes
from tests.support.backends import explain, open_session
from tests.support.fresh_plans import checking_plans, launching_nothing
from tests.support.walks import walk

from . import corpus

_SIZES = {
    "batch": (0, 1, 1, 1, 2, 3, 8, 12),
    "length": (0, 1, 1, 1, 2, 4, 5, 12, 16, 17, 31, 32, 33, 64, 65, 127),
    "past": (0, 1, 2, 12, 63, 64, 255, 256, 257),
    "side": (32, 40, 48, 64, 65, 72, 96, 128),
}


def fitting(
    ports: Any, stored: Mapping[str, Array], steps: int, choices: Mapping[str, Sequence[int]]
) -> Iterator[dict[str, Array]]:
    """Sizes that belong together: one batch, one length, and a mask that covers the past too."""
    rng, kinds = random.Random(0), {port.name: free_axes(port, ports) for port in ports}
    has_past = any("past" in each for each in kinds.values())
    for _ in range(steps):
        sizes = {kind: rng.choice(options) for kind, options in choices.items()}
        feeds = {}
        for name, x in stored.items():
            own = sizes | {"length": sizes["length"] + sizes["past"] * (has_past and name == "attention_mask")}
            feeds[name] = np.resize(x, [own.get(kind, size) for kind, size in zip(kinds[name], x.shape)])
        yield feeds


def check(name: str, device: str, steps: int, why: bool) -> tuple[str, ...]:
    path, stored = corpus.model_path(name), corpus.stored_feeds(name)
    session, refused = open_session(path, device), 0
    ports = session._loaded.signature.inputs
    free = [(x.name, axis) for x in ports for axis, size in enumerate(x.dims) if not isinstance(size, int)]
    needs_data = bool(explain(path).copies)
    steps = steps // 8 if needs_data else steps
    runs = [*stored, *fitting(ports, stored[-1], steps, _SIZES), *walk(stored[-1], free, steps // 2), *stored]
    with checking_plans() as oracle, contextlib.nullcontext() if needs_data else launching_nothing():
        for feeds in runs:
            try:
                session.run(None, feeds)
            except gpu_ep.InvalidArgument:
                refused += 1
    for condition in session._loaded.conditions() if why else ():
        print(f"{name}: {condition}", file=sys.stderr)
    return name, *map(str, (len(runs), refused, oracle.checked, oracle.made))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", choices=("cuda", "emulated"), default="cuda")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--why", action="store_true")
    arguments = parser.parse_args()
    rows = [check(name, arguments.device, arguments.steps, arguments.why) for name in arguments.models]
    print_table(("model", "shapes", "refused", "plans compared", "plans made"), rows)


if __name__ == "__main__":
    main()
