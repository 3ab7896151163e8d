"""Attention whose scores are reshaped on the way, or meet gathered and decomposed biases."""

import numpy as np

from ..case import Fixed, integers, normal
from .attention import LOWEST, attend, join_heads, qkv, row, split_heads
from .masks import heads_of_16, size

HEADS = 3


def sizes(g, *items):
    return g.Concat(*[[x] if isinstance(x, int) else g.Unsqueeze(x, [0]) for x in items], axis=0)


def folded(g, x):
    """From [batch, length, heads * 16] to [batch * heads, length, 16]."""
    return g.Reshape(split_heads(g, x), sizes(g, -1, size(g, x, 1), 16))


def unfolded(g, y):
    return join_heads(g, g.Reshape(y, sizes(g, -1, HEADS, size(g, y, 1), 16)))


def products(g, a, b):
    return g.MatMul(a, g.Transpose(b, perm=[0, 2, 1]))


def masked_by_sample(g, scores, mask, v):
    by_sample = g.Reshape(scores, sizes(g, -1, HEADS, size(g, scores, 1), size(g, scores, 2)))
    weights = g.Softmax(g.Where(g.Unsqueeze(mask, [1, 2]), by_sample, LOWEST))
    return unfolded(g, g.MatMul(g.Reshape(weights, sizes(g, -1, size(g, scores, 1), size(g, scores, 2))), v))


def alibi(g, q, k, v, slopes, mask):
    q, k, v = (folded(g, x) for x in (q, k, v))
    return masked_by_sample(g, g.Add(g.Mul(products(g, q, k), 0.25), slopes), mask, v)


def disentangled(low, high):
    """As in DeBERTa, with a table for the queries and one for the keys."""

    def graph(g, q, k, v, by_query, by_key, places, mask):
        q, k, v = (folded(g, x) for x in (q, k, v))

        def picked(table, indices):
            shape = sizes(g, size(g, table, 0), 1, 1)
            return g.GatherElements(table, g.Expand(g.Clip(indices, low, high), shape), axis=-1)

        from_keys = g.Transpose(picked(by_key, g.Neg(g.Transpose(places))), perm=[0, 2, 1])
        bias = g.Add(g.Div(picked(by_query, places), 3.0), g.Div(from_keys, 5.0))
        return masked_by_sample(g, g.Add(products(g, q, k), bias), mask, v)

    return graph


def with_tiled_table(g, q, k, v, table, places, mask):
    """The table of DeBERTa's first term, from weights that are repeated for each sample."""
    samples = size(g, q, 0)
    q, k, v = (folded(g, x) for x in (q, k, v))
    by_query = products(g, q, g.Tile(table, sizes(g, samples, 1, 1)))
    indices = g.Expand(g.Clip(places, 0, 7), sizes(g, size(g, q, 0), 1, 1))
    return masked_by_sample(g, g.Add(products(g, q, k), g.GatherElements(by_query, indices, axis=-1)), mask, v)


def packed(take):
    """Q, K and V come from one tensor, whose heads are folded into the batch first."""

    def graph(g, x):
        heads = g.Transpose(g.Reshape(x, [0, 0, 3, HEADS, 16]), perm=[2, 0, 3, 1, 4])
        q, k, v = (g.Squeeze(each, [0]) for each in take(g, g.Reshape(heads, sizes(g, 3, -1, size(g, x, 1), 16))))
        y = g.Reshape(g.MatMul(g.Softmax(products(g, q, k)), v), sizes(g, -1, HEADS, 2, 5, 16))
        return g.Transpose(y, perm=[0, 2, 3, 1, 4])

    return graph


def decomposed(g, q, k, v, by_row, by_column):
    """As in Segment Anything, with the second term's queries transposed in memory."""
    bias = g.Add(g.Unsqueeze(by_row, [4]), g.Unsqueeze(g.Transpose(by_column, perm=[0, 2, 1, 3]), [3]))
    bias = g.Reshape(bias, sizes(g, -1, size(g, q, 1), size(g, q, 2), size(g, k, 2)))
    return attend(g, q, k, v, lambda scores: g.Add(scores, bias))


def on_a_grid(g, q, k, v, by_row, by_column):
    """The same, where it is the scores that take the image's shape."""
    terms = g.Unsqueeze(by_row, [4]), g.Unsqueeze(g.Transpose(by_column, perm=[0, 2, 1, 3]), [3])
    scores = products(g, q, k)
    grid = g.Reshape(scores, sizes(g, *[size(g, by_row, axis) for axis in range(4)], -1))
    return g.MatMul(g.Softmax(g.Reshape(g.Add(g.Add(grid, terms[0]), terms[1]), g.Shape(scores))), v)


def any_shapes(g, q, k, v, before, after, like_logits, like_weights):
    """The shapes of the last two inputs say what the Reshapes do."""
    q, k, v = heads_of_16(g, q, k, v)
    logits = g.Add(g.Reshape(g.Add(products(g, q, k), before), g.Shape(like_logits)), after)
    weights = g.Softmax(logits)
    return g.MatMul(g.Reshape(g.Where(g.IsNaN(weights), 0.0, weights), g.Shape(like_weights)), v)


def reshaped(before, after, logits, weights, values):
    q, k, _ = qkv(4, 6, 16, batch=(2,))
    others = (normal(*shape, seed=n) for n, shape in enumerate((before, after, logits, weights)))
    return row(any_shapes, q, k, normal(*values, 16), *others, launches=None, known=0)


def tokens(queries, keys, dtype="float32"):
    return [normal(2, n, 16 * HEADS, dtype=dtype, seed=seed) for seed, n in enumerate((queries, keys, keys))]


def tables(width, reach):
    places = integers(-reach, reach + 1, 20, 70)
    return *tokens(20, 70), normal(6, 21, width), normal(6, 70, width), places, MASK


def image(batch):
    return *qkv(12, 77, 16, batch=batch), normal(4, 3, 4, 7), normal(4, 4, 3, 11)


MASK = np.arange(70) < np.array([[70], [41]])
CASES = {
    "heads-in-the-batch": row(alibi, *tokens(20, 70), normal(6, 1, 70), MASK),
    "heads-in-the-batch-of-a-step": row(alibi, *tokens(1, 70), Fixed(normal(6, 1, 70)), MASK),
    "gathered-biases": row(disentangled(0, 7), *tables(8, 12), launches=3),
    "gathered-from-narrower-tables": row(disentangled(0, 20), *tables(8, 7), launches=None),
    "gathered-from-the-end": row(disentangled(-8, 7), *tables(8, 12), launches=None),
    "gathered-from-tiled-weights": row(
        with_tiled_table, *tokens(20, 70), Fixed(normal(HEADS, 8, 16)), integers(-2, 10, 20, 70), MASK, launches=3
    ),
    "packed-heads-split": row(packed(lambda g, x: g.Split(x, [1, 1, 1], outputs=3)), normal(2, 10, 144)),
    "packed-heads-sliced": row(packed(lambda g, x: [g.Slice(x, [n], [n + 1]) for n in range(3)]), normal(2, 10, 144)),
    "decomposed-bias": row(decomposed, *image((2, 2))),
    "scores-on-a-grid": row(on_a_grid, *image((4,))),
    "batch-is-cut-anew": reshaped((1, 1, 6), (2, 1, 4, 6), (1, 2, 4, 6), (4, 4, 6), (1, 6)),
    "batch-is-widened-twice": reshaped((2, 4, 1), (3, 1, 1, 1), (1, 2, 4, 6), (6, 4, 6), (6, 6)),
    "rows-are-cut-anew": reshaped((2, 4, 6), (1, 2, 1, 12), (2, 2, 1, 12), (2, 4, 6), (2, 6)),
    "weights-are-cut-anew": reshaped((2, 4, 6), (1, 1, 1, 6), (1, 2, 4, 6), (2, 6, 4), (2, 4)),
    "mask-widens-the-rows": reshaped((2, 4, 6), (1, 1, 2, 6), (2, 4, 1, 6), (4, 4, 6), (4, 6)),
}
