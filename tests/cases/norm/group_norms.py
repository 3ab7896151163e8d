"""Group norms as they are exported, with what comes before and after them. Rows that share a kernel cost no compile."""

import numpy as np

from ..case import Case, normal
from ..mixed.fused import fixed

FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def exported(g, x, groups, channels, merged=None, target=None, scale=None):
    ones, zeros = np.ones(groups, g.real), np.zeros(groups, g.real)
    rows = g.InstanceNormalization(g.Reshape(x, merged or [0, groups, -1]), ones if scale is None else scale, zeros)
    gamma, shift = (normal(channels, 1, 1, seed=seed, dtype=g.real) for seed in range(2))
    return g.Add(g.Mul(g.Reshape(rows, target or g.Shape(x)), gamma), shift)


def silu(g, x):
    return g.Mul(x, g.Sigmoid(x))


def block(channels, groups, pixels=(5, 8), last=True, batch=2, dtype="float32", mean=0, launches=2, **options):
    """A UNet's: a time embedding is added, and a SiLU follows."""

    def graph(g, x, time):
        x = g.Add(g.Transpose(x, perm=FIRST) if last else x, g.Unsqueeze(time, [2, 3]))
        y = silu(g, exported(g, x, groups, channels))
        return g.Transpose(y, perm=LAST) if last else y

    x = normal(*((batch, *pixels, channels) if last else (batch, channels, *pixels)), dtype=dtype) + mean
    return Case(graph, x, normal(batch, channels, dtype=dtype), known=1 if last else 3, launches=launches, **options)


def sum_is_read_again(g, x, skip):
    total = g.Add(x, skip)
    return [total, exported(g, total, 2, 8)]


def modulated(g, x, scale, mask):
    y = exported(g, x, 2, 8)
    return [y, g.Mul(g.Mul(y, g.Add(scale, 1.0)), mask)]


def turned(graph):
    return lambda g, *inputs: [
        g.Transpose(y, perm=LAST) for y in graph(g, *(g.Transpose(x, perm=FIRST) for x in inputs))
    ]


X, SKIP = normal(2, 8, 3, 4), normal(2, 8, 3, 4, seed=1)
CASES = {
    "groups-that-split-vectors": block(40, 4),
    "last-slab-is-short": block(70, 7, launches=2),
    "many-parts": block(8, 2, pixels=(50, 70), batch=1, mean=30, tolerance=1e-4),
    "one-wide-group": block(1100, 1, pixels=(3, 5), batch=1),
    "wide-groups-that-split-vectors": block(1028, 4, pixels=(2, 3), batch=1),
    "a-group-for-each-channel": block(36, 36),
    "one-pixel": block(16, 2, pixels=(1, 1)),
    "channels-first": block(12, 3, last=False),
    "channels-first-odd": block(12, 3, pixels=(5, 7), last=False),
    "channels-first-many-parts": block(24, 1, pixels=(40, 60), last=False, batch=1),
    "float16": block(80, 8, dtype="float16"),
    "sum-is-read-again": Case(sum_is_read_again, X, SKIP, known=3, launches=2),
    "sum-of-two-memory-orders": Case(
        lambda g, x, skip: sum_is_read_again(g, x, g.Transpose(skip, perm=FIRST)),
        X,
        normal(2, 3, 4, 8),
        known=3,
        launches=2,
    ),
    "sum-broadcasts": Case(sum_is_read_again, normal(1, 8, 3, 4), SKIP, known=3, launches=2),
    "modulated-and-masked": Case(modulated, X, normal(2, 8, 1, 1), normal(2, 1, 3, 4), known=3, launches=2),
    "modulated-channels-last": Case(
        turned(modulated), normal(2, 3, 4, 8), normal(2, 1, 1, 8), normal(2, 3, 4, 1), known=3, launches=2
    ),
    "what-follows-widens": Case(modulated, X[:1], normal(3, 8, 1, 1), normal(1, 1, 3, 4), known=3),
    "what-follows-is-empty": Case(modulated, X[:1], normal(0, 8, 1, 1), normal(1, 1, 3, 4), known=3),
    "fixed-sizes": Case(
        lambda g, x: exported(g, x, 4, 8, [2, 4, 2, 12], [2, 8, 3, 4], normal(4)), X, known=4, launches=2
    ),
    "channels-unknown-at-load": Case(lambda g, x: exported(g, x, 2, 8), X, launches=3),
    "lookalike-groups-split-a-channel": Case(lambda g, x: exported(g, x, 3, 8), X, known=3),
    "lookalike-groups-span-images": Case(lambda g, x: exported(g, x, 4, 8, merged=[1, 4, -1]), X, known=4),
    "lookalike-another-shape-after": Case(lambda g, x: exported(g, x, 2, 4, target=[2, 4, 6, 4]), X, known=4),
    "lookalike-adds-an-axis": Case(lambda g, x, w: g.Mul(exported(g, x, 2, 8), w), X, fixed(2, 1, 8, 1, 1), known=3),
}
