"""If, Loop and Scan against onnxruntime, with what they cost. Every model runs often enough to be replayed."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import gpu_ep
from gpu_ep.cli.main import main
from partitioner import Settings, partition
from tests.cases.case import normal
from tests.support.backends import explain, open_session
from tests.support.builder import Graph
from tests.support.counters import counted_run, mismatches
from tests.support.oracle import assert_close, run_onnxruntime

F32, I64 = "float32", "int64"
SEQUENCE = helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
WEIGHT = normal(8, 8) / 3
ALWAYS = np.array(True)


def flag(g):
    return g.input("flag", [], "bool")


def trips(g):
    return g.input("trips", [], I64)


def total(g, x):
    return g.ReduceSum(x, keepdims=0)


def if_on_a_feed(g, x):
    y = g.Relu(x)
    return g.Neg(g.branch(flag(g), lambda b: b.MatMul(y, WEIGHT), lambda b: b.Concat(y, x, axis=0)))


def squeeze_if(g, x):
    y = g.Relu(x)
    thin = g.Equal(g.Gather(g.Shape(y), 0), 1)
    y = g.branch(thin, lambda b: b.Squeeze(y, [0]), lambda b: y)
    return [g.Neg(y), g.branch(thin, lambda b: b.Squeeze(x, [0]), lambda b: x), g.Shape(y)]


def if_gives_a_shape(g, x):
    even = g.Equal(g.Mod(g.Gather(g.Shape(x), 0), 2), 0)
    target = g.branch(even, lambda b: b.constant([-1, 16]), lambda b: b.Mul(b.Shape(x), [1, 1]))
    return g.Softmax(g.Reshape(x, target))


def if_on_data(g, x):
    y = g.Neg(x)
    return g.branch(g.Greater(total(g, y), 0.0), lambda b: b.Relu(y), lambda b: total(b, b.Mul(x, y)))


def data_picks_a_shape(g, x):
    target = g.branch(g.Greater(total(g, x), 0.0), lambda b: b.constant([-1, 4]), lambda b: b.Shape(x))
    return g.Neg(g.Reshape(x, target))


def nested_ifs(g, x):
    def inner(b):
        size = b.Cast(b.Size(x), to=1)
        return b.branch(b.Less(total(b, x), 0.0), lambda c: c.Mul(x, size), lambda c: c.Add(x, size))

    return g.branch(flag(g), inner, lambda b: b.Neg(x))


def counted_loop(g, x):
    def body(b, i, going, h):
        h = b.Tanh(b.Add(b.Add(b.MatMul(h, WEIGHT), x), b.Cast(i, to=1)))
        return going, h, total(b, h)

    return g.loop(trips(g), ALWAYS, body, h=(x, F32))


def loop_over_rows(g, x):
    def body(b, i, going, h):
        return going, b.Add(b.Mul(h, 0.5), b.Gather(x, i))

    return g.loop(g.Gather(g.Shape(x), 0), None, body, h=(np.ones(8, F32), F32))


def loop_of_slices(g, x):
    def body(b, i, going):
        return going, total(b, b.Slice(x, [0], b.Unsqueeze(b.Add(i, 1), [0])))

    return g.Neg(g.loop(g.Gather(g.Shape(x), 0), ALWAYS, body))


def growing_loop(g, x):
    return g.loop(trips(g), ALWAYS, lambda b, i, going, h: (going, b.Concat(h, b.Neg(x), axis=0)), h=(x, F32))


def swapping_loop(g, x):
    return g.loop(trips(g), ALWAYS, lambda b, i, going, p, q: (going, q, b.Add(p, q)), p=(x, F32), q=(g.Neg(x), F32))


def loop_of_constants(g, x):
    def body(b, i, going, h):
        return going, b.constant(normal(40, 8)), b.ReduceMax(h, keepdims=0)

    h, largest = g.loop(g.Add(trips(g), 1), ALWAYS, body, h=(x, F32))
    return g.Shape(h), largest


def while_loop(g, x):
    def body(b, i, going, h):
        h = b.Mul(h, 1.5)
        return b.Less(total(b, h), 300.0), h, h

    return g.loop(None, ALWAYS, body, h=(g.Abs(x), F32))


def counter_loop(g, x):
    """As tf2onnx writes a while loop: the counter, its limit and the weights are all carried."""

    def body(b, i, going, count, limit, weight, h):
        following = b.Add(count, 1)
        return b.Less(following, limit), following, limit, weight, b.Add(b.MatMul(h, weight), b.Cast(count, to=1))

    limit = trips(g)
    carried = {"count": (0, I64), "limit": (limit, I64), "weight": (WEIGHT, F32), "h": (x, F32)}
    return g.loop(2**62, g.Less(0, limit), body, **carried)[::3]


def counter_as_data(g, x):
    def body(b, i, going, h):
        step = b.Mul(b.Add(i, 1), 2)
        return b.Less(step, limit), b.Add(h, b.Cast(step, to=1)), step

    limit = g.Add(trips(g), 3)
    h, steps = g.loop(None, ALWAYS, body, h=(x, F32))
    return g.Mul(h, g.Cast(limit, to=1)), steps


def loop_of_counts(g, x):
    """A size that depends on data, in each iteration, and a scan output that outgrows its first block."""

    def body(b, i, going):
        above = b.Compress(b.Reshape(x, [-1]), b.Reshape(b.Greater(x, b.Div(b.Cast(i, to=1), 30.0)), [-1]))
        return b.Less(i, 39), total(b, above), b.Cast(b.Slice(b.Greater(x, 0.0), [0], [3], [1]), to=TensorProto.UINT8)

    return g.loop(None, ALWAYS, body)


def nested_loops(g, x):
    def outer(b, i, going, h):
        def inner(c, j, going, k):
            even = c.Equal(c.Mod(c.Add(i, j), 2), 0)
            return going, c.branch(even, lambda d: d.Add(k, x), lambda d: d.Mul(k, 0.5))

        return going, b.loop(i, ALWAYS, inner, k=(h, F32))

    return g.loop(trips(g), ALWAYS, outer, h=(x, F32))


def loop_in_a_branch(g, x):
    return g.branch(flag(g), lambda b: loop_over_rows(b, x), lambda b: x)


def list_built_in_a_loop(g, x):
    rows = g.SplitToSequence(x, keepdims=0)

    def body(b, i, going, stacked, joined):
        row = b.Neg(b.SequenceAt(rows, i))
        return going, b.SequenceInsert(stacked, row), b.SequenceInsert(joined, b.Mul(x, row))

    empty = (g.SequenceEmpty(), SEQUENCE)
    stacked, joined = g.loop(g.SequenceLength(rows), ALWAYS, body, stacked=empty, joined=empty)
    return g.ConcatFromSequence(stacked, axis=-1, new_axis=1), g.ConcatFromSequence(joined, axis=1)


def chunks(g, x):
    parts = g.SplitToSequence(g.Neg(x), 3, axis=1)
    items = g.SequenceInsert(g.SequenceConstruct(g.SequenceAt(parts, -1), x), g.SequenceAt(parts, 1), 0)
    return g.ConcatFromSequence(g.SequenceErase(items, 2), axis=1), g.ConcatFromSequence(parts, axis=1)


def scan(g, x):
    def body(b, state, row, column):
        state = b.Add(b.Mul(state, 0.5), b.Mul(row, column))
        return state, state, b.Neg(row)

    body = g.body(body, state=([8], F32), row=([8], F32), column=([8], F32))
    return g.Scan(
        np.ones(8, F32), x, g.Transpose(x), body=body, outputs=3, num_scan_inputs=2,
        scan_input_axes=[0, -1], scan_input_directions=[0, 1], scan_output_axes=[1, 0], scan_output_directions=[0, 1],
    )  # fmt: skip


# The model, and the copies inside its last run. None: one for each iteration.
MODELS = {
    if_on_a_feed: 0, squeeze_if: 0, if_gives_a_shape: 0, if_on_data: 1, data_picks_a_shape: 1, nested_ifs: 1,
    counted_loop: 0, loop_over_rows: 0, loop_of_slices: 0, growing_loop: 0, swapping_loop: 0, while_loop: None,
    counter_loop: 0, counter_as_data: 0, loop_of_constants: 0, loop_of_counts: 40,
    nested_loops: 0, loop_in_a_branch: 0, list_built_in_a_loop: 0, chunks: 0, scan: 0,
}  # fmt: skip


def build(function):
    g = Graph()
    outputs = function(g, g.input("x", ["n", 8]))
    return g.model(*([outputs] if isinstance(outputs, str) else outputs))


def runs(model):
    """Each thrice with other values; then all again, after the arena has moved."""
    names = {value.name for value in onnx.load_from_string(model).graph.input}
    forms = [(1, 3, False), (4, 0, True), (4, 5, False), (41, 2, True), (3, 4, True)]
    for seed, (rows, count, chosen) in enumerate([*(form for form in forms for _ in range(3)), *forms]):
        feeds = {"x": normal(rows, 8, seed=seed), "trips": np.array(count), "flag": np.array(chosen)}
        yield {name: feeds[name] for name in names}


def check(session, model, tolerance=None):
    for feeds in runs(model):
        got = session.run(None, feeds)
        assert_close(got, run_onnxruntime(model, feeds), tolerance)
    return got


@pytest.mark.parametrize("function", MODELS)
def test_matches_onnxruntime(function, backend):
    model = build(function)
    session = open_session(model, backend)
    got = check(session, model)
    if backend != "cpu":
        copies = len(got[1]) if MODELS[function] is None else MODELS[function]
        assert (session.last_run.cpu_nodes, session.last_run.interior_copies) == (0, copies)
        assert len(explain(model).copies) == min(copies, 1)
        assert session.last_run.graph_launches > 0
    if backend == "cuda" and os.environ.get("SOFTGPU_EXACT"):
        for feeds in runs(model):
            _, seen = counted_run(session, feeds)
            assert not mismatches(session.last_run, seen)


@pytest.mark.parametrize("function", MODELS)
def test_any_placement_gives_the_same_outputs(function):
    model, random = build(function), np.random.default_rng(0)
    names = [node.name for node in partition(model, None, Settings(optimize=False)).report.nodes]
    for trial in range(4):
        chosen, placement = [name for name in names if random.random() < 0.3], ("greedy", "cpu-preferred")[trial % 2]
        check(open_session(model, "emulated", False, cpu=chosen, placement=placement), model)


@pytest.mark.parametrize("function", [if_on_a_feed, counted_loop, counter_loop])
def test_precision_float16(function):
    model = build(function)
    check(open_session(model, "emulated", precision="float16"), model, 1e-2)


@pytest.mark.parametrize("function", MODELS)
def test_optimize_saves_subgraphs(function, tmp_path):
    model, source, saved = build(function), tmp_path / "in.onnx", tmp_path / "out.onnx"
    source.write_bytes(model)
    assert main(["optimize", str(source), "-o", str(saved), "--dump", str(tmp_path / "stages")]) == 0
    for feeds in list(runs(model))[-5:]:
        assert_close(run_onnxruntime(saved.read_bytes(), feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("function", [if_on_a_feed, squeeze_if, if_gives_a_shape])
def test_an_if_that_the_host_decides_leaves_one_graph(function, device):
    model = build(function)
    session = open_session(model, device)
    check(session, model)
    assert (session.last_run.graph_launches, session.last_run.uploads, session.last_run.downloads) == (1, 1, 1)


@pytest.mark.parametrize("function", [counted_loop, counter_loop])
def test_a_loop_replays_its_body_and_waits_once(function, device):
    session, feeds = open_session(build(function), device), {"x": normal(2, 8), "trips": np.array(30)}
    for _ in range(3):
        session.run(None, feeds)
    waits, wait = [], session._device.wait
    session._device.wait = lambda: waits.append(wait())
    session._device.capture = None
    session.run(None, feeds)
    assert (len(waits), session.last_run.graph_launches, session.last_run.downloads) == (1, 32, 1)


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


def test_products_of_one_input_are_joined_only_within_a_branch():
    g = Graph()
    x = g.input("x", ["n", 8])

    def both(b):
        return b.Mul(b.MatMul(x, WEIGHT, name="a"), b.MatMul(x, -WEIGHT, name="b"))

    report = explain(g.model(g.branch(flag(g), both, lambda b: b.MatMul(x, 2 * WEIGHT))))
    products = [(node.sources, node.reason.partition("only if ")[2]) for node in report.nodes if "MatMul" in node.op]
    assert products == [(["a", "b"], "'flag' is true"), ([], "'flag' is false")]


def test_a_value_that_later_segments_only_measure_is_not_computed(device):
    g = Graph()
    x = g.input("x", ["n"])
    wide = g.Expand(normal(1, 1 << 16), g.Concat(g.Shape(x), [1], axis=0))
    model = g.model(g.branch(g.Greater(total(g, x), 0.0), lambda b: b.Shape(wide), lambda b: b.Shape(wide, start=1)))
    session = open_session(model, device)
    assert session.run(None, {"x": np.ones(3, F32)})[0].tolist() == [3, 1 << 16]
    assert session.last_run.launches == 3  # the sum, the comparison and the output


def test_a_weight_of_two_branches_and_a_body_is_held_once(device):
    g, weight = Graph(), normal(256, 256)
    x = g.input("x", [1, 256])
    y = g.branch(flag(g), lambda b: b.MatMul(x, weight), lambda b: b.MatMul(b.Neg(x), weight))
    y = g.loop(2, ALWAYS, lambda b, i, going, h: (going, b.MatMul(h, weight)), h=(y, F32))
    session = open_session(g.model(y), device)
    assert weight.nbytes <= session._device_bytes() < 1.1 * weight.nbytes


def test_a_bad_index_in_a_body_names_its_node_and_the_session_goes_on(backend):
    g = Graph()
    x = g.input("x", ["n", 8])
    rows = g.loop(trips(g), ALWAYS, lambda b, i, going: (going, b.Gather(x, i, name="row")))
    session = open_session(g.model(g.Gather(rows, g.input("at", [], I64), name="pick")), backend)
    for _ in range(3):
        with pytest.raises(gpu_ep.InvalidArgument, match=r"'row' \(Gather\): index 3"):
            session.run(None, {"x": normal(3, 8), "trips": 5, "at": 0})
        with pytest.raises(gpu_ep.InvalidArgument, match=r"'pick' \(Gather\): index 9"):
            session.run(None, {"x": normal(3, 8), "trips": 3, "at": 9})
        assert_close(session.run(None, {"x": normal(3, 8), "trips": 3, "at": 1}), [normal(3, 8)[1]])


def test_a_scan_output_that_changes_shape_is_refused(backend):
    g = Graph()
    x = g.input("x", ["n"])
    model = g.model(g.loop(3, None, lambda b, i, going: (going, b.Slice(x, [0], b.Reshape(i, [1]))), name="cut"))
    with pytest.raises(gpu_ep.InvalidArgument, match=r"'cut' \(Loop\).*changes shape"):
        open_session(model, backend).run(None, {"x": normal(5)})


def test_the_iteration_number_may_be_a_vector_and_an_output(backend):
    g = Graph()
    body = g.body(lambda b, i, going: [going, i, b.Shape(i)], i=([1], I64), going=([1], "bool"))
    session = open_session(g.model(*g.Loop(trips(g), None, body=body, outputs=2)), backend)
    assert [y.tolist() for y in session.run(None, {"trips": 3})] == [[[0], [1], [2]], [[1]] * 3]
    assert [y.shape for y in session.run(None, {"trips": -1})] == [(0, 1)] * 2


def test_explain_and_cpu_reach_into_a_body():
    report = explain(build(counted_loop), cpu=["Tanh"])
    assert [node.device for node in report.nodes if node.op in ("Loop", "Tanh")] == ["gpu", "cpu"]
    assert report.copies and all("in each iteration of" in copy.reason for copy in report.copies)


def test_explain_gives_the_conditions_of_a_node():
    reasons = {node.op: node.reason for node in explain(build(nested_ifs)).nodes}
    assert reasons["Neg"].endswith("; only if 'flag' is false") and "'flag' is true and" in reasons["Mul"]


def test_a_list_that_a_loop_returns_is_built_on_the_cpu(device):
    g = Graph()
    x = g.input("x", ["n", 8])
    start = (g.SequenceConstruct(x), SEQUENCE)
    model = g.model(g.loop(3, None, lambda b, i, going, s: (going, b.SequenceInsert(s, b.Neg(x))), s=start))
    session = open_session(model, device)
    check(session, model)
    assert session.last_run.interior_copies == 3 <= session.last_run.cpu_nodes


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


def test_scan_8_with_lengths(backend):
    g = Graph(8)
    body = g.body(lambda b, state, row: [b.Add(state, row), b.Mul(state, row)], state=([2], F32), row=([2], F32))
    inputs = g.input("lengths", [3], I64), g.input("state", [3, 2]), g.input("x", [3, 4, 2])
    model = g.model(*g.Scan(*inputs, body=body, num_scan_inputs=1, directions=[1], outputs=2))
    feeds = {"lengths": np.array([4, 1, 3]), "state": normal(3, 2), "x": normal(3, 4, 2)}
    assert_close(open_session(model, backend).run(None, feeds), run_onnxruntime(model, feeds))


def test_sequence_map(backend):
    g = Graph()
    body = g.body(lambda b, item, x: [b.Add(item, x), b.Shape(item)], item=(None, F32), x=(None, F32))
    model = g.model(*g.SequenceMap(g.input("s", None, SEQUENCE), g.input("x", [1]), body=body, outputs=2))
    items, x = [normal(2), normal(3, 4)], normal(1)
    want = [[item + x for item in items], [np.array(item.shape) for item in items]]
    assert_close(open_session(model, backend).run(None, {"s": items, "x": x}), want)
