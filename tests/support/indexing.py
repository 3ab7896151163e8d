"""Indexing as PyTorch exports it."""

import numpy as np

END = 2**63 - 1


def line(g, x, axis, key):
    """The indices along one axis. A key is a slice, a number, a list of numbers, or the name of a scalar."""
    if not isinstance(key, slice):
        return g.Unsqueeze(key, [0]) if isinstance(key, str) else g.constant(np.ravel(key))
    counting = g.Range(0, g.Cast(g.Gather(g.Shape(x), axis), to=7), 1)
    if key == slice(None):
        return counting
    step = key.step or 1
    start, end = (0, END) if step > 0 else (-1, -END)
    start, end = start if key.start is None else key.start, end if key.stop is None else key.stop
    return g.Slice(counting, [start], [end], [0], [step])


def grid(g, x, keys, widen=None):
    """The indices of `x[keys]`, and the shape of their grid. `widen` may change the shape that they are given."""
    depth = len(keys)
    lines = [g.Reshape(line(g, x, axis, key), [-1] + [1] * (depth - 1 - axis)) for axis, key in enumerate(keys)]
    total = lines[0]
    for each in lines[1:]:
        total = g.Add(total, each)
    shape = g.Shape(total) if widen is None else widen(g.Shape(total))
    if depth == 1:
        return g.Unsqueeze(lines[0], [-1]), shape
    columns = []
    for each in lines:
        ones = g.ConstantOfShape(g.Shape(shape), value=np.array([1]))
        columns.append(g.Unsqueeze(g.Expand(each, g.Where(g.Equal(shape, g.Mul(ones, -1)), ones, shape)), [-1]))
    return g.Concat(*columns, axis=-1), shape


def assign(g, x, keys, value, widen=None, **attributes):
    """`x[keys] = value`. The value broadcasts to the part, in which every axis of x is kept."""
    indices, shape = grid(g, x, keys, widen)
    whole = g.Concat(shape, g.Slice(g.Shape(x), [len(keys)], [END]), axis=0)
    return g.ScatterND(x, indices, g.Reshape(g.Expand(value, whole), whole, **_allow_zero(g)), **attributes)


def _allow_zero(g):
    return {"allowzero": 1} if g.opset >= 14 else {}


def last_index(g, x):
    return g.Sub(g.Gather(g.Shape(x), -1), 1)


def where_true(g, mask):
    return g.Transpose(g.NonZero(mask), perm=[1, 0])
