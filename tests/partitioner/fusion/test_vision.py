"""What `explain` says of vision blocks. Their results and launches are checked by their rows."""

import pytest

import gpu_ep
from tests.cases import CASES
from tests.cases.case import normal
from tests.support.backends import explain, open_session
from tests.support.builder import Graph
from tests.support.oracle import assert_close

DECLINED = {
    "deformable/one-level-is-nearest": "not bilinear",
    "deformable/one-level-is-aligned": "levels differ",
    "deformable/samples-are-read-twice": "read elsewhere",
    "blocks/summed-crosswise": "no window holds the others",
    "blocks/summed-in-other-groups": "no window holds the others",
    "blocks/summed-between-the-taps": "no window holds the others",
    "blocks/summed-by-broadcasting": "no window holds the others",
    "blocks/summed-branch-is-read-twice": "read elsewhere",
    "blocks/siblings-before-windows": "would need a copy",
    "blocks/excited-too-wide": "wider than 512",
    "blocks/excited-means-are-read-twice": "read elsewhere",
}


@pytest.mark.parametrize("name", DECLINED)
def test_a_look_alike_is_declined_with_its_reason(name):
    (declined,) = explain(CASES[name].build()[0]).declined
    assert DECLINED[name] in declined.reason


@pytest.mark.parametrize("name", ["excited", "excited-channels-first", "depthwise-PRelu-and-norm"])
def test_a_block_runs_in_precision_float16(name, device):
    case = CASES[f"blocks/{name}"]
    model, feeds = case.build()
    assert_close(open_session(model, device, precision="float16").run(None, feeds), case.expected(), 1e-2)


def test_means_that_are_reshaped_for_one_image_refuse_two(device):
    g = Graph()
    means = g.Reshape(g.GlobalAveragePool(g.input("x", ["n", 8, 3, 3])), [1, 8])
    session = open_session(g.model(g.MatMul(g.Relu(g.MatMul(means, normal(8, 4))), normal(4, 8))), device)
    with pytest.raises(gpu_ep.InvalidArgument, match="cannot reshape"):
        session.run(None, {"x": normal(2, 8, 3, 3)})
