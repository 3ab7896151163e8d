"""Operands that do not fit an indexing operator fail the run, on every backend, and the error names the node."""

import numpy as np
import pytest

import gpu_ep
from tests.cases.case import Case, f32, normal
from tests.support.backends import open_session

BAD = {
    "index 5 is out of bounds": Case("ScatterND", normal(5, 2), np.array([[0], [5]]), normal(2, 2)),
    "index -6 is out of bounds": Case("ScatterElements", normal(5), np.array([-6, 0]), normal(2), reduction="add"),
    "do not fit data": Case("ScatterND", normal(5, 2), np.array([[0]]), normal(1, 3)),
    "the reduction is 'xor'": Case("ScatterElements", normal(5), np.array([0]), normal(1), reduction="xor"),
    "write index 3": Case("TensorScatter", normal(1, 4, 2), normal(1, 2, 2), np.array([3]), opset=24),
    "has length 4": Case("ReverseSequence", normal(3, 2), np.array([1, 4])),
    r"k is \[4\]": Case("TopK", normal(3), np.array([4]), outputs=2),
    "iou_threshold": Case("NonMaxSuppression", normal(1, 3, 4), normal(1, 1, 3), [2], f32(1.5)),
    "do not fit scores": Case("NonMaxSuppression", normal(1, 3, 4), normal(1, 1, 2), [2]),
    "no group -1": Case("GroupedMatMul", normal(1, 2), normal(3, 2, 2), np.array([[1, -1]]), opset=29),
    "disagree about 'j'": Case("Einsum", normal(2, 3), normal(4), equation="ij,j"),
    "square matrices": Case("Det", normal(2, 3)),
}


@pytest.mark.parametrize(("complaint", "case"), BAD.items(), ids=BAD)
def test_the_error_names_the_node(complaint, case, backend):
    model, feeds = case.build()
    with pytest.raises(gpu_ep.InvalidArgument, match=rf"\({case.op}\).*{complaint}"):
        open_session(model, backend).run(None, feeds)
