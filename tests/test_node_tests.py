"""ONNX's node tests: all on the CPU provider, and a spread on the devices. `bench.node_tests` runs all everywhere."""

import unittest
import warnings

from onnx.backend.test import BackendTest

from gpu_ep import backend
from tests.support.marks import needs_opset_29
from tests.support.node_tests import node_tests, run_node_test

SPREAD_STEP = 22
LEAST_PASSING, LEAST_ON_THE_GPU = 2100 / 2228, 1700 / 2228


def run(names, device):
    outcomes = {name: run_node_test(name, device) for name in names}
    assert {name: outcome.surprise for name, outcome in outcomes.items() if outcome.surprise} == {}
    return list(outcomes.values())


@needs_opset_29
def test_all_on_the_cpu_provider():
    outcomes = run(node_tests(), "cpu")
    assert sum(outcome.passes for outcome in outcomes) >= LEAST_PASSING * len(outcomes) > 1000


@needs_opset_29
def test_a_spread_on_a_device(device):
    outcomes = run(list(node_tests())[::SPREAD_STEP], device)
    assert sum(outcome.passes and not outcome.cpu_nodes for outcome in outcomes) >= LEAST_ON_THE_GPU * len(outcomes)


def test_onnxs_own_runner_takes_the_module(monkeypatch):
    monkeypatch.setenv("GPU_EP_DEVICE", "emulated")
    with warnings.catch_warnings(action="ignore"):
        tests = BackendTest(backend).include("^test_(abs|sign_model)_(cpu|cuda)$").test_suite
    result = tests.run(unittest.TestResult())
    assert (result.errors, result.failures) == ([], [])
    assert result.testsRun - len(result.skipped) == 4
