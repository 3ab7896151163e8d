"""Runs ONNX's node tests on the CPU provider, the emulated device and CUDA, and prints the counts and failures."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence

from tests.support.backends import why_no_cuda
from tests.support.node_tests import node_tests, run_node_test, why_excluded

DEVICES = ("cpu", "emulated", "cuda")


def run_all(names: Sequence[str], device: str, verbose: bool) -> int:
    """Returns the number of surprises: failures that are not excluded, and exclusions that pass."""
    passed = on_gpu = surprises = 0
    for name in names:
        (failure, cpu_nodes), excuse = run_node_test(node_tests()[name], device), why_excluded(name)
        passed += failure is None
        on_gpu += cpu_nodes == 0
        if bool(failure) != bool(excuse):
            surprises += 1
            print(f"{device}: {name}: {failure or 'passes, but is excluded'}", flush=True)
        elif verbose and (excuse or (cpu_nodes and device != "cpu")):
            print(f"{device}: {name}: {f'excluded: {excuse}' if excuse else f'cpu_nodes {cpu_nodes}'}", flush=True)
    placed = "" if device == "cpu" else f", {on_gpu:,} of them with cpu_nodes 0"
    excluded = sum(why_excluded(name) is not None for name in names)
    print(f"{device}: {passed:,} of {len(names):,} pass{placed}; {excluded} excluded, {surprises} unexpected")
    return surprises


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", dest="pattern", default="", help="only tests whose names hold this regular expression")
    parser.add_argument("--device", nargs="+", choices=DEVICES, help="default: all that can start")
    parser.add_argument("-v", "--verbose", action="store_true", help="also list exclusions, and tests with CPU nodes")
    arguments = parser.parse_args()
    names = [name for name in node_tests() if re.search(arguments.pattern, name)]
    if not names:
        parser.error(f"no test's name holds '{arguments.pattern}'")
    if not arguments.device and why_no_cuda():
        print(f"cuda: skipped, since {why_no_cuda()}")
    devices = arguments.device or [device for device in DEVICES if device != "cuda" or not why_no_cuda()]
    return int(sum(run_all(names, device, arguments.verbose) for device in devices) > 0)


if __name__ == "__main__":
    sys.exit(main())
