"""Masks and biases that attention reads in place: bad indices, new lengths, and what is declined."""

import numpy as np
import pytest

import gpu_ep
from partitioner import Settings, partition
from partitioner.graph.nodes import known_dims
from tests.cases import CASES
from tests.cases.attention.attention import qkv
from tests.cases.attention.masks import padding, size
from tests.cases.attention.reshaped_scores import products, sizes
from tests.cases.case import Case
from tests.support.backends import explain, open_session
from tests.support.builder import Graph
from tests.support.oracle import assert_close, run_onnxruntime

MASKED = ["masks/mask-by-coordinates", "masks/mask-by-flat-index"]


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("shape", [(2, 69), (1, 70), (2, 0)])
def test_a_mask_that_is_too_small_is_an_error(name, shape, device):
    model, feeds = CASES[name].build()
    session = open_session(model, device)
    session.run(None, feeds)
    with pytest.raises(gpu_ep.InvalidArgument, match=r"\(Gather(ND)?\).*index \d+ is out of bounds for an axis"):
        session.run(None, feeds | {"x3": padding(*shape)})


@pytest.mark.parametrize("name", MASKED)
def test_each_new_length_takes_one_launch_and_no_new_plan(name, device):
    model, _ = CASES[name].build()
    session = open_session(model, device)
    for keys in range(20, 25):
        feeds = {f"x{n}": x for n, x in enumerate([*qkv(1, keys, 16), padding(2, keys)])}
        assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
        assert (session.last_run.launches, session.last_run.plans_made) == (1, keys == 20)


def test_an_index_beyond_a_gathered_table_is_an_error(device):
    model, feeds = CASES["reshaped_scores/gathered-from-narrower-tables"].build()
    with pytest.raises(gpu_ep.InvalidArgument, match="index 8 is out of bounds for an axis of size 8"):
        open_session(model, device).run(None, feeds | {"x5": np.full_like(feeds["x5"], 8)})


@pytest.mark.parametrize(("axes", "head"), [((0, 1), 16), ((1, 0), None)])
def test_a_heads_size_is_known_at_load_if_the_other_sizes_stay_in_place(axes, head):
    g = Graph()
    x = g.input("x", ["batch", "length", 48])
    y = g.Reshape(x, sizes(g, *[size(g, x, axis) for axis in axes], 3, -1))
    assert known_dims(partition(g.model(y), None, Settings()).graph.outputs[0])[3] == head


def in_two_shapes(g, q, k, v):
    scores = products(g, q, k)
    return g.MatMul(g.Softmax(g.Add(scores, g.Reshape(scores, [2, 1, 4, 6]))), v)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (CASES["reshaped_scores/gathered-from-the-end"], "no Clip keeps its indices within the table"),
        (Case(in_two_shapes, *qkv(4, 6, 16, batch=(2,))), "the scores are read in more than one shape"),
    ],
)
def test_what_is_declined_says_why(case, reason):
    assert {each.reason for each in explain(case.build()[0]).declined} == {reason}


@pytest.mark.parametrize(
    ("name", "operator", "is_there"),
    [
        ("masks/bucketed-bias", "Distances", True),
        ("masks/sliced-distances", "Distances", False),
        ("masks/distances-along-one-axis", "Distances", False),
        ("masks/uneven-indices", "StridedGather", False),
        ("reshaped_scores/rows-are-cut-anew", "Attention", True),
    ],
)
def test_what_is_recognised(name, operator, is_there):
    assert (operator in {node.op for node in explain(CASES[name].build()[0]).nodes}) == is_there
