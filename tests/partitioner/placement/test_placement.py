"""The traversal and the copies, on the graphs with which ONNX Runtime's own were measured."""

import numpy as np
import pytest

from tests.cases.case import normal
from tests.support.backends import explain, open_session
from tests.support.builder import Graph
from tests.support.oracle import assert_close, run_onnxruntime


def gather_concat(g, x):
    return g.Reshape(x, g.Concat(g.Gather(g.Shape(x), [0]), [-1], axis=0))


def reduce_prod(g, x):
    return g.Reshape(x, g.Concat(g.ReduceProd(g.Gather(g.Shape(x), [0, 1])), [-1], axis=0))


def table_of(length):
    return lambda g, x: g.Reshape(x, g.Gather(np.arange(length), g.Shape(x)))


def square_root(to):
    return lambda g, x: g.Div(g.Relu(x), g.Sqrt(g.Cast(g.Gather(g.Shape(x), 1), to=to)))


def divide_feed(g, x):
    return g.Div(x, g.Cast(g.Gather(g.Shape(x), 1), to=1))


def atan_between(g, x):
    return g.Relu(g.Neg(g.Atan(g.Relu(x))))


def fed_target(g, x):
    return g.Reshape(x, g.Mul(g.input("target", [2], "int64"), [2, 1]))


def clipped(g, x):
    return g.Reshape(x, g.Clip(g.Shape(x), None, 1000))


def sliced(g, x):
    s = g.Shape(x)
    return g.Reshape(x, g.Slice(s, [0], g.Gather(s, [1]))), g.Slice(s, [0], [1])


# The graph, the operators with no GPU kernel in ONNX Runtime 1.32, the fewest copies that its kernels allow, and ours.
ROWS = {
    "shape-gather-concat": (gather_concat, [], 0, 0),
    "reduce-prod-without-a-kernel": (reduce_prod, ["ReduceProd"], 0, 0),
    "reduce-prod-with-a-kernel": (reduce_prod, [], 0, 0),
    "table-of-100": (table_of(100), [], 0, 0),
    "table-of-101": (table_of(101), [], 2, 1),
    "scale-from-a-shape": (square_root(1), [], 1, 0),
    "scale-from-a-shape-float16": (square_root(10), [], 1, 0),
    "feed-divided-by-its-size": (divide_feed, [], 1, 0),
    "kernel-missing-between": (atan_between, ["Atan"], 2, 2),
    "target-from-a-feed": (fed_target, [], 0, 0),
    "optional-input-left-out": (clipped, [], 0, 0),
    "slice-of-a-shape": (sliced, [], 0, 0),
}


def build(graph, real="float32"):
    g = Graph(real=real)
    outputs = graph(g, g.input("x", ["a", "b", "c"]))
    feeds = {"x": normal(2, 3, 4, dtype=real), "target": np.array([3, 4])}
    model = g.model(*([outputs] if isinstance(outputs, str) else outputs))
    return model, {each.name: feeds[each.name] for each in g.inputs}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", ROWS)
def test_no_more_copies_than_the_fewest_that_onnxruntime_could_make(name, optimize, device):
    graph, kernel_less, fewest, ours = ROWS[name]
    model, feeds = build(graph, "float16" if name.endswith("float16") else "float32")
    assert len(explain(model, kernel_less, optimize=optimize).copies) == ours <= fewest

    session = open_session(model, device, optimize, cpu=kernel_less)
    assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
    assert session.last_run.interior_copies == ours
    assert session.last_run.cpu_nodes == kernel_less.count("Atan")


@pytest.mark.parametrize(("kernel_less", "copies"), [([], 2), (["ReduceProd"], 4)])
def test_greedy_placement_shows_what_the_traversal_saves(kernel_less, copies, device):
    model, feeds = build(reduce_prod)
    report = explain(model, kernel_less, greedy=True)
    assert len(report.copies) == copies
    assert "cpu-preferred" in report.copies[0].remedy

    session = open_session(model, device, placement="greedy", cpu=kernel_less)
    assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
    assert session.last_run.interior_copies == copies


def devices(report):
    return {node.op: node.device for node in report.nodes}


def test_bulk_tensors_are_made_on_the_gpu():
    g = Graph()
    shape = g.Shape(g.input("x", ["a", "b"]))
    mask = g.Less(g.Expand(g.Range(0, g.Gather(shape, 1), 1), shape), 2)
    report = explain(g.model(g.Where(mask, g.ConstantOfShape(shape), "x")))
    assert {op for op, device in devices(report).items() if device == "cpu"} == {"Shape", "Gather"}
    assert report.copies == []


def outer_sum(g, n):
    return g.Add(g.Mul(np.arange(100).reshape(100, 1), n), np.arange(100))


def doubled(g, n):
    half = g.Mul(np.arange(100), n)
    return g.Concat(half, half, axis=0)


def outer_sum_of_unknown_size(g, n):
    row = g.Slice(np.arange(100), [0], n)
    return g.Add(g.Unsqueeze(row, [1]), row)


# Each makes a bulk tensor from small constants and a vector of one size, which may be large.
BULK = {
    "Expand": lambda g, n: g.Expand(1, n),
    "ConstantOfShape": lambda g, n: g.ConstantOfShape(n, value=np.array([1])),
    "Range": lambda g, n: g.Range(0, g.Squeeze(n), 1),
    "Tile": lambda g, n: g.Tile([1, 2], n),
    "OneHot": lambda g, n: g.OneHot([1, 2], n, [0, 1]),
    "EyeLike": lambda g, n: g.EyeLike(g.Expand(1, g.Concat(n, n, axis=0))),
    "Pad": lambda g, n: g.Pad([1, 2], g.Concat(n, n, axis=0)),
    "mask": lambda g, n: g.Cast(g.Less(g.Range(0, g.Squeeze(n), 1), 2), to=7),
    "broadcast": outer_sum,
    "broadcast-of-unknown-size": outer_sum_of_unknown_size,
    "Concat": doubled,
    "Gather": lambda g, n: g.Gather(g.Mul(np.ones((2, 50), "int64"), n), np.zeros(100, "int64")),
}


@pytest.mark.parametrize("decides_a_size", [False, True])
@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize("name", BULK)
def test_small_inputs_do_not_put_a_bulk_tensor_on_the_cpu(name, fed, decides_a_size):
    g = Graph()
    x = g.input("x", ["a"])
    bulk = BULK[name](g, g.input("n", [1], "int64") if fed else g.Shape(x))
    report = explain(g.model(g.Tile(x, g.Reshape(g.ReduceMax(bulk), [1])) if decides_a_size else bulk))
    assert {f"{name}:0": node.device for node in report.nodes for name in node.sources or [node.name]}[bulk] == "gpu"
    assert [copy.direction for copy in report.copies] == ["to_cpu"] * decides_a_size


def test_a_tensor_of_unknown_size_that_only_decides_a_shape_stays_on_the_host(device):
    """How the TorchScript exporter spells `expand`."""
    g = Graph()
    x, like = g.input("x", [1, "b"]), g.input("like", None)
    target = g.Shape(like)
    ones = g.ConstantOfShape(g.Shape(target), value=np.array([1]))
    model = g.model(g.Expand(x, g.Where(g.Equal(target, g.Mul(ones, -1)), ones, target)))
    feeds = {"x": normal(1, 4), "like": normal(3, 4)}
    session = open_session(model, device)
    assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
    assert (session.last_run.interior_copies, session.last_run.cpu_nodes) == (0, 0)


def test_bulk_data_does_not_follow_a_kernel_less_node_onto_the_cpu():
    g = Graph()
    x = g.input("x", ["a", "b"])
    assert devices(explain(g.model(g.Relu(g.Expand(g.Neg(x), g.Shape(x)))), ["Expand"]))["Relu"] == "gpu"


def test_a_small_feed_that_is_only_data_stays_on_the_gpu():
    g = Graph()
    assert devices(explain(g.model(g.Add(g.input("step", [], "int64"), 1)))) == {"Add": "gpu"}


def test_one_copy_serves_all_readers_and_the_caller(device):
    g = Graph()
    wanted = g.Relu(g.input("x", ["n"]))
    angle = g.Atan(wanted)
    model, feeds = g.model(wanted, g.Add(g.Neg(angle), g.Mul(angle, g.Abs("x"))), g.Sin(wanted)), {"x": normal(200)}
    report = explain(model, ["Atan", "Sin"])
    assert [(copy.value, copy.direction) for copy in report.copies] == [(wanted, "to_cpu"), (angle, "to_gpu")]
    assert all("--cpu" in copy.reason and "--cpu" in copy.remedy for copy in report.copies)

    session = open_session(model, device, cpu="Atan,Sin")
    assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
    assert (session.last_run.uploads, session.last_run.downloads, session.last_run.interior_copies) == (2, 2, 2)


def test_a_refusal_says_why():
    g = Graph()
    (node,) = explain(g.model(g.MaxPool(g.input("x", [1, 1, 2, 2, 2, 2]), kernel_shape=[2] * 4))).nodes
    assert (node.device, node.reason) == ("cpu", "the GPU kernel takes 1 to 3 spatial axes, not 4")
