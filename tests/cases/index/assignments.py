"""`x[a:b, i] = v` as exporters spell it, and scatters that only look so."""

import numpy as np

from tests.support.indexing import assign, grid, last_index, where_true

from ..case import Case, Fixed, integers, normal

ALL = slice(None)


def assigned(keys, x, value, launches=1, **options):
    return Case(lambda g, x, value: assign(g, x, keys, value), x, value, launches=launches, **options)


def both_ends(g, x):
    x = assign(g, g.Add(g.Mul(g.Pad(x, [0, 1, 0, 0]), 10.0), -5.0), [ALL, 0], -5.0)
    return assign(g, x, [ALL, last_index(g, x)], 5.0)


def repeated(g, x, value):
    """The grid is wider than its lines, so each index comes three times."""
    return assign(g, x, [ALL, 1], value, widen=lambda shape: g.Mul(shape, [1, 3]))


def swapped_columns(g, x, value):
    indices, _ = grid(g, x, [ALL, slice(0, 2)])
    g.nodes[-1].input.reverse()
    return g.ScatterND(x, indices, value)


def from_the_end(g, x, value):
    return g.ScatterND(x, g.Unsqueeze(g.Range(-2, g.Sub(g.Gather(g.Shape(value), 0), 2), 1), [1]), value)


def by_a_mask(g, x, y):
    """`y[x > 0] = softmax(x[x > 0])`"""
    mask = g.Greater(x, 0.0)
    values = g.Softmax(g.GatherND(x, where_true(g, mask)))
    return g.ScatterND(y, where_true(g, g.Expand(mask, g.Shape(y))), values)


def rows_by_a_mask(g, x, mask):
    return g.ScatterND(x, where_true(g, mask), g.Neg(g.GatherND(x, where_true(g, mask))))


def selected(index, axis):
    """`x.select(axis, index).copy_(value)`, as PyTorch's newer exporter spells it."""
    return lambda g, x, value: g.ScatterElements(x, g.Expand(index, g.Shape(value)), value, axis=axis)


def number_by_a_mask(g, x, mask=None):
    mask = mask or g.Greater(x, 0.0)
    count = g.ReduceSum(g.Cast(g.Reshape(mask, [-1]), to=7))
    return g.ScatterND(x, where_true(g, mask), g.Reshape(g.Expand(2.0, count), [-1]))


def filled_before_a_read_back(g, x):
    ones = g.Unsqueeze(g.ConstantOfShape(g.Shape(x), value=np.ones(1, np.float32)), [0])
    return g.Add(ones, g.Reshape(g.Cast(g.NonZero(x), to=1), [-1, 1]))


CASES = {
    "fill-before-a-read-back": Case(filled_before_a_read_back, normal(300), read_backs=1, launches=4),
    "by-a-mask": Case(
        lambda g, x: by_a_mask(g, x, g.ConstantOfShape(g.Shape(x))), normal(5, 7), read_backs=1, launches=9
    ),
    "by-a-mask-of-unproven-shape": Case(by_a_mask, normal(5, 7), normal(5, 7, seed=1), read_backs=1),
    "rows-by-a-mask": Case(rows_by_a_mask, normal(3, 5, 8), normal(3, 5) > 0, read_backs=1),
    "by-an-empty-mask": Case(rows_by_a_mask, normal(3, 5, 8), normal(3, 5) > 9, read_backs=1),
    "number-by-a-mask": Case(number_by_a_mask, normal(5, 7), launches=1),
    "number-by-a-smaller-mask": Case(number_by_a_mask, normal(5, 7), normal(1, 7) > 0, read_backs=1),
    "selected-column": Case(selected(-2, -1), normal(3, 5, 7), normal(3, 5, 1), known=1, launches=1),
    "selected-corner-of-a-row": Case(selected(2, 1), normal(3, 5, 7), normal(2, 1, 4), known=2, launches=1),
    "selected-by-constants": Case(
        "ScatterElements", normal(5, 7), Fixed(np.full((1, 7), 3)), normal(1, 7), known=2, launches=1
    ),
    "selected-twice": Case(selected(2, 1), normal(5, 7), normal(5, 2), known=1),
    "selected-unevenly": Case("ScatterElements", normal(5, 3), Fixed(np.array([[3, 3, 1]])), normal(1, 3), known=2),
    "one-column": assigned([ALL, 2], normal(5, 7), normal(5, 1)),
    "negative-index": assigned([ALL, -1], normal(5, 7), normal(1, 1)),
    "every-other-column": assigned([ALL, slice(1, None, 2)], normal(5, 7), normal(5, 3)),
    "backwards": assigned([slice(None, None, -2), slice(5, 1, -1)], normal(5, 7), normal(3, 4)),
    "nothing": assigned([slice(3, 3), ALL], normal(5, 7), normal(1, 7)),
    "of-an-empty-tensor": assigned([ALL, 2], normal(0, 7), normal(1, 1), launches=0),
    "rows": assigned([slice(1, 4)], normal(5, 8), normal(3, 8)),
    "constant-lines": assigned([[0, 2, 4], [3, 4]], normal(5, 7), normal(3, 2)),
    "window-of-whole-vectors": assigned(
        [ALL, slice(1, 3), slice(8, 24)], *(normal(2, n, m, dtype="float16") for n, m in [(4, 32), (2, 16)])
    ),
    "fixed-sizes": assigned([ALL, slice(1, 3)], normal(5, 7), normal(5, 2), known=2),
    "fixed-sizes-too-large-to-fold": assigned([ALL, slice(1, None)], normal(600, 600), normal(600, 1), known=2),
    "booleans": assigned([ALL, 0], normal(5, 7) > 0, Fixed(np.array(True))),
    "both-ends-of-a-padded-row": Case(both_ends, normal(6, 10), launches=1),
    "uneven-line": assigned([ALL, [0, 1, 4]], normal(5, 7), normal(5, 3), launches=None),
    "line-with-a-repeat": assigned([ALL, [2, 2]], normal(5, 7), normal(5, 1), launches=None),
    "line-across-zero": assigned([ALL, [-1, 0, 1]], normal(5, 7), normal(5, 3), launches=None),
    "index-from-data": Case(
        lambda g, x, i: assign(g, x, [ALL, g.ReduceMax(i, keepdims=0)], 1.0), normal(5, 7), integers(0, 7, 300)
    ),
    "grid-wider-than-its-lines": Case(repeated, normal(5, 7), normal(5, 1)),
    "columns-swapped": Case(swapped_columns, normal(4, 4), normal(4, 2)),
    "range-from-the-end": Case(from_the_end, normal(6, 3), normal(4, 3)),
    "with-a-reduction": Case(lambda g, x: assign(g, x, [ALL, 1], 2.0, reduction="add"), normal(5, 7)),
}
