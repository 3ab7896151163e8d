"""A Shape whose sizes are fixed is folded, with all that follows from it."""

import numpy as np
import pytest

import gpu_ep
from gpu_ep.cli.main import main
from tests.cases.case import normal
from tests.support.backends import explain, open_session
from tests.support.builder import Graph
from tests.support.oracle import assert_close, run_onnxruntime


def with_positions(shape):
    """Only once the first Shape is folded is the second one's size known."""
    g = Graph()
    x = g.input("x", shape)
    counting = g.Range(0, g.Gather(g.Shape(g.Relu(x)), 1), 1)
    scale = g.Cast(g.Size(g.Concat(counting, counting, axis=0)), to=1)
    return g.model(g.Add(x, g.Div(g.Sin(g.Cast(counting, to=1)), scale)))


def operators(model, **settings):
    return [node.op for node in explain(model, **settings).nodes]


@pytest.mark.parametrize(("shape", "dims"), [(["n", 200], {}), (["n", "length"], {"length": 200})])
def test_a_table_of_fixed_sizes_becomes_a_constant(shape, dims):
    assert operators(with_positions(shape), dims=dims) == ["Add"]


@pytest.mark.parametrize("shape", [["n", 200], [3, "length"]])
def test_results_are_the_same(shape, backend):
    model, feeds = with_positions(shape), {"x": normal(3, 200)}
    assert_close(open_session(model, backend).run(None, feeds), run_onnxruntime(model, feeds))


def test_a_free_size_stays():
    assert "Range" in operators(with_positions([3, "length"]))


def test_a_feed_of_another_size_is_still_refused(backend):
    g = Graph()
    session = open_session(g.model(g.Shape(g.input("x", [2, 3]))), backend)
    assert_close(session.run(None, {"x": normal(2, 3)}), [np.array([2, 3])])
    with pytest.raises(gpu_ep.InvalidArgument):
        session.run(None, {"x": normal(2, 4)})


def test_sizes_that_do_not_fit_a_branch_are_no_error_until_it_runs(backend):
    g = Graph()
    x, wanted = g.input("x", ["n", 6]), g.input("wanted", [], "bool")
    too_long = g.Cast(g.Range(0, g.Add(g.Gather(g.Shape(x), 1), 1), 1), to=1)
    session = open_session(g.model(g.branch(wanted, lambda g: g.Add(x, too_long), lambda g: g.Neg(x))), backend)
    assert_close(session.run(None, {"x": normal(2, 6), "wanted": np.array(False)}), [-normal(2, 6)])
    with pytest.raises(gpu_ep.Error):
        session.run(None, {"x": normal(2, 6), "wanted": np.array(True)})


def test_a_causal_mask_is_left_to_attention():
    g = Graph()
    q = g.input("q", ["n", 2, 128, 16])
    counting = g.Range(0, g.Gather(g.Shape(q), 2), 1)
    mask = g.Where(g.Greater(counting, g.Unsqueeze(counting, [1])), -np.inf, 0.0)
    model = g.model(g.MatMul(g.Softmax(g.Add(g.MatMul(q, g.Transpose(q, perm=[0, 1, 3, 2])), mask)), q))
    (attention,) = [node for node in explain(model).nodes if node.op == "Attention"]
    assert any(name.startswith("Greater") for name in attention.sources)


def test_a_loop_over_a_fixed_size_can_be_saved(tmp_path):
    g = Graph()
    x = g.input("x", ["n", 3])
    total = g.loop(g.Gather(g.Shape(x), 1), "", lambda g, at, going, y: [going, g.Add(y, y)], y=(x, "float32"))
    source, saved = tmp_path / "model.onnx", tmp_path / "saved.onnx"
    source.write_bytes(g.model(total))
    assert main(["optimize", str(source), "-o", str(saved)]) == 0
    assert_close(run_onnxruntime(str(saved), {"x": normal(2, 3)}), [8 * normal(2, 3)])


def with_shared_matrices(batch):
    """As DeBERTa's queries meet the positions of each head."""
    g = Graph()
    x = g.input("x", [batch, 5, 32])
    heads = g.Reshape(g.Transpose(g.Reshape(x, [0, 0, 2, 16]), perm=[0, 2, 1, 3]), [-1, 5, 16])
    positions = g.Tile(normal(2, 24, 16), g.Concat(g.Shape(x, end=1), [1, 1], axis=0))
    scores = g.MatMul(heads, g.Transpose(positions, perm=[0, 2, 1]))
    return g.model(g.Abs(g.Reshape(scores, [-1, 2, 5, 24])))


def with_padded_causal_mask(length):
    g = Graph()
    x, kept = g.input("x", [3, 2, length, 16]), g.input("kept", [3, 1, 1, length], "bool")
    counting = g.Range(0, g.Gather(g.Shape(x), 2), 1)
    mask = g.And(g.LessOrEqual(counting, g.Unsqueeze(counting, [1])), kept)
    for _ in range(2):
        x = g.MatMul(g.Softmax(g.Where(mask, g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2])), -1e9)), x)
    return g.model(x)


@pytest.mark.parametrize(
    ("build", "feeds"),
    [
        (with_shared_matrices, {"x": normal(3, 5, 32)}),
        (with_padded_causal_mask, {"x": normal(3, 2, 3, 16), "kept": normal(3, 1, 1, 3) < 1}),
    ],
)
def test_fixed_sizes_take_no_more_launches(build, feeds, device):
    launches = []
    for model in (build("n"), build(3)):
        session = open_session(model, device)
        for _ in range(2):
            assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
        launches.append(session.last_run.launches)
    assert launches[1] <= launches[0]


def test_a_size_that_only_an_empty_part_had_is_not_folded(backend):
    g = Graph()
    joined = g.Concat(g.input("past", [2, "length", 4]), g.input("x", ["n", 2, 4]), axis=1)
    model, feeds = g.model(g.Gather(g.Shape(g.Relu(joined)), 0)), {"past": normal(2, 0, 4), "x": normal(3, 2, 4)}
    assert_close(open_session(model, backend).run(None, feeds), run_onnxruntime(model, feeds))
