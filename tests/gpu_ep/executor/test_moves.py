"""Producers write straight into a Concat or an output, and the copies that remain share launches."""

import pytest

from tests.cases.case import normal
from tests.support.backends import assert_all_on_gpu, open_session
from tests.support.builder import Graph
from tests.support.fresh_plans import checking_plans
from tests.support.oracle import assert_close, run_onnxruntime


def product(g, x, columns=8):
    return g.MatMul(x, normal(8, columns))


def doubled(g, x):
    return g.Resize(x, None, [1.0, 2.0, 1.0])


def read_twice(g, x):
    y = g.Sin(x)
    return g.Concat(y, product(g, y), axis=-1)


def also_an_output(g, x):
    y = g.Sin(x)
    return y, g.Concat(y, product(g, x), axis=-1)


def given_twice(g, x):
    y = product(g, x)
    return g.Concat(y, y, axis=-1)


# Each has the launches that it takes, from x of [n, length, 8].
ROWS = {
    "along the last axis": (lambda g, x: g.Softmax(g.Concat(g.Sin(x), product(g, x), axis=-1)), 3),
    "along a middle axis": (lambda g, x: g.Concat(g.Sin(x), g.Softmax(x), axis=1), 3),
    "along the first axis": (lambda g, x: g.Concat(g.Sin(x), product(g, x), axis=0), 3),
    "interleaved": (lambda g, x: g.Concat(g.Unsqueeze(g.Sin(x), [3]), g.Unsqueeze(x, [3]), axis=3), 2),
    "a Resize": (lambda g, x: g.Concat(doubled(g, x), g.Sin(doubled(g, g.Neg(x))), axis=2), 4),
    "a Resize that would be misaligned": (
        lambda g, x: g.Concat(doubled(g, x), doubled(g, product(g, x, 3)), axis=2),
        4,
    ),
    "a transposed output": (lambda g, x: g.Transpose(g.Sin(x), perm=[1, 0, 2]), 1),
    "rows that a library could not align": (lambda g, x: g.Concat(g.Sin(x), product(g, x, 3), axis=-1), 3),
    "a part that is read again": (read_twice, 3),
    "a part that is an output": (also_an_output, 3),
    "a part that is given twice": (given_twice, 2),
    "half of a result": (lambda g, x: g.Concat(g.Slice(product(g, x), [0], [4], [2]), x, axis=2), 2),
    "a reversed result": (lambda g, x: g.Concat(g.Slice(product(g, x), [-1], [-9], [2], [-1]), x, axis=2), 2),
    "outputs that are views": (lambda g, x: g.Split(x, [1, 3, 4], axis=2, outputs=3), 1),
    "a Concat of a Concat": (lambda g, x: g.Concat(g.Concat(x, x, axis=1), g.Concat(x, x, axis=1), axis=2), 2),
}


@pytest.mark.parametrize("name", ROWS)
def test_results_and_launches(name, device):
    (build, most), g = ROWS[name], Graph()
    outputs = build(g, g.input("x", ["n", "length", 8]))
    model = g.model(*[outputs] if isinstance(outputs, str) else outputs)
    session = open_session(model, device)
    with checking_plans():
        for sizes in (2, 5), (3, 7), (1, 3), (2, 0), (2, 1), (2, 5):
            feeds = {"x": normal(*sizes, 8)}
            assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
            assert_all_on_gpu(session)
    assert session.last_run.launches == most
