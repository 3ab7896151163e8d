"""Indices made of Ranges, biases by distance, and attention whose scores are reshaped or meet gathered biases."""

from math import prod

import numpy as np

from .basic import binary, changed, combined, transpose
from .maker import I32, I64, most, need
from .transformer import _attend, _weights


def _size(m, x, axis):
    return m.g.Gather(m.g.Shape(x.name), axis)


def _places(m, x, axis):
    """Each index of that axis once: forwards or backwards, and counted from the start, from the end, or from either."""
    g, size = m.g, _size(m, x, axis)
    counted = g.Range(0, size, 1)
    return m.choose(
        lambda: counted,
        lambda: counted,
        lambda: g.Sub(g.Range(3, g.Add(size, 3), 1), 3),
        lambda: g.Sub(counted, size),
        lambda: g.Sub(-1, counted),
        lambda: g.Add(counted, -1),
    )()


def _padding(m, lead, keys):
    """mask[samples, keys], in either exporter's spelling."""
    g, x = m.g, m.input((lead, keys), m.choose(I32, I64))
    mask = g.Cast(x.name, to=9)
    samples, keys = g.Unsqueeze(_places(m, x, 0), [1]), g.Unsqueeze(_places(m, x, 1), [0])
    if m.chance(0.5):
        shape = g.Shape(g.Max(samples, keys))
        return g.GatherND(
            mask, g.Concat(*(g.Unsqueeze(g.Expand(each, shape), [-1]) for each in (samples, keys)), axis=-1)
        )
    index = g.Add(g.Unsqueeze(g.Range(0, _size(m, x, 1), 1), [0]), g.Mul(samples, _size(m, x, 1)))
    return g.Squeeze(g.Gather(g.Flatten(mask, axis=2), index), [2])


def masked(m):
    x = m.pick(lambda each: each.rank == 2, ["n", "m"])
    m.moved(x, m.g.Where(_padding(m, *x.shape), x.name, x.dtype.type(1)))


def windows(m):
    x, g = m.pick(lambda each: each.rank > 0), m.g
    axis = m.random.randrange(x.rank)
    need(isinstance(size := x.shape[axis], int) and size > 1)
    width, hop = m.random.randint(1, size), m.choose(1, 2)
    count = (size - width) // hop + 1
    firsts = g.Mul(g.Unsqueeze(g.Range(0, _unknown(m, count), 1), [1]), hop)
    index = g.Add(firsts, np.arange(width)[:: m.choose(1, -1)] - m.choose(0, 0, 1, size))
    m.moved(x, g.Gather(x.name, index, axis=axis), changed(x.shape, axis, count, width))


def _unknown(m, value):
    """A constant that only a run can tell."""
    return m.g.Add(m.g.Mul(_size(m, m.input(["n"]), 0), 0), value)


def _by_distance(m, queries, keys):
    """Indices from 0 to 4."""
    g = m.g
    a, b = (g.Range(0, _size(m, m.input([dim]), 0), 1) for dim in (queries, keys))
    pair = [g.Unsqueeze(g.Add(a, m.choose(0, 2)), [1]), g.Unsqueeze(b, [0]) if m.chance(0.5) else b]
    distance = g.Sub(*m.random.sample(pair, 2))
    if m.chance(0.3):
        distance = g.Max(distance, g.Expand(-1, g.Shape(distance)))
    if m.chance(0.3):
        distance = g.Squeeze(g.Neg(g.Slice(g.Unsqueeze(distance, [0]), [-1], [-99], [1], [-1])), [0])
    return g.Clip(g.Add(distance, 2), 0, 4)


def relative_bias(m):
    queries, keys, table = m.choose("n", 3), m.choose("m", 4), m.constant((5, 2))
    bias = m.moved(table, m.g.Gather(table.name, _by_distance(m, queries, keys)), (queries, keys, 2))
    q, k, v = (m.input((2, dim, 8)) for dim in (queries, keys, keys))
    _mix(m, combined(m, "Add", _product(m, q, k), transpose(m, bias, [2, 0, 1]), (2, queries, keys)), v)


def _product(m, q, k):
    turned = transpose(m, k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])
    return m.summed(m.g.MatMul(q.name, turned.name), q, turned, (*q.shape[:-1], k.shape[-2]), 8)


def _mix(m, scores, v):
    weights = _weights(m, scores)
    m.summed(m.g.MatMul(weights.name, v.name), weights, v, (*scores.shape[:-1], 8), most(scores.shape[-1]))


def _reshaped(m, x, shape):
    return m.moved(x, m.g.Reshape(x.name, _unknown(m, list(shape)) if m.chance(0.6) else list(shape)), shape)


def _cut_anew(m, x, matrix):
    """Mostly into matrices of that shape."""
    queries, keys = matrix
    ends = m.choose(
        *[matrix] * 5, (keys, queries), (queries * keys,), (queries, keys // 2, 2), (1, queries, 2, keys // 2)
    )
    need(prod(x.shape) % prod(ends) == 0)
    count = prod(x.shape) // prod(ends)
    first = m.choose(*[each for each in range(1, count + 1) if count % each == 0])
    return _reshaped(m, x, (*m.choose((count,), (first, count // first)), *ends))


def _gathered(m, shape):
    g, is_turned = m.g, m.chance(0.5)
    *lead, rows, columns = (*shape[:-2], *shape[-2:][:: -1 if is_turned else 1])
    indices = (
        _by_distance(m, rows, columns)
        if m.chance(0.5)
        else g.Clip(m.input((rows, columns), I64).name, m.choose(0, 0, -1), 9)
    )
    table = m.input((*lead, rows, 5))
    name = g.GatherElements(table.name, g.Expand(indices, [*lead, 1, 1]), axis=-1)
    picked = m.moved(table, name, (*lead, rows, columns))
    return transpose(m, picked, [*range(len(lead)), len(lead) + 1, len(lead)]) if is_turned else picked


def _decomposed(m, shape):
    *lead, keys = shape
    need(keys % 2 == 0)
    total = combined(m, "Add", m.input((*lead, keys // 2, 1)), m.input((*lead, 1, 2)), (*lead, keys // 2, 2))
    return _reshaped(m, total, shape)


def reshaped_attention(m):
    matrix = m.choose(1, 2, 3, 4), m.choose(4, 6)

    def heads(length):
        if m.chance(0.5):
            return m.input((4, length, 8))
        return _reshaped(m, transpose(m, m.input((2, length, 2, 8)), [0, 2, 1, 3]), (4, length, 8))

    scores = _product(m, *map(heads, matrix))
    for _ in range(m.choose(1, 2, 3)):
        if bias := m.choose(None, None, _gathered, _decomposed):
            scores = combined(m, "Add", scores, bias(m, scores.shape), scores.shape)
        elif m.chance(0.7):
            scores = binary(m, scores, "Add")
        scores = _cut_anew(m, scores, matrix)
    if m.chance(0.8):
        need(prod(scores.shape) % prod(matrix) == 0)
        scores = _reshaped(m, scores, (prod(scores.shape) // prod(matrix), *matrix))
    weights = _weights(m, scores)
    weights = _cut_anew(m, weights, matrix) if m.chance(0.4) else weights
    keys = weights.shape[-1]
    v = heads(keys) if weights.shape[:-2] == (4,) else m.input((*weights.shape[:-2], keys, 8))
    m.summed(m.g.MatMul(weights.name, v.name), weights, v, (*weights.shape[:-1], 8), keys)


def doubled_angles(m):
    g, angles = m.g, m.input((m.choose("n", 1), "m", 4))
    doubled = g.Concat(angles.name, angles.name if m.chance(0.8) else g.Neg(angles.name), axis=-1)
    cos, sin = (
        m.computed(g.Unsqueeze(getattr(g, op)(doubled), [1]), m.real, (angles.shape[0], 1, "m", 8), 1, 0)
        for op in m.choose(("Cos", "Sin"), ("Cos", "Sin"), ("Sin", "Sin"))
    )

    def rotated(x):
        first, second = g.Split(x.name, [4, 4], axis=-1, outputs=2)
        turned = m.moved(x, g.Concat(g.Neg(second), first, axis=-1))
        return combined(
            m, "Add", combined(m, "Mul", x, cos, x.shape), combined(m, "Mul", turned, sin, x.shape), x.shape
        )

    q, k, v = (m.input(("n", 2, "m", 8)) for _ in range(3))
    _attend(m, rotated(q), rotated(k), v)


PIECES = [masked, windows, relative_bias, reshaped_attention, reshaped_attention, doubled_angles]
WEIGHT = 1
