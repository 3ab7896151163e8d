"""What fusion reports, and what it must leave alone. tests/cases has the rows that check its results."""

import numpy as np
import pytest

import gpu_ep
from gpu_ep.ops.provider import GpuProvider
from partitioner import Settings, partition
from partitioner.placement.provider import Refusal
from tests.cases import CASES
from tests.cases.attention.attention import attend, qkv, scaled, turned
from tests.cases.case import Case, normal
from tests.support.backends import explain, open_session
from tests.support.networks import encoder, sentences
from tests.support.oracle import assert_close


def on_gpu(report):
    return [node.op for node in report.nodes if node.device == "gpu"]


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("gelu-erf", ["Gelu"]),
        ("gelu-tanh", ["Gelu"]),
        ("gelu-lookalike", ["FusedElementwise"]),
        ("layer-norm-by-power", ["LayerNormalization"]),
        ("rms-norm-in-float32", ["RMSNormalization"]),
        ("skip-norm-mixed-types", ["SkipLayerNormalization"]),
        ("pre-norm-float32", ["SkipSimplifiedLayerNormalization", "Neg"]),
        ("MatMul-silu-gate", ["FusedMatMul", "Split", "FusedElementwise"]),
    ],
)
def test_what_is_recognised(name, operators):
    assert on_gpu(explain(CASES[f"fused/{name}"].build()[0])) == operators


def test_a_layer_is_eight_launches(device):
    launches = []
    for layers in (2, 4):
        session = open_session(encoder(layers), device)
        session.run(None, sentences(2, 9))
        launches.append(session.last_run.launches)
    assert launches[1] - launches[0] == 2 * 8


def test_fused_nodes_keep_the_names_of_their_sources():
    as_written = {node.name for node in explain(encoder(), optimize=False).nodes if node.device == "gpu"}
    fused = [node for node in explain(encoder()).nodes if node.device == "gpu"]
    assert {name for node in fused for name in node.sources or [node.name] if "/" not in name} == as_written


def used_twice(g, q, k, v):
    weights = g.Softmax(g.MatMul(q, turned(g, k)))
    return [g.MatMul(weights, v), g.ReduceMax(weights)]


def regrouped(g, q, k, v):
    return g.MatMul(g.Softmax(g.Reshape(g.MatMul(q, turned(g, k)), [2, 2, 3, 12])), g.Concat(v, v, axis=2))


def over_queries(g, q, k, v):
    return g.MatMul(g.Softmax(g.MatMul(q, turned(g, k)), axis=2), v)


def many_biases(g, q, k, v, *biases):
    return attend(g, q, k, v, lambda scores: g.Sum(scores, *biases))


# The case, the operators kept on the CPU, and the reason that is given.
DECLINED = {
    "probabilities-used-twice": (Case(used_twice, *qkv(6, 6, 8)), [], "needed elsewhere"),
    "scores-regrouped": (Case(regrouped, *qkv(6, 6, 8), known=2), [], "regroups the scores"),
    "softmax-over-queries": (Case(over_queries, *qkv(6, 6, 8)), [], "not over the keys"),
    "too-many-operands": (Case(many_biases, *qkv(6, 6, 8), *(normal(6, seed=n) for n in range(7))), [], "more than 6"),
    "wide-head": (Case(scaled, *qkv(6, 6, 576), known=1), [], "at most 512 elements, not 576"),
    "float64": (Case(scaled, *qkv(6, 6, 8, dtype="float64")), [], "does not take float64"),
    "softmax-on-the-cpu": (Case(scaled, *qkv(6, 6, 8)), ["Softmax"], "--cpu Softmax"),
    "scale-on-the-cpu": (Case(scaled, *qkv(6, 6, 8)), ["Div"], "--cpu Div"),
    "norm-on-the-cpu": (CASES["fused/layer-norm-by-div"], ["Sqrt"], "--cpu Sqrt"),
    "norm-over-channels": (CASES["fused/layer-norm-over-channels-is-left"], [], "not over the last axes"),
    "erf-epilogue": (CASES["fused/MatMul-gelu-erf-is-no-epilogue"], [], "tanh form"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_a_declined_fusion_says_why_and_the_model_still_runs(name, device):
    case, cpu, reason = DECLINED[name]
    model, feeds = case.build()
    (declined,) = explain(model, cpu).declined
    assert reason in declined.reason
    assert_close(open_session(model, device, cpu=cpu).run(None, feeds), case.expected())


def test_an_image_decoders_one_wide_head_stores_no_scores(device):
    case = Case(scaled, *qkv(6, 6, 512), known=1)
    model, feeds = case.build()
    session = open_session(model, device)
    assert_close(session.run(None, feeds), case.expected())
    assert session.last_run.launches == 1


def test_reading_the_shape_of_the_scores_costs_no_launch(device):
    def graph(g, q, k, v):
        scores = g.MatMul(q, turned(g, k))
        return [g.MatMul(g.Softmax(scores), v), g.Shape(scores)]

    case = Case(graph, *qkv(6, 7, 8))
    model, feeds = case.build()
    session = open_session(model, device)
    assert_close(session.run(None, feeds), case.expected())
    assert session.last_run.launches == 1


def test_an_error_in_a_fused_node_names_the_node_of_the_model(device):
    model, feeds = CASES["fused/embeddings"].build()
    with pytest.raises(gpu_ep.InvalidArgument, match=r"\(Gather\): index 5 is out of bounds for an axis of size 2"):
        open_session(model, device).run(None, {**feeds, "x1": np.full((2, 7), 5, np.int32)})


class OneTypeProvider(GpuProvider):
    def claim(self, node):
        if "Normalization" in node.op_type and len({x.dtype for x in (*node.inputs, *node.outputs) if x}) > 1:
            return Refusal("takes one type", "")
        return super().claim(node)


def test_a_provider_that_takes_one_type_gets_casts():
    model = CASES["fused/skip-norm-mixed-types"].build()[0]
    assert on_gpu(partition(model, OneTypeProvider(), Settings()).report) == ["Cast", "Cast", "SkipLayerNormalization"]
