"""ONNX's own node tests, run through `gpu_ep.backend` and judged by onnx's runner."""

import functools
import re
import warnings

import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from gpu_ep import backend
from tests.support.backends import open_session

# The tests that fail, by a pattern for their whole names. Every test that a pattern matches must fail.
EXCLUDED = {}


@functools.cache
def node_tests():
    """onnx computes them on import, which takes seconds, so no test may ask for them while it is collected."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {test.name: test for test in sorted(load_model_tests(kind="node"), key=lambda test: test.name)}


def why_excluded(name):
    return next((reason for pattern, reason in EXCLUDED.items() if re.fullmatch(pattern, name)), None)


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def run_node_test(test, device):
    """Returns what is wrong, or None, and how many nodes ran on the CPU. Using onnx's evaluator is wrong."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*onnx.reference")
            prepared = backend.BackendRep(open_session(test.model.SerializeToString(), device))
            for inputs, expected in test.data_sets:
                outputs = prepared.run(_arrays(inputs))
                Runner.assert_similar_outputs(_arrays(expected), outputs, test.rtol, test.atol)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", None
    return None, prepared.session.last_run.cpu_nodes
