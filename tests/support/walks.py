"""Seeded walks through the shapes near some feeds. Not all that they reach are valid."""

import random

import numpy as np

_EDGES = (0, 1, 1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 31, 32, 33, 63, 64, 65)
_MOST_ELEMENTS, _MOST_GROWTH = 1 << 18, 1 << 20


def walk(feeds, free, steps, seed=0):
    """`free` names the (input, axis) pairs that may change. Equal sizes mostly change together, so that they fit."""
    rng, shapes = random.Random(seed), {name: list(x.shape) for name, x in feeds.items()}
    groups = {}
    for name, axis in free:
        groups.setdefault(shapes[name][axis], []).append((name, axis))
    most = max(_MOST_ELEMENTS, *(2 * x.size for x in feeds.values()), 0)
    for _ in range(steps):
        sizes = {name: list(shape) for name, shape in shapes.items()}
        for size in rng.sample(sorted(groups), min(rng.choice((1, 1, 2)), len(groups))):
            new = rng.choice((rng.choice(_EDGES), rng.choice(sorted(groups)), size + 1, 2 * size, size + 8, size // 2))
            for name, axis in groups[size] if rng.random() < 0.7 else rng.sample(groups[size], 1):
                sizes[name][axis] = new
        growth = np.prod([max(new / max(old, 1), 1) for name in sizes for new, old in zip(sizes[name], shapes[name])])
        if growth <= _MOST_GROWTH and all(np.prod(shape) <= most for shape in sizes.values()):
            yield {name: _nudged(np.resize(x, sizes[name]), rng) for name, x in feeds.items()}


def _nudged(x, rng):
    """A few integers may be a shape, a count or a bound."""
    if x.dtype.kind == "i" and 0 < x.size <= 8 and rng.random() < 0.3:
        x.flat[rng.randrange(x.size)] //= 2
    return x
