"""Rotations whose cosines and sines are made with each angle twice."""

import numpy as np

from ..case import Fixed, integers, normal
from .attention import attend, qkv, row

FREQUENCIES = 0.7 ** np.arange(8, dtype=np.float32)


def by_halves(g, x):
    first, second = g.Split(x, [8, 8], axis=-1, outputs=2)
    return g.Concat(g.Neg(second), first, axis=-1)


def merged(g, pairs):
    return g.Reshape(pairs, g.Concat(g.Shape(pairs, end=-2), [-1], axis=0))


def by_neighbours(g, x):
    even, odd = (g.Slice(x, [start], [16], [3], [2]) for start in range(2))
    return merged(g, g.Concat(g.Unsqueeze(g.Neg(odd), [-1]), g.Unsqueeze(even, [-1]), axis=-1))


def rotated(g, q, k, v, turn, cos, sin):
    return attend(g, *(g.Add(g.Mul(x, cos), g.Mul(turn(g, x), sin)) for x in (q, k)), v)


def computed(doubled, turn=by_halves):
    def graph(g, q, k, v, positions):
        angles = doubled(g, g.Mul(g.Cast(g.Unsqueeze(positions, [2]), to=1), FREQUENCIES))
        return rotated(g, q, k, v, turn, *(g.Unsqueeze(g.Mul(x, 1.25), [1]) for x in (g.Cos(angles), g.Sin(angles))))

    return graph


def twice(g, x):
    return g.Concat(x, x, axis=-1)


def looked_up(g, q, k, v, positions, table):
    """As in GPT-J."""
    halves = g.Split(g.Gather(table, positions), [8, 8], axis=-1, outputs=2)
    cos, sin = (merged(g, g.Tile(g.Unsqueeze(x, [1, 4]), [1, 1, 1, 1, 2])) for x in halves)
    return rotated(g, q, k, v, by_neighbours, cos, sin)


INPUTS = *qkv(5, 5, 16), integers(0, 30, 2, 5)
CASES = {
    "computed": row(computed(twice), *INPUTS, launches=3),
    "computed-for-one-position": row(computed(twice), *INPUTS[:3], np.array([[7]]), launches=3),
    "looked-up": row(looked_up, *INPUTS, Fixed(normal(30, 16)), launches=3),
    "halves-differ": row(computed(lambda g, x: g.Concat(x, g.Neg(x), axis=-1)), *INPUTS, launches=None),
    "halves-for-neighbours": row(computed(twice, by_neighbours), *INPUTS, launches=None),
}
