"""Runs ONNX's node tests on the CPU provider, the emulated device and CUDA, and prints the counts and failures."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence

from tests.support.backends import BACKENDS, why_no_cuda, working_backends
from tests.support.node_tests import node_tests, run_node_test


def run_all(names: Sequence[str], device: str, verbose: bool) -> int:
    """Returns the number of surprises: failures that are not excluded, and exclusions that pass."""
    passed = on_gpu = excluded = surprises = 0
    for name in names:
        outcome = run_node_test(name, device)
        passed += outcome.passes
        on_gpu += outcome.passes and not outcome.cpu_nodes
        excluded += outcome.exclusion is not None
        surprises += outcome.surprise is not None
        note = outcome.surprise
        if verbose and not note and outcome.exclusion:
            note = f"excluded. {outcome.exclusion.reason}"
        elif verbose and not note and outcome.cpu_nodes and device != "cpu":
            note = f"cpu_nodes is {outcome.cpu_nodes}"
        if note:
            print(f"{device}: {name}: {note}", flush=True)
    placed = "" if device == "cpu" else f", {on_gpu:,} of them with cpu_nodes 0"
    print(f"{device}: {passed:,} of {len(names):,} pass{placed}; {excluded} excluded, {surprises} unexpected")
    return surprises


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", dest="pattern", default="", help="only tests whose names hold this regular expression")
    parser.add_argument("--device", nargs="+", choices=BACKENDS, help="default: all that can start")
    parser.add_argument("-v", "--verbose", action="store_true", help="also list exclusions, and tests with CPU nodes")
    arguments = parser.parse_args()
    names = [name for name in node_tests() if re.search(arguments.pattern, name)]
    if not names:
        parser.error(f"no test's name holds '{arguments.pattern}'")
    if not arguments.device and why_no_cuda():
        print(f"cuda: skipped, since {why_no_cuda()}")
    devices = arguments.device or working_backends()
    return int(sum(run_all(names, device, arguments.verbose) for device in devices) > 0)


if __name__ == "__main__":
    sys.exit(main())
