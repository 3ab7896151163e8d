"""onnxruntime's CPU provider, with its optimisations off, and the comparison with it."""

import numpy as np
import pytest

_TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}


def run_onnxruntime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def assert_close(got, want, tolerance=None):
    """Floats may differ by `tolerance` times the largest finite value; shapes, types and the rest are exact."""
    assert len(got) == len(want)
    for ours, theirs in zip(got, want):
        if type(ours) is list:
            assert type(theirs) is list
            assert_close(ours, theirs, tolerance)
            continue
        if ours is None or type(ours) is dict:
            assert ours == pytest.approx(theirs, abs=tolerance or 1e-5)
            continue
        theirs = np.asarray(theirs)
        assert type(ours) is np.ndarray
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (ours.shape, ours.dtype, theirs.shape)
        if ours.dtype.name in _TOLERANCES:
            relative = _TOLERANCES[ours.dtype.name] if tolerance is None else tolerance
            with np.errstate(invalid="ignore"):  # a signalling NaN
                ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=relative * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)
