"""`last_run` against the counts that a software CUDA device takes on its own, below CuPy."""

import pytest

import gpu_ep
from tests.cases.case import normal
from tests.support.backends import open_session
from tests.support.builder import Graph
from tests.support.counters import REPLAY, counted_run, mismatches
from tests.support.networks import encoder, residual_network, sentences
from tests.support.oracle import assert_close

softgpu = pytest.importorskip("softgpu")
pytestmark = pytest.mark.cuda

NETWORKS = {"encoder": (encoder, sentences(2, 9)), "residual": (residual_network, {"image": normal(1, 3, 32, 32)})}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_third_run_is_one_upload_one_graph_and_one_download(name):
    build, feeds = NETWORKS[name]
    session = open_session(build(), "cuda")
    for number in range(1, 5):
        _, seen = counted_run(session, feeds)
        assert mismatches(session.last_run, seen) == {}
        assert seen["library_calls"] > 0
        if number >= 3:
            assert {key: seen[key] for key in REPLAY} == REPLAY


def test_counts_agree_with_cpu_nodes_in_between():
    session = open_session(encoder(), "cuda", cpu="Softmax")
    for _ in range(3):
        _, seen = counted_run(session, sentences(2, 9))
        assert mismatches(session.last_run, seen) == {}
    assert (seen["graph_launches"], seen["h2d_copies"], seen["d2h_copies"]) == (3, 3, 3)


def test_counts_agree_on_new_shapes_which_patch_only_our_own_launches():
    session = open_session(encoder(), "cuda")
    for shape in ((2, 16), (1, 3), (2, 15), (3, 7), (1, 30), (2, 9)):
        _, seen = counted_run(session, sentences(*shape))
        assert mismatches(session.last_run, seen) == {}
    assert {key: seen[key] for key in REPLAY} == REPLAY and not seen["graph_captures"]
    assert 0 < seen["graph_node_updates"] <= seen["kernels_executed"]
    assert seen["api_calls"] <= seen["graph_node_updates"] + 6


def test_a_new_shape_loads_no_module():
    session = open_session(encoder(), "cuda")
    assert [counted_run(session, sentences(*size))[1]["modules_loaded"] for size in ((1, 1), (2, 16), (3, 67))] == [
        0
    ] * 3


def test_running_out_of_memory_is_an_error_that_the_session_survives():
    g = Graph()
    ones = g.Exp(g.Expand(g.input("x", [1]), g.input("n", [1], "int64")))
    session = open_session(g.model(g.ReduceMin(g.CumSum(ones, 0))), "cuda")  # the totals must be stored
    for _ in range(3):
        with pytest.raises(gpu_ep.Fail, match=r"out of memory: cannot allocate 400,000,\d+,\d+ bytes"):
            session.run(None, {"x": [0], "n": [10**11]})
        assert session.run(None, {"x": [0], "n": [9]})[0].tolist() == [1]


def test_tf32_is_used_only_when_asked_for():
    g = Graph()
    a, b = normal(16, 64), normal(64, 16)
    model = g.model(g.MatMul(g.input("a", [16, 64]), b))
    exact, fast = (open_session(model, "cuda", use_tf32=flag).run(None, {"a": a}) for flag in (0, 1))
    assert_close(exact, [a @ b], 1e-6)
    assert_close(fast, [a @ b], 2e-3)
    assert abs(fast[0] - a @ b).max() > 1e-4
