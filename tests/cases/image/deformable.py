"""Deformable attention, and weighted sums of samples that only look like it."""

import numpy as np

from tests.support.vision import deformable_attention

from ..case import Case, normal, uniform

LEVELS = [(5, 6), (3, 3), (1, 2)]


def attention(points, spelling, batch=2, channels=8, queries=7, dtype="float32", launches=1, value=None, **sampling):
    def graph(g, *inputs):
        return deformable_attention(g, *inputs, LEVELS, points, 3, spelling, **sampling)

    value = normal(batch, 41, 3, channels, dtype=dtype) if value is None else value
    locations = uniform(-1.3, 1.3, batch, queries, 3, sum(points), 2, dtype=dtype)
    return Case(graph, value, locations, uniform(0, 1, *locations.shape[:-1], dtype=dtype), launches=launches)


def weighted(weights, join=lambda g, *samples: g.Concat(*samples, axis=3), axes=(-1,), launches=None, **second):
    """Two levels of 4 images, 8 channels, 5 queries and 3 points. One launch copies the result into its own order."""

    def graph(g, a, b, grid, w):
        joined = join(g, g.GridSample(a, grid), g.GridSample(b, grid, **second))
        return g.ReduceSum(g.Mul(w, joined), list(axes))

    images = normal(4, 8, 3, 4), normal(4, 8, 2, 2)
    return Case(graph, *images, uniform(-1.2, 1.2, 4, 5, 3, 2), normal(*weights), launches=launches)


def reshaped(*target):
    return lambda g, *samples: g.Reshape(g.Concat(*samples, axis=3), list(target))


def stacked(axis):
    return lambda g, *samples: g.Concat(*[g.Unsqueeze(x, [axis]) for x in samples], axis=axis)


def read_twice(g, x, grid, w):
    samples = g.GridSample(x, grid)
    return [g.ReduceSum(g.Mul(samples, w), [3]), samples]


def with_an_infinite_corner():
    """Samples that lie outside must not touch it."""
    value = normal(2, 41, 3, 8)
    value[:, 0, :, 0] = np.inf
    return value


CASES = {
    "stacked": attention([4, 4, 4], "stacked"),
    "stacked-one-image": attention([2, 2, 2], "stacked", batch=1, align_corners=1),
    "stacked-float16": attention([4, 4, 4], "stacked", dtype="float16"),
    "uneven-points": attention([3, 6, 1], "joined"),
    "odd-channels": attention([3, 6, 1], "joined", channels=3, padding_mode="border"),
    "infinite-pixel": attention([3, 6, 1], "joined", value=with_an_infinite_corner()),
    "no-queries": attention([4, 4, 4], "stacked", queries=0),
    "weights-by-channel": weighted((8, 1, 6), launches=2),
    "levels-first": weighted((2, 4, 1, 5, 3), stacked(0), (0, -1), launches=2),
    "levels-last": weighted((4, 1, 5, 3, 2), stacked(4), (3, 4), launches=2),
    "images-and-channels-merged": weighted((5, 6), reshaped(-1, 5, 6), launches=2),
    "reshape-mixes-queries-and-points": weighted((4, 1, 6, 5), reshaped(0, 0, 6, 5)),
    "weights-add-an-axis": weighted((2, 4, 1, 5, 6)),
    "sum-over-queries": weighted((4, 1, 5, 6), axes=(2,)),
    "sum-over-one-level": weighted((4, 1, 5, 2, 3), stacked(3)),
    "joined-by-channel": weighted((4, 1, 5, 3), lambda g, *samples: g.Concat(*samples, axis=1)),
    "one-level-is-nearest": weighted((4, 1, 5, 6), mode="nearest"),
    "one-level-is-aligned": weighted((4, 1, 5, 6), align_corners=1),
    "samples-are-read-twice": Case(read_twice, normal(2, 4, 3, 3), uniform(-1, 1, 2, 5, 3, 2), normal(2, 1, 5, 3)),
}
