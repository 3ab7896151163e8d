"""Models with If, Loop, Scan and sequences, and the runs that compare them with onnxruntime."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.cases.case import normal
from tests.support.builder import Graph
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
