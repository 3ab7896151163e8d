"""If: what runs, what it costs, and what is refused."""

import numpy as np
import pytest

import gpu_ep
from tests.cases.case import normal
from tests.support.backends import explain, open_session
from tests.support.builder import Graph
from tests.support.control_flow import (
    F32,
    WEIGHT,
    build,
    check,
    flag,
    if_gives_a_shape,
    if_on_a_feed,
    nested_ifs,
    squeeze_if,
    total,
)
from tests.support.oracle import assert_close


@pytest.mark.parametrize("function", [if_on_a_feed, squeeze_if, if_gives_a_shape])
def test_an_if_that_the_host_decides_leaves_one_graph(function, device):
    model = build(function)
    session = open_session(model, device)
    check(session, model)
    assert (session.last_run.graph_launches, session.last_run.uploads, session.last_run.downloads) == (1, 1, 1)


def test_an_if_that_fixed_sizes_decide_is_gone():
    g = Graph()
    report = explain(g.model(*squeeze_if(g, g.input("x", [3, "n"]))))
    assert not {"If", "Squeeze"} & {node.op for node in report.nodes}


def test_a_branch_that_is_not_taken_need_not_fit(backend):
    g = Graph()
    x = g.input("x", [3, 8])
    model = g.model(g.branch(flag(g), lambda b: b.Squeeze(x, [0], name="thin"), lambda b: b.Neg(x)))
    session = open_session(model, backend)
    assert_close(session.run(None, {"x": normal(3, 8), "flag": False}), [-normal(3, 8)])
    with pytest.raises(gpu_ep.InvalidArgument, match=r"'thin' \(Squeeze\)"):
        session.run(None, {"x": normal(3, 8), "flag": True})


def test_a_branch_stays_untaken_when_only_a_later_branch_reads_one_of_its_results(backend):
    g = Graph()
    x = g.input("x", ["n", 8])

    def thin(b):
        row = b.Squeeze(x, [0])
        return row, b.Neg(row)

    first, second = g.branch(g.Equal(g.Gather(g.Shape(x), 0), 1), thin, lambda b: (x, x), outputs=2)
    model = g.model(first, g.branch(flag(g), lambda b: second, lambda b: x))
    check(open_session(model, backend), model)


def test_a_norm_stays_in_its_branch_when_its_sum_is_read_outside(device):
    g, x = Graph(), normal(3, 4)
    total = g.Add(g.input("x", ["n", "width"]), g.input("y", ["n", "width"]))
    chosen = g.branch(flag(g), lambda b: b.LayerNormalization(total, normal(8)), lambda b: b.Neg(total))
    got = open_session(g.model(total, chosen), device).run(None, {"x": x, "y": x, "flag": False})
    assert_close(got, [2 * x, -2 * x])


def test_integer_matmuls_stay_in_their_branches():
    g, weight = Graph(), np.ones((8, 4), np.int8)
    x = g.DequantizeLinear(g.input("x", ["n", 8], "int8"), 0.5)
    branches = [lambda b, w=w: b.MatMul(x, b.DequantizeLinear(w, 0.5)) for w in (weight, -weight)]
    matmuls = [node for node in explain(g.model(g.branch(flag(g), *branches))).nodes if node.op == "IntegerMatMul"]
    assert sorted(node.reason.partition("only if ")[2] for node in matmuls) == ["'flag' is false", "'flag' is true"]


def test_matmuls_of_one_input_are_joined_only_within_a_branch():
    g = Graph()
    x = g.input("x", ["n", 8])

    def both(b):
        return b.Mul(b.MatMul(x, WEIGHT, name="a"), b.MatMul(x, -WEIGHT, name="b"))

    report = explain(g.model(g.branch(flag(g), both, lambda b: b.MatMul(x, 2 * WEIGHT))))
    matmuls = [(node.sources, node.reason.partition("only if ")[2]) for node in report.nodes if "MatMul" in node.op]
    assert matmuls == [(["a", "b"], "'flag' is true"), ([], "'flag' is false")]


def test_a_value_that_later_segments_only_measure_is_not_computed(device):
    g = Graph()
    x = g.input("x", ["n"])
    wide = g.Expand(normal(1, 1 << 16), g.Concat(g.Shape(x), [1], axis=0))
    model = g.model(g.branch(g.Greater(total(g, x), 0.0), lambda b: b.Shape(wide), lambda b: b.Shape(wide, start=1)))
    session = open_session(model, device)
    assert session.run(None, {"x": np.ones(3, F32)})[0].tolist() == [3, 1 << 16]
    assert session.last_run.launches == 2  # the sum with its comparison, and the output


def test_explain_gives_the_conditions_of_a_node():
    reasons = {node.op: node.reason for node in explain(build(nested_ifs)).nodes}
    assert reasons["Neg"].endswith("; only if 'flag' is false") and "'flag' is true and" in reasons["Mul"]


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda g, x: g.branch(total(g, x), lambda b: x, lambda b: x), "is FLOAT; expected BOOL"),
        (lambda g, x: g.branch(flag(g), lambda b: x, lambda b: b.Shape(x)), "both FLOAT and INT64"),
        (lambda g, x: g.branch(flag(g), lambda b: x, lambda b: [x, x]), "2 outputs; expected 0 and 1"),
        (lambda g, x: g.branch(g.Less(x, 0.0), lambda b: x, lambda b: x), "expected one element"),
    ],
)
def test_a_bad_if_is_explained(function, complaint):
    with pytest.raises(gpu_ep.Error, match=rf"\(If\): .*{complaint}"):
        open_session(build(function), "emulated").run(None, {"x": normal(2, 8)})
