"""Masks and position biases as exporters make them of Ranges."""

import numpy as np

from ..case import Case, Fixed, integers, normal
from .attention import LOWEST, attend, qkv, row


def size(g, x, axis):
    return g.Gather(g.Shape(x), axis)


def heads_of_16(g, *tensors):
    """For a row that leaves all its sizes open."""
    return [g.Reshape(x, g.Concat(g.Shape(x, end=-1), [16], axis=0)) for x in tensors]


def by_coordinates(g, mask, samples, keys):
    """mask[samples, keys], as torch.export spells it."""
    shape = g.Shape(g.Max(samples, keys))
    return g.GatherND(mask, g.Concat(*(g.Unsqueeze(g.Expand(x, shape), [-1]) for x in (samples, keys)), axis=-1))


def by_flat_index(g, mask, samples, keys):
    """The same, as TorchScript does."""
    index = g.Add(keys, g.Mul(samples, g.Gather(g.Shape(mask), [1])))
    return g.Reshape(g.Reshape(g.Gather(g.Flatten(mask, axis=2), index), [-1]), g.Shape(index))


def decoding(pick):
    def graph(g, q, k, v, mask):
        q, k, v = heads_of_16(g, q, k, v)
        samples, new, total = size(g, q, 0), size(g, q, 2), size(g, k, 2)
        queries = g.Unsqueeze(g.Add(g.Range(0, new, 1), g.Sub(total, new)), [0, 1, 3])
        keys = g.Unsqueeze(g.Range(0, total, 1), [0, 1, 2])
        padding = pick(g, g.Cast(mask, to=9), g.Unsqueeze(g.Range(0, samples, 1), [1, 2, 3]), keys)
        visible = g.And(g.LessOrEqual(keys, queries), padding)
        return attend(g, q, k, v, lambda scores: g.Add(scores, g.Where(visible, 0.0, LOWEST)))

    return graph


def frames(start, hop):
    """Windows of four along the last axis."""

    def graph(g, x):
        firsts = g.Mul(g.Unsqueeze(g.Range(0, g.Div(size(g, x, 1), 4), 1), [1]), hop)
        return g.Neg(g.Gather(x, g.Add(firsts, np.arange(start, start + 4)), axis=1))

    return graph


def squares(g, x):
    counted = g.Range(0, size(g, x, 0), 1)
    return g.Neg(g.Gather(x, g.Mul(counted, counted), axis=1))


def distances(g, q, k):
    new, total = size(g, q, 2), size(g, k, 2)
    queries = g.Add(g.Unsqueeze(g.Range(0, new, 1), [1]), g.Sub(total, new))
    return g.Sub(g.Unsqueeze(g.Range(0, total, 1), [0]), queries)


def buckets(g, distance):
    """As in T5, with a table of 8 rows."""
    back = g.Neg(g.Min(distance, g.Expand(0, g.Shape(distance))))
    far = g.Add(g.Cast(g.Mul(g.Log(g.Cast(g.Max(back, 1), to=1)), np.float32(0.9)), to=7), 4)
    return g.Where(g.Less(back, 4), back, g.Min(far, 7))


def bucketed(g, q, k, v, table):
    distance = distances(g, q, k)
    bias = g.Unsqueeze(g.Transpose(g.Gather(table, buckets(g, distance)), perm=[2, 0, 1]), [0])
    return attend(g, q, k, v, lambda scores: g.Add(scores, g.Where(g.LessOrEqual(distance, 0), bias, LOWEST)))


def sliced_distances(g, x, table):
    """Only the distances that are left are rows of the table."""
    return g.Gather(table, g.Slice(distances(g, x, x), [0, 0], [2, 2], [0, 1]))


def along_one_axis(g, x, table):
    """Every difference is 0, although the Ranges are far wider than the table."""
    count = size(g, x, 0)
    return g.Gather(table, g.Abs(g.Sub(g.Range(0, count, 1), g.Add(g.Range(-1, g.Sub(count, 1), 1), 1))))


def padding(*shape):
    return integers(0, 4, *shape) * 2**32  # its low word alone would hide every key


STEP = qkv(3, 70, 16)
CASES = {
    "mask-by-coordinates": row(decoding(by_coordinates), *STEP, padding(2, 70), known=0),
    "mask-by-flat-index": row(decoding(by_flat_index), *STEP, padding(2, 70), known=0),
    "larger-mask-by-coordinates": row(decoding(by_coordinates), *STEP, padding(3, 75), known=0),
    "larger-mask-by-flat-index": row(decoding(by_flat_index), *STEP, padding(3, 75), known=0),
    "short-mask-whose-rows-run-into-the-next": row(decoding(by_flat_index), *STEP, padding(3, 60), known=0),
    "constant-coordinates": Case(
        lambda g, mask: g.Not(g.GatherND(g.Cast(mask, to=9), np.indices((2, 5)).transpose(1, 2, 0))),
        padding(3, 6),
        launches=1,
    ),
    "overlapping-frames": Case(frames(1, 3), normal(2, 21), launches=1),
    "frames-from-the-end": Case(frames(-4, -3), normal(2, 21), launches=1),
    "frames-across-the-end": Case(frames(-2, 3), normal(2, 21)),
    "uneven-indices": Case(squares, normal(4, 10)),
    "bucketed-bias": row(bucketed, *STEP, Fixed(normal(8, 2)), launches=3),
    "bucketed-bias-of-a-prompt": row(bucketed, *qkv(70, 70, 16), Fixed(normal(8, 2)), launches=3),
    "sliced-distances": Case(sliced_distances, normal(1, 1, 9), Fixed(normal(2, 3))),
    "distances-along-one-axis": Case(along_one_axis, normal(9), Fixed(normal(2, 3))),
}
