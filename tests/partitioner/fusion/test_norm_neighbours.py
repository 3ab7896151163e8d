"""What norms and matmuls take in, and what they decline. tests/cases has the rows that check the results."""

import numpy as np
import pytest

import gpu_ep
from tests.cases import CASES
from tests.cases.case import Case, Fixed, normal
from tests.cases.mixed.fused import SCALE, SHIFT, SKIP, X, fixed
from tests.cases.norm.group_norms import exported, silu
from tests.cases.norm.neighbours import by_length
from tests.support.backends import explain, open_session
from tests.support.oracle import assert_close


def on_gpu(model, **options):
    return [node.op for node in explain(model, **options).nodes if node.device == "gpu"]


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("neighbours/norm-sum-norm", ["FusedNormalization"]),
        ("neighbours/L2-operator", ["FusedNormalization"]),
        ("neighbours/rows-of-an-activation", ["Reshape", "EmbedLayerNormalization"]),
        ("neighbours/lookalike-L2-is-an-output", ["ReduceL2", "Div"]),
        ("neighbours/L2-expanded-like-another", ["FusedNormalization", "Expand"]),
        ("neighbours/lookalike-stored-and-widened", ["LayerNormalization", "Add"]),
        ("group_norms/sum-is-read-again", ["FusedGroupNormalization"]),
        ("layers/MatMul-scale-and-residual", ["FusedMatMul"]),
    ],
)
def test_what_is_recognised(name, operators):
    assert on_gpu(CASES[name].build()[0]) == operators


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (CASES["neighbours/lookalike-too-many-operands"], "at most 8 operands"),
        (CASES["layers/MatMul-lookalike-scale-would-underflow"], "out of the range of float16"),
        (CASES["group_norms/lookalike-groups-span-images"], "not known to keep images apart"),
        (Case(by_length, normal(1, 40_000), known=1), "longer than 32,768"),
    ],
)
def test_a_declined_fusion_says_why(case, reason):
    (declined,) = explain(case.build()[0]).declined
    assert reason in declined.reason


def test_a_scale_that_float16_cannot_hold_stays_out_of_the_weights():
    scale = Fixed(np.where(np.arange(48) % 2, 1e-6, 1).astype("f4"))
    model, _ = Case(lambda g, x, w, scale: g.Mul(g.MatMul(x, w), scale), X, fixed(48, 48), scale).build()
    assert [len(explain(model, half=half).declined) for half in (False, True)] == [0, 1]


@pytest.mark.parametrize(
    ("graph", "operators"),
    [
        (lambda g, x: g.Div(g.Mul(1.0, g.Neg(x)), 1.0), ["Neg"]),
        (lambda g, x: g.Div(1.0, x), ["Div"]),
        (lambda g, x: g.Mul(x, np.ones((1, 1, 1, 1), "f4")), ["Mul"]),
        (lambda g, x: g.Mul(x, np.ones(48, "f4")), ["Mul"]),
    ],
)
def test_only_a_single_one_that_adds_no_axis_is_dropped(graph, operators):
    assert on_gpu(Case(graph, X).build()[0]) == operators


def test_a_bad_index_in_a_look_up_names_its_gather(device):
    model, feeds = CASES["neighbours/scaled-look-up"].build()
    with pytest.raises(gpu_ep.InvalidArgument, match=r"\(Gather\): index 30 is out of bounds for an axis of size 30"):
        open_session(model, device).run(None, {"x0": np.full_like(feeds["x0"], 30)})


def test_a_nan_stays_in_its_own_group(device):
    x = normal(2, 8, 3, 4)
    x[1, 5, 2, 1] = np.nan
    case = Case(CASES["group_norms/sum-is-read-again"].op, x, x, known=3)
    model, feeds = case.build()
    assert_close(open_session(model, device).run(None, feeds), case.expected())


def test_a_norm_takes_nothing_out_of_a_branch(device):
    """The factor does not fit, which is no error while its branch is not taken."""

    def graph(g, x, factor, taken, gamma, shift):
        y = g.LayerNormalization(x, gamma, shift)
        return [y, g.branch(taken, lambda g: g.Mul(y, factor), lambda g: g.Identity(y))]

    case = Case(graph, X, normal(7), np.array(False), SCALE, SHIFT)
    model, feeds = case.build()
    assert_close(open_session(model, device).run(None, feeds), case.expected())


def resnet_block(g, x, *weights):
    y = x = g.Conv(x, weights[0], pads=[1] * 4)
    for w in weights[1:3]:
        y = g.Conv(silu(g, exported(g, y, 2, 8)), w, pads=[1] * 4)
    return g.Conv(exported(g, g.Div(g.Add(x, y), 1.0), 2, 8), weights[3])


def last_block(g, x, skip, gamma, first, second):
    total = g.Add(x, skip)
    return g.MatMul(g.Add(total, g.MatMul(g.LayerNormalization(total, gamma), first)), second)


def mixture(g, x, first, second):
    return g.MatMul(g.Softmax(g.MatMul(x, first)), second)


SQUARE = Fixed(normal(48, 48) / 7)
FILTERS = [Fixed(normal(8, 8, side, side, seed=n) / 8) for n, side in enumerate((3, 3, 3, 1))]
# Each with the number of its inputs and outputs that a matmul reads or writes.
IN_FLOAT16 = {
    "group-norms": (Case(resnet_block, normal(2, 8, 6, 5), *FILTERS, known=3), 2),
    "residual": (Case(last_block, X, SKIP, SCALE, SQUARE, SQUARE), 1),
    "softmax": (Case(mixture, X, SQUARE, SQUARE), 2),
}


@pytest.mark.parametrize(("case", "edges"), IN_FLOAT16.values(), ids=IN_FLOAT16)
def test_float16_adds_launches_only_at_the_edges(case, edges, device):
    model, feeds = case.build()
    exact, half = (open_session(model, device, precision=precision) for precision in ("float32", "float16"))
    assert_close(exact.run(None, feeds), case.expected())
    assert_close(half.run(None, feeds), case.expected(), 1e-2)
    assert half.last_run.launches <= exact.last_run.launches + edges
