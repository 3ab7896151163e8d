"""Chains through views, gathers and pads, and graphs that must stay apart."""

import numpy as np

from tests.support.indexing import END, where_true

from ..case import Case, f32, integers, normal


def skewed(g, scores, relative):
    """Relative positions become absolute ones, as in Music Transformer and Transformer-XL."""
    heads, n = (g.Gather(g.Shape(relative), [axis]) for axis in (0, 1))
    flat = g.Reshape(g.Pad(relative, [0, 0, 0, 0, 0, 1]), [0, -1])
    flat = g.Pad(flat, g.Concat([0, 0, 0], g.Sub(n, [1]), axis=0))
    rows = g.Reshape(flat, g.Concat(heads, g.Add(n, [1]), [-1], axis=0))
    return g.Add(scores, g.Slice(rows, g.Concat([0], g.Sub(n, [1]), axis=0), g.Concat(n, [END], axis=0), [1, 2]))


def gates(g, x, bias):
    first, second = g.Split(g.Add(x, bias), axis=-1, num_outputs=2, outputs=2)
    return g.Mul(g.Tanh(first), g.Sigmoid(second))


def regrouped(g, x, y):
    return g.Add(g.Reshape(g.Transpose(g.Neg(x), perm=[0, 2, 1, 3]), [0, 0, -1]), y)


def differences(g, x, indices):
    widths = g.Sub(g.Slice(x, [1], [END], [1]), g.Slice(x, [0], [-1], [1]))
    picks = [g.Gather(g.GatherElements(each, indices, axis=-1), 0, axis=1) for each in (x, widths)]
    return g.Div(*picks)


def embedded(g, table, ids, positions):
    return g.Add(g.Mul(g.Gather(table, ids), 4.0), positions)


def read_twice(g, x):
    y = g.Exp(x)
    return [g.Neg(g.Transpose(y)), g.Softmax(y)]


def as_its_own_filling(g, x):
    y = g.Neg(x)
    return g.Pad(y, [1, 1], y)


def pooled(g, x, mask):
    return g.Sqrt(g.Abs(g.ReduceSum(g.Mul(x, g.Unsqueeze(mask, [-1])), [1], keepdims=0)))


def searched(g, edges, x):
    return g.Sub(g.ReduceSum(g.Cast(g.GreaterOrEqual(x, edges), to=7), [-1], keepdims=0), 1)


def masked_sum(g, x, y, mask):
    total = g.Add(x, y)
    return [total, g.Mul(total, mask)]


def with_a_reader_between(g, x):
    y = g.Exp(x)
    return g.Mul(y, g.Softmax(y))


CASES = {
    "skew": Case(skewed, normal(2, 5, 5), normal(2, 5, 9), launches=1),
    "skew-of-one": Case(skewed, normal(2, 1, 1), normal(2, 1, 1), launches=1),
    "split": Case(gates, normal(3, 32), normal(32), launches=1),
    "split-unaligned": Case(gates, normal(3, 10), normal(3, 1), launches=1),
    "split-float16": Case(gates, normal(3, 32, dtype="float16"), normal(32, dtype="float16"), launches=1),
    "reshape-that-needs-a-copy": Case(regrouped, normal(2, 3, 5, 8), normal(2, 5, 24), launches=1),
    "reshape-that-is-a-view": Case(regrouped, normal(2, 3, 1, 8), normal(24), launches=1),
    "gathered-differences": Case(differences, normal(6, 11), integers(-10, 10, 6, 1), known=1, launches=1),
    "embedding": Case(embedded, normal(9, 16), integers(-9, 9, 2, 5), normal(5, 16), launches=1),
    "embedding-empty": Case(embedded, normal(9, 16), integers(0, 9, 2, 0), normal(16), launches=0),
    "computed-indices": Case(
        lambda g, x, i: g.GatherElements(x, g.Clip(i, np.int32(0), np.int32(6)), axis=1),
        normal(4, 7),
        integers(-20, 20, 4, 9, dtype="int32"),
        launches=1,
    ),
    "batched-points": Case(
        lambda g, x, i: g.Abs(g.GatherND(x, i, batch_dims=1)),
        normal(2, 3, 3, 8),
        integers(-3, 3, 2, 5, 2),
        known=1,
        launches=1,
    ),
    "selected-by-a-mask": Case(
        lambda g, x, mask: g.GatherND(g.Exp(x), where_true(g, mask)), normal(4, 5, 8), normal(4, 5) > 0, read_backs=1
    ),
    "pad-that-crops": Case(
        lambda g, x, value: g.Pad(g.Sqrt(g.Abs(x)), [-1, 4, 2, -4], value, [0, 1]),
        normal(4, 8),
        f32(7).reshape(()),
        launches=1,
    ),
    "pad-of-nothing": Case(lambda g, x: g.Pad(g.Neg(x), [1, 0, 1, 0]), normal(0, 8), launches=1),
    "pad-by-attributes": Case(
        lambda g, x: g.Exp(g.Unsqueeze(g.Pad(x, pads=[0, 2, 1, 0], value=1.5), axes=[0])),
        normal(3, 5),
        opset=10,
        launches=1,
    ),
    "positions": Case(
        lambda g, x: g.Mul(x, g.Cast(g.Reshape(g.Add(g.Range(0, g.Size(x), 1), 1), g.Shape(x)), to=1)),
        normal(3, 8),
        launches=1,
    ),
    "broadcast-mask": Case(
        lambda g, x, mask: g.Add(x, g.Unsqueeze(g.Mul(g.Sub(1.0, mask), -9.0), [1])),
        normal(2, 3, 8),
        normal(2, 8),
        launches=1,
    ),
    "sum-of-columns": Case(pooled, normal(2, 5, 8), normal(2, 5), launches=1),
    "sum-in-two-passes": Case(pooled, normal(1, 40000, 1), normal(1, 40000), launches=2, tolerance=1e-3),
    "sum-of-nothing": Case(pooled, normal(2, 0, 8), normal(2, 0), launches=1),
    "count-in-rows": Case(searched, normal(6, 11), normal(6, 1), launches=1),
    "count-in-vectors": Case(searched, normal(6, 12), normal(6, 1), launches=1),
    "axes-by-attribute": Case(
        lambda g, x: g.ReduceMax(g.Neg(x), axes=[0, 2]), normal(3, 4, 8, dtype="float16"), opset=13, launches=1
    ),
    "search": Case(lambda g, x: g.ArgMin(g.Abs(x), axis=1), normal(3, 40), launches=1),
    "running-count": Case(lambda g, x: g.CumSum(g.Cast(x, to=7), 1, reverse=1), normal(3, 170) > 0, launches=1),
    "two-results": Case(masked_sum, normal(3, 8), normal(3, 8, seed=1), normal(3, 1), launches=1),
    "two-results-of-two-shapes": Case(masked_sum, normal(1, 7), normal(1, 1), normal(3, 1), launches=2),
    "two-results-one-empty": Case(masked_sum, normal(1, 7), normal(1, 1), normal(0, 1), launches=1),
    "siblings": Case(lambda g, x: [g.Sin(x), g.Cos(x), g.Greater(x, 0.25)], normal(3, 8), launches=1),
    "reader-between-two-results": Case(with_a_reader_between, normal(3, 8)),
    "read-again": Case(read_twice, normal(3, 5)),
    "pad-by-reflection": Case(lambda g, x: g.Neg(g.Pad(x, [2, 1], mode="reflect")), normal(5)),
    "its-own-filling": Case(as_its_own_filling, f32(3)),
}
