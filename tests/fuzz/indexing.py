"""Assignments, and chains through views, gathers and pads."""

import numpy as np

from tests.support.indexing import assign, last_index, where_true

from . import basic
from .basic import changed, spelt, with_axis
from .maker import F16, I32, I64, is_fixed, most, need


def _either(m, name, a, b, shape):
    return m.computed(name, a.dtype, shape, max(a.bound, b.bound), max(a.error, b.error), max(a.grain, b.grain))


def _key(m, dim):
    """An index along an axis of that size, and the size of what it takes."""
    if not is_fixed(dim) or m.chance(0.3):
        return slice(None), dim
    if m.chance(0.4):
        return m.random.randrange(-dim, dim), 1
    if m.chance(0.2):
        indices = m.random.sample(range(dim), m.random.randint(1, dim))
        return indices, len(indices)
    key = slice(m.random.randrange(dim), m.random.randint(-dim - 1, dim), m.choose(1, 1, 2, 3, -1, -2))
    return key, len(range(dim)[key])


def assignment(m, x=None):
    x = x or m.pick(lambda each: each.rank)
    need(x.rank and m.g.opset > 13)
    keys, sizes = map(list, zip(*[_key(m, dim) for dim in x.shape[: m.random.randint(1, x.rank)]]))
    if len(keys) == x.rank and is_fixed(x.shape[-1]) and m.chance(0.2):
        keys[-1], sizes[-1] = last_index(m.g, x.name), 1
    value = m.operand([*sizes, *x.shape[len(keys) :]], x.dtype)
    value = basic.unary(m, value) if m.chance(0.5) else value
    return _either(m, assign(m.g, x.name, keys, value.name), x, value, x.shape)


def selection(m):
    """`x[..., i, ...] = value`, as a ScatterElements."""
    x = m.pick(lambda each: each.rank)
    need(m.g.opset > 10)
    axis = _axis(m, x)
    value = m.input(changed(x.shape, axis, m.choose(1, 1, 1, 2)), x.dtype)
    indices = m.g.Expand(m.random.randrange(-x.shape[axis], x.shape[axis]), m.g.Shape(value.name))
    return _either(m, m.g.ScatterElements(x.name, indices, value.name, axis=spelt(m, x, axis)), x, value, x.shape)


def _indices(m, shape, extent):
    """In range, and known only at run time."""
    dtype = m.choose(I32, I64)
    return m.g.Clip(m.input(shape, dtype).name, dtype.type(-extent), dtype.type(extent - 1))


def _axis(m, x, fits=is_fixed):
    need(axes := [axis for axis, dim in enumerate(x.shape) if fits(dim)])
    return m.choose(*axes)


def gather(m, x):
    axis, kind = _axis(m, x), m.choose("Gather", "GatherElements", "GatherND")
    if kind == "Gather":
        dims = m.choose((), (1,), ("n",), (2, 2))
        name = m.g.Gather(x.name, _indices(m, dims, x.shape[axis]), axis=spelt(m, x, axis))
        return m.moved(x, name, changed(x.shape, axis, *dims))
    if kind == "GatherElements":
        shape = changed(x.shape, axis, m.choose(1, 3, "m"))
        return m.moved(x, m.g.GatherElements(x.name, _indices(m, shape, x.shape[axis]), axis=spelt(m, x, axis)), shape)
    indexed = x.shape[axis : axis + m.choose(1, 2)]
    need(is_fixed(*indexed))
    picks = (*x.shape[:axis], m.choose(1, "n"))
    indices = m.g.Cast(_indices(m, (*picks, len(indexed)), min(indexed)), to=7)
    return m.moved(x, m.g.GatherND(x.name, indices, batch_dims=axis), (*picks, *x.shape[axis + len(indexed) :]))


def pad(m, x):
    pads = [[m.choose(0, 0, 1, 4, -1) if is_fixed(dim) and dim > 1 else 0 for dim in x.shape] for _ in range(2)]
    shape = [dim + before + after if is_fixed(dim) else dim for dim, before, after in zip(x.shape, *pads)]
    need(x.rank)
    value = m.operand((), x.dtype)
    return _either(m, m.g.Pad(x.name, [*pads[0], *pads[1]], value.name), x, value, shape)


def view(m, x):
    axis, kind = _axis(m, x), m.choose("Slice", "Split", "Gather", "Transpose", "Reshape", "Reshape", "Unsqueeze")
    dim = x.shape[axis]
    if kind == "Slice":
        key = slice(m.random.randrange(dim), m.choose(dim, -1, -dim - 1), m.choose(1, 1, 2, -1))
        name = m.g.Slice(x.name, [key.start], [key.stop], [axis], [key.step])
        return m.moved(x, name, changed(x.shape, axis, len(range(dim)[key])))
    if kind == "Split":
        need(dim % 2 == 0)
        halves = m.g.Split(x.name, [dim // 2] * 2, axis=axis, outputs=2)
        first, second = (m.moved(x, name, changed(x.shape, axis, dim // 2)) for name in halves)
        return basic.combined(m, "Sub", first, second, first.shape)
    if kind == "Gather":
        return m.moved(
            x, m.g.Gather(x.name, np.int64(m.random.randrange(-dim, dim)), axis=axis), changed(x.shape, axis)
        )
    if kind == "Transpose":
        return basic.transpose(m, x, m.random.sample(range(x.rank), x.rank))
    if kind == "Unsqueeze":
        return m.moved(x, m.g.Unsqueeze(x.name, [axis]), changed(x.shape, axis, 1, dim))
    following = x.shape[axis + 1 : axis + 2]
    need(following and is_fixed(*following))
    return basic.reshaped(m, x, (*x.shape[:axis], dim * following[0], *x.shape[axis + 2 :]))


def masked(m, x):
    """`x[mask] = -x[mask]`"""
    need(x.rank and not x.error)
    mask = m.g.Greater(x.name, x.dtype.type(0))
    values = m.g.Neg(m.g.GatherND(x.name, where_true(m.g, mask)))
    return m.moved(x, m.g.ScatterND(x.name, where_true(m.g, m.g.Expand(mask, m.g.Shape(x.name))), values))


def total(m, x):
    axis, keep = _axis(m, x, lambda dim: True), m.choose(0, 1)
    terms = most(x.shape[axis])
    if x.dtype != F16 and m.chance(0.3):
        name, shape = m.g.CumSum(x.name, spelt(m, x, axis), exclusive=m.choose(0, 1)), x.shape
    else:
        name, shape = m.reduction("ReduceSum", x.name, [axis], keepdims=keep), changed(x.shape, axis, *[1] * keep)
    return m.computed(name, x.dtype, shape, terms * x.bound, terms * x.error, x.grain, terms)


def several_results(m):
    x = m.pick()
    for _ in range(m.choose(2, 3, 5)):
        y = m.choose(basic.unary, basic.binary, basic.binary, basic.cast)(m, x)
        m.moved(y, m.g.Identity(y.name))  # which nothing reads, so it is an output
        x = m.choose(x, y)


_STEPS = [basic.unary, basic.binary, view] * 4 + [gather, pad, assignment, total] * 2 + [masked]


def indexed_chain(m):
    x, _ = with_axis(m, is_fixed)
    for _ in range(m.choose(2, 3, 5)):
        x = m.choose(*_STEPS)(m, x)


PIECES = [assignment, selection, several_results, indexed_chain, indexed_chain, indexed_chain]
WEIGHT = 1
