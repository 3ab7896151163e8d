"""Rolls, paddings and window partitions become one Gather, and look-alikes do not."""

import numpy as np
import pytest

from tests.cases.case import normal
from tests.support.backends import assert_all_on_gpu, explain, open_session
from tests.support.builder import Graph
from tests.support.fresh_plans import checking_plans
from tests.support.oracle import assert_close, run_onnxruntime

END, IMAGES = 2**62, ["n", 4, 4, 16]


def roll(g, x, axis, by=1):
    return g.Concat(g.Slice(x, [by], [END], [axis]), g.Slice(x, [0], [by], [axis]), axis=axis)


def windows(g, x, side=4, width=16):
    split = g.Reshape(x, [-1, side // 2, 2, side // 2, 2, width])
    return g.Reshape(g.Transpose(split, perm=[0, 1, 3, 2, 4, 5]), [-1, 4, width])


def padded(g, x, *value, **mode):
    return windows(g, g.Pad(x, [0, 1, 0, 0, 0, 1, 2, 0], *value, **mode), side=6)


def added_before_a_norm(g, x):
    moved = g.Reshape(windows(g, roll(g, x, 2)), [-1, 4, 4, 16])
    return g.LayerNormalization(g.Add(x, moved), normal(16))


def split_and_swapped(g, x):
    return windows(g, g.Concat(*g.Split(x, [1, 3], axis=1, outputs=2)[::-1], axis=1))


def read_on_the_way(g, x):
    rolled = roll(g, x, 1)
    return g.Concat(g.Reshape(g.Softmax(rolled), [-1, 4, 16]), windows(g, rolled), axis=0)


# Each has the shape of x, and the launches of a repeat.
GATHERED = {
    "shifted windows": (lambda g, x: windows(g, roll(g, roll(g, x, 1), 2)), IMAGES, 1),
    "free sizes": (lambda g, x: roll(g, roll(g, x, 1, -1), -2), ["n", "h", "w", 16], 1),
    "fixed sizes": (lambda g, x: windows(g, roll(g, x, 1)), [2, 4, 4, 16], 1),
    "a Split": (split_and_swapped, IMAGES, 1),
    "reflected": (lambda g, x: padded(g, x, mode="reflect"), IMAGES, 1),
    "padded": (lambda g, x: padded(g, x, 1.5), IMAGES, 2),
    "before a norm": (added_before_a_norm, IMAGES, 1),
}
# Each has the reason that is given, if it is more than a look-alike.
LEFT = {
    "a roll of the last axis": (lambda g, x: roll(g, roll(g, x, 3), -1), IMAGES, ""),
    "a reversed last axis": (lambda g, x: roll(g, g.Slice(roll(g, x, 1), [-1], [-END], [3], [-1]), 2), IMAGES, ""),
    "a shifted last axis": (lambda g, x: roll(g, g.Pad(roll(g, x, 1), [0, 0, 0, 1, 0, 0, 0, -1]), 2), IMAGES, ""),
    "swapped last axes": (lambda g, x: roll(g, g.Transpose(roll(g, x, 1), perm=[0, 1, 3, 2]), 1), ["n", 4, 16, 16], ""),
    "two sources": (lambda g, x: windows(g, g.Concat(x, g.Neg(x), axis=0)), IMAGES, ""),
    "a value that is read on the way": (read_on_the_way, IMAGES, ""),
    "short rows": (lambda g, x: windows(g, roll(g, x, 1), width=4), ["n", 4, 4, 4], "fewer than 16"),
    "two fillings": (lambda g, x: padded(g, g.Pad(x, [0, 2, 2] + [0] * 5, 2.0)), ["n", 2, 2, 16], "more than once"),
    "padding of nothing": (lambda g, x: roll(g, g.Pad(x, [2] + [0] * 7), 1), IMAGES, "may be empty"),
}  # fmt: skip


def built(build, shape):
    g = Graph()
    return g.model(build(g, g.input("x", shape)))


def compare(session, model, shape):
    for sizes in {"n": 1, "h": 1, "w": 5}, {"n": 0, "h": 2, "w": 2}, *[{"n": 3, "h": 3, "w": 4}] * 2:
        feeds = {"x": normal(*[sizes.get(dim, dim) for dim in shape])}
        if feeds["x"].size or shape[1] == "h":  # onnxruntime pads no empty tensor
            assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("name", GATHERED)
def test_it_is_one_gather(name, device):
    build, shape, most = GATHERED[name]
    model = built(build, shape)
    assert [each.rewrite for each in explain(model).rewritten] == ["row_moves"]
    with checking_plans():
        compare(session := open_session(model, device), model, shape)
    assert_all_on_gpu(session)
    assert session.last_run.launches <= most


@pytest.mark.parametrize("name", LEFT)
def test_it_is_left_alone(name, device):
    build, shape, reason = LEFT[name]
    report = explain(model := built(build, shape))
    assert not report.rewritten
    assert [reason in each.reason for each in report.declined] == [True] * bool(reason)
    compare(open_session(model, device), model, shape)


def test_a_shared_weight_of_each_head_is_not_copied(device):
    g = Graph()
    heads = g.Transpose(g.input("x", ["n", 5, 3, 8]), perm=[0, 2, 1, 3])
    model = g.model(g.Transpose(g.MatMul(heads, g.input("w", [3, 8, 4])), perm=[0, 2, 1, 3]))
    session, feeds = open_session(model, device), {"x": normal(2, 5, 3, 8), "w": np.float32(normal(3, 8, 4))}
    assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
    assert session.last_run.launches == 1
