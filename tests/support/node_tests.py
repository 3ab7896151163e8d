"""ONNX's own node tests, run through `gpu_ep.backend` and judged by onnx's runner."""

import functools
import re
import warnings
from typing import NamedTuple

import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from gpu_ep import backend
from tests.support.backends import BACKENDS, open_session


class Exclusion(NamedTuple):
    """Every test that it matches must fail, unless that is left to chance."""

    pattern: str
    reason: str
    devices: tuple = BACKENDS
    by_chance: bool = False


_DRAWN = "It expects the numbers that NumPy's generator drew, which ONNX does not specify."
_ROUNDED = "It allows one float16 step from a result that was itself rounded at each stage. A few elements are two off."
EXCLUSIONS = [
    Exclusion("bernoulli(_double)?(_expanded)?", _DRAWN, by_chance=True),
    Exclusion("bernoulli_seed(_expanded)?|training_dropout(_default)?(_mask)?", _DRAWN),
    Exclusion(
        "logsoftmax_small_log_probability_.*_expanded(_ver18)?",
        "The graph spells out log(1 + x) for an x below the type's precision. LogSoftmax itself passes.",
    ),
    Exclusion("loop16_seq_none", "onnx's runner cannot compare a sequence that holds a scalar, even with itself."),
    Exclusion(
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        "It counts what a window overhangs the padding by. onnxruntime does not, and gpu-ep agrees with onnxruntime.",
    ),
    Exclusion(
        "dft_inverse(_opset19)?",
        "It expects NumPy's rounding error of 2e-7, to within 1e-7, where the GPU gives the exact 0.",
        devices=("emulated", "cuda"),
    ),
    Exclusion("attention_4d_causal_fp16_expanded", _ROUNDED),
    Exclusion("attention_4d_causal_fp16", _ROUNDED, devices=("cpu",)),
]


@functools.cache
def node_tests():
    """onnx computes them on import, which takes seconds, so no test may ask for them while it is collected."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {test.name: test for test in sorted(load_model_tests(kind="node"), key=lambda test: test.name)}


def find_exclusion(name, device):
    matches = (each for each in EXCLUSIONS if device in each.devices and re.fullmatch(f"test_({each.pattern})", name))
    return next(matches, None)


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


class Outcome(NamedTuple):
    failure: str | None
    cpu_nodes: int | None
    exclusion: Exclusion | None

    @property
    def passes(self):
        return not (self.failure or self.exclusion)

    @property
    def surprise(self):
        if self.exclusion is None:
            return self.failure
        return None if self.failure or self.exclusion.by_chance else "passes, but is excluded"


def run_node_test(name, device):
    """A test that falls back on onnx's evaluator fails."""
    test, exclusion = node_tests()[name], find_exclusion(name, device)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*onnx.reference")
            prepared = backend.BackendRep(open_session(test.model.SerializeToString(), device))
            for inputs, expected in test.data_sets:
                outputs = prepared.run(_arrays(inputs))
                Runner.assert_similar_outputs(_arrays(expected), outputs, test.rtol, test.atol)
    except Exception as error:
        return Outcome(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", None, exclusion)
    return Outcome(None, prepared.session.last_run.cpu_nodes, exclusion)
