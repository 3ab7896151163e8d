"""Norms, attention and the other parts of a transformer as fusion looks for them, and near misses of those."""

import numpy as np

from .basic import binary, cast, changed, combined, is_real, reshaped, transpose
from .layers import activation, product, rows
from .maker import F16, F32, F64, I32, I64, PAST, TOTAL, is_fixed, most, need


def _over_deviation(m, x, variance, number):
    g = m.g
    total = g.Add(variance, number(0.25))
    return m.choose(
        lambda: g.Div(x, g.Sqrt(total)),
        lambda: g.Div(x, g.Sqrt(total)),
        lambda: g.Mul(g.Reciprocal(g.Sqrt(total)), x),
        lambda: g.Mul(x, g.Div(number(1), g.Sqrt(total))),
        lambda: g.Mul(x, g.Pow(total, number(m.choose(-0.5, -0.5, -1)))),
    )()


def _normalized(m, name, x, terms):
    return m.computed(name, x.dtype, x.shape, 1 + min(8 * x.bound, terms**0.5), 16 * x.error, steps=4 + 2 * x.bound)


def _spelt_out_norm(m, x):
    g, narrow = m.g, x.dtype
    x = cast(m, x, F32 if narrow == F16 else F64) if narrow != F64 and m.chance(0.25) else x
    need(x.dtype != F16 or x.bound < 100)
    fixed = [axis for axis, dim in enumerate(x.shape) if is_fixed(dim)]
    usual = [-2, -1] if x.rank - 2 in fixed and m.chance(0.2) else [m.choose(-1, x.rank - 1)]
    first, second = (usual if m.chance(0.85) else [m.choose(*fixed)] for _ in range(2))
    centred = g.Sub(x.name, m.reduction("ReduceMean", x.name, first)) if m.chance(0.6) else x.name
    squares = g.Mul(centred, centred) if m.chance(0.5) else g.Pow(centred, x.dtype.type(2))
    name = _over_deviation(m, centred, m.reduction("ReduceMean", squares, second), x.dtype.type)
    if centred != x.name and m.chance(0.1):
        m.computed(centred, x.dtype, x.shape, 2 * x.bound, 2 * x.error, steps=2)
    y = _normalized(m, name, x, most(*[x.shape[axis] for axis in second]))
    y = cast(m, y, narrow) if y.dtype != narrow else y
    for op in m.choose(["Mul", "Add"], ["Mul", "Add"], ["Mul"], ["Add"], []):
        y = combined(m, op, y, m.constant(y.shape[-1:], narrow, 1), y.shape) if m.chance(0.75) else binary(m, y, op)
    return y


def norm(m, x=None):
    x, g = x or rows(m), m.g
    for _ in range(m.choose(0, 0, 1, 1, 2)):
        x = binary(m, x, "Add")
    need(x.rank and is_fixed(x.shape[-1]) and x.shape[-1] > 1)
    if g.opset < 17 or m.chance(0.6):
        return _spelt_out_norm(m, x)
    axis = -2 if x.rank > 1 and is_fixed(x.shape[-2]) and m.chance(0.2) else -1
    op, count = m.choose(("LayerNormalization", m.choose(1, 2, 2)), *[("RMSNormalization", 1)] * (g.opset >= 23))
    parameters = [m.constant(x.shape[axis:], x.dtype, 1).name for _ in range(count)]
    return _normalized(m, getattr(g, op)(x.name, *parameters, axis=axis, epsilon=0.25), x, most(*x.shape[axis:]))


def _look_up(m, lead, width):
    """Feeds of integers lie between -2 and 2."""
    if len(lead) == 1 and is_fixed(*lead) and m.chance(0.5):
        table, axis, ids = m.constant((*lead, 3)), 1, [width]
    else:
        table, axis, ids = m.choose(m.constant, m.constant, m.input)((m.choose(3, 5), width)), m.choose(0, -2), lead
    return m.moved(table, m.g.Gather(table.name, m.input(ids, m.choose(I32, I64)).name, axis=axis), (*lead, width))


def embedding(m):
    lead, width = m.choose(("n", "m"), ("n", "m"), ("n", 3), (4,), ()), m.choose(4, 6, 8)
    x = _look_up(m, lead, width)
    for _ in range(m.choose(0, 1, 2)):
        x = combined(m, "Add", x, _look_up(m, lead[m.choose(0, 1) :], width), x.shape)
    norm(m, x)


def _halves(m, x, axis=-1):
    size = x.shape[axis]
    cut = size // 2 if m.chance(0.85) else 1
    if m.chance(0.5):
        names = m.g.Split(x.name, [cut, size - cut], axis=axis, outputs=2)
    else:
        names = [m.g.Slice(x.name, [start], [end], [axis]) for start, end in ((0, cut), (cut, 2**63 - 1))]
    return [m.moved(x, name, changed(x.shape, axis % x.rank, n)) for name, n in zip(names, (cut, size - cut))]


def gate(m):
    x = rows(m)
    if m.chance(0.5):
        a, b = (product(m, x, 4) for _ in range(2))
    else:
        a, b = _halves(m, product(m, x, 8))
    need(a.shape == b.shape)
    combined(m, "Mul", activation(m, a), b, a.shape)


def rotary(m, x=None):
    x, g = x or rows(m), m.g
    axis = m.choose(-1, -1, -1, *[at for at, dim in enumerate(x.shape) if is_fixed(dim)])
    parts = _halves(m, x, axis)[:: m.choose(-1, -1, -1, 1)]
    negated = m.choose(0, 0, 0, 0, 1)
    parts[negated] = m.moved(parts[negated], g.Neg(parts[negated].name))
    turned = m.moved(x, g.Concat(*[each.name for each in parts], axis=axis))
    terms = [combined(m, "Mul", each, m.partner(x), x.shape) for each in (x, turned)]
    return combined(m, m.choose("Add", "Add", "Add", "Add", "Sub"), *terms, x.shape)


def _weights(m, scores):
    """A softmax, which may hide keys. A row with all hidden by minus infinity is NaN until a Where clears it."""
    g, number, axis = m.g, scores.dtype.type, m.choose(-1, -1, -1, scores.rank - 1, scores.rank - 1, -2)
    name, bound, fill = scores.name, scores.bound, m.choose(None, None, -64, -np.inf)
    if fill:
        shape = [m.choose(dim, dim, 1) for dim in scores.shape[m.random.randrange(scores.rank) :]]
        mask = g.Greater(m.input(shape, F32).name, np.float32(-1))
        if m.chance(0.5):
            name = g.Where(mask, name, number(fill))
        else:
            name, bound = g.Add(name, g.Where(mask, number(0), number(fill))), bound + 64 * np.isfinite(fill)
    name = g.Softmax(name, axis=axis)
    if fill == -np.inf:
        name = g.Where(g.IsNaN(name), number(m.choose(0, 0, 0, 1)), name)
    return m.computed(name, scores.dtype, scores.shape, 1, 2 * scores.error, steps=4 + bound / 4)


def _attend(m, q, k, v):
    keys, width = k.shape[-2:]
    q, k = (combined(m, "Mul", x, m.constant((), x.dtype, 1), x.shape) if m.chance(0.25) else x for x in (q, k))
    turned = transpose(m, k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])
    scores = m.summed(m.g.MatMul(q.name, turned.name), q, turned, (*q.shape[:-1], keys), width)
    for op in m.choose([], ["Mul"], ["Add"], ["Mul", "Add"]):
        scores = binary(m, scores, op)
    need(scores.shape[-1] == keys)
    weights = _weights(m, cast(m, scores, F32) if q.dtype == F16 and m.chance(0.5) else scores)
    weights = cast(m, weights, q.dtype) if weights.dtype != q.dtype else weights
    return m.summed(m.g.MatMul(weights.name, v.name), weights, v, (*scores.shape[:-1], v.shape[-1]), most(keys))


def attention(m):
    q = m.pick(lambda x: is_real(x) and x.rank >= 2 and is_fixed(x.shape[-1]) and x.bound <= 16, ["n", 2, "m", 8])
    lead = (*[m.choose(dim, dim, dim, 1) for dim in q.shape[m.random.randint(0, q.rank - 2) * m.chance(0.2) : -2]],)
    keys = m.choose(1, 3, 5, "m")
    _attend(m, q, *(m.input((*lead, keys, width), q.dtype) for width in (q.shape[-1], m.choose(q.shape[-1], 3))))


def _heads(m, x, count):
    y = product(m, x, 4 * count)
    y = combined(m, "Add", y, m.constant(y.shape[-1:]), y.shape) if m.chance(0.6) else y
    return transpose(m, reshaped(m, y, (*y.shape[:2], count, 4)), [0, 2, 1, 3])


def _cached(m, x):
    past = m.input(changed(x.shape, 2, PAST))
    return m.joined(m.g.Concat(past.name, x.name, axis=2), x, past, changed(x.shape, 2, TOTAL))


def _repeated(m, x):
    """Each head twice, for a group of queries."""
    batch, heads, *rest = x.shape
    spread = m.moved(x, m.g.Expand(m.g.Unsqueeze(x.name, [2]), [2, 1, 1]), (batch, heads, 2, *rest))
    return reshaped(m, spread, (batch, 2 * heads, *rest))


def self_attention(m):
    """From the projections to the joined heads; or one step of it, with a cache."""
    x, heads, groups = m.input(["n", m.choose("m", 5, 1, 1), 4]), m.choose(1, 2), m.choose(1, 1, 2)
    q, k, v = (_heads(m, x, count) for count in (heads * groups, heads, heads))
    q, k = (rotary(m, q), rotary(m, k)) if m.chance(0.2) else (q, k)
    k, v = (_cached(m, k), _cached(m, v)) if x.shape[1] == 1 else (k, v)
    k, v = (_repeated(m, k), _repeated(m, v)) if groups > 1 else (k, v)
    y = _attend(m, q, k, v)
    need(y.shape == q.shape)
    reshaped(m, transpose(m, y, [0, 2, 1, 3]), (*x.shape[:2], 4 * heads * groups))


PIECES = [norm, norm, norm, embedding, gate, rotary, attention, attention, self_attention]
WEIGHT = 2
