"""Pieces that move whole rows about, join results, and build tables from shapes."""

from .basic import changed, combined, reshaped, smooth, transpose
from .maker import F32, I64, is_fixed, most, need

_END = 2**62


def _rolled(m, x):
    axis, by = m.random.randrange(x.rank - m.chance(0.9)), m.choose(1, -1, 2)
    parts = m.g.Slice(x.name, [by], [_END], [axis]), m.g.Slice(x.name, [0], [by], [axis])
    return m.moved(x, m.g.Concat(*parts, axis=axis))


def _padded(m, x):
    axis, pads = m.random.randrange(x.rank - m.chance(0.9)), [0] * (2 * x.rank)
    need(is_fixed(x.shape[axis]) and x.shape[axis] > 1)
    pads[axis], pads[x.rank + axis] = m.choose(0, 1), m.choose(-1, 0, 1)
    name = m.g.Pad(x.name, pads, x.dtype.type(m.choose(0, 1)))
    return m.moved(x._replace(bound=max(x.bound, 1)), name, changed(x.shape, axis, x.shape[axis] + sum(pads)))


def _partitioned(m, x):
    need(x.rank == 4 and is_fixed(*x.shape[1:]))
    batch, height, width, channels = x.shape
    turned = transpose(m, x, [0, 2, 1, 3])
    return reshaped(m, reshaped(m, turned, (batch, width * height, channels)), x.shape)


def moved_rows(m):
    x = y = m.input([m.choose("n", 2), m.choose(2, 4), m.choose(3, 3, "m"), m.choose(16, 16, 4)])
    for _ in range(m.choose(2, 3, 4)):
        y = m.choose(_rolled, _rolled, _padded, _partitioned)(m, y)
    if y.shape == x.shape and m.g.opset >= 17 and x.dtype == F32 and m.chance(0.4):
        total, scale = combined(m, "Add", x, y, x.shape), m.constant(x.shape[-1:])
        name = m.g.LayerNormalization(total.name, scale.name, epsilon=1.0)
        m.computed(name, x.dtype, x.shape, 4 * total.bound, 8 * total.error, steps=8)


def joined_results(m):
    x = m.pick(lambda each: each.dtype.kind == "f" and each.rank > 0)
    axis = m.random.randrange(x.rank)
    need(is_fixed(x.shape[axis]))
    a, b = smooth(m, x), smooth(m, x) if m.chance(0.7) else x
    m.joined(m.g.Concat(a.name, b.name, axis=axis), a, b, changed(x.shape, axis, 2 * x.shape[axis]))


def table(m):
    x = m.pick(lambda each: each.dtype.kind == "f" and each.rank > 0)
    counting = m.g.Range(0, m.g.Gather(m.g.Shape(x.name), -1), 1)
    totals = m.computed(m.g.CumSum(counting, 0), I64, x.shape[-1:], most(x.shape[-1]) ** 2, 0, 0)
    cast = m.computed(m.g.CastLike(totals.name, x.name), x.dtype, totals.shape, totals.bound, 0, 0)
    need(m.g.opset >= 15)
    combined(m, "Add", x, cast, x.shape)


PIECES = [moved_rows, moved_rows, joined_results, table]
WEIGHT = 1
