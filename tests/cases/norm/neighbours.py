"""Layer, RMS and L2 norms with the elementwise nodes and the look-ups around them."""

import numpy as np

from ..case import Case, integers, normal
from ..mixed.fused import SCALE, SHIFT, SKIP, X, by_root, fixed, one, unit

EACH, MASK = normal(2, 48, seed=2), integers(0, 2, 2, 5)
IDS, TABLE = integers(-30, 30, 2, 5), fixed(30, 48)


def rms(g, x, gamma):
    return g.Mul(unit(g, x, by_root, centred=False), gamma)


def adaptive(g, x, branch, gate, scale, shift):
    """A DiT's. The size of the batch is read from the sum, as exporters do."""
    total = g.Add(x, g.Mul(g.Unsqueeze(gate, [1]), branch))
    y, rows = unit(g, total, by_root), g.Concat(g.Shape(total, end=1), [1, 48], axis=0)
    return [total, g.Add(g.Mul(y, g.Add(g.Reshape(scale, rows, allowzero=1), 1.0)), g.Unsqueeze(shift, [1]))]


def activated(g, x, skip, mask, gamma, shift):
    total = g.Add(skip, g.Gelu(g.LayerNormalization(x, gamma, shift)))
    return [total, g.Mul(total, g.Cast(g.Unsqueeze(mask, [2]), to=1))]


def sandwich(g, x, skip, gamma, other):
    total = g.Add(skip, rms(g, x, gamma))
    return [total, rms(g, total, other)]


def embedded(g, ids, table, gamma):
    rows = g.Mul(g.Gather(table, ids), 7.0)
    return [rows, rms(g, rows, gamma)]


def rows_of_an_activation(g, x, table, order, gamma):
    total = g.Add(x, g.Gather(g.Reshape(table, [-1, 48]), order))
    return [total, g.LayerNormalization(total, gamma)]


def gated(g, x, w):
    y = unit(g, x, by_root)
    return [y, g.Mul(y, w)]


def operand_needs_the_result(g, x, w):
    y = unit(g, x, by_root)
    return g.Mul(y, g.MatMul(y, w))


def many_operands(g, x, *factors):
    y = unit(g, x, by_root)
    for factor in factors:
        y = g.Max(y, factor)
    return y


def by_length(g, x):
    return g.Div(x, g.Pow(g.ReduceSum(g.Pow(x, 2.0), [-1]), 0.5))


def clipped_length(g, x):
    return g.Div(x, g.Expand(g.Clip(g.ReduceL2(x, [1]), 1e-12), g.Shape(x)))


def expanded_like_another(g, x, other):
    """PyTorch's newer exporter takes the target from any tensor that it knows to have those sizes."""
    return g.Div(x, g.Expand(g.Clip(g.ReduceL2(x, [-1]), 1e-12), g.Shape(other)))


def stored_and_widened(g, x, scale, y):
    return [normed := g.LayerNormalization(x, scale), g.Add(normed, y)]


def length_is_an_output(g, x):
    return [length := g.ReduceL2(x, [-1]), g.Div(x, length)]


WITH_ZEROS = EACH * np.array([[1], [0]], "f4")
LONG = [normal(2, 9004, seed=seed) for seed in range(2)]
CASES = {
    "adaptive": one(adaptive, X, SKIP, EACH, 2 * EACH, 3 * EACH, known=1),
    "adaptive-float16": one(adaptive, *(x.astype("f2") for x in (X, SKIP, EACH, 2 * EACH, 3 * EACH)), known=1),
    "activation-sum-and-mask": one(activated, X, SKIP, MASK, SCALE, SHIFT),
    "norm-sum-norm": one(sandwich, X, SKIP, SCALE, SHIFT),
    "norm-sum-norm-odd-width": one(sandwich, normal(5, 33), normal(3, 1, 33), fixed(33), fixed(33, seed=1)),
    "norm-sum-norm-longer-than-registers": one(sandwich, *LONG, fixed(9004), fixed(9004, seed=1)),
    "quantised": one(lambda g, x: g.QuantizeLinear(unit(g, x, by_root), 0.25, np.int8(3)), X),
    "scaled-look-up": one(embedded, IDS, TABLE, SCALE),
    "rows-of-an-activation": one(rows_of_an_activation, X, SKIP, integers(0, 10, 2, 5), SCALE),
    "what-follows-widens": Case(gated, normal(1, 5, 48), normal(2, 3, 1, 48)),
    "what-follows-widens-a-row": Case(gated, normal(5, 1), normal(5, 48)),
    "what-follows-is-empty": Case(gated, normal(1, 48), normal(0, 48)),
    "lookalike-operand-needs-the-result": one(operand_needs_the_result, X, fixed(48, 48), launches=3),
    "lookalike-too-many-operands": one(many_operands, X, *(normal(48, seed=n) for n in range(9)), launches=2),
    "L2": one(by_length, X),
    "L2-clipped": one(clipped_length, WITH_ZEROS),
    "L2-expanded-like-another": Case(expanded_like_another, X, normal(2, 5, 48, seed=1), launches=1),
    "L2-expanded-beyond-its-input": Case(expanded_like_another, X[:1], normal(3, 2, 5, 1)),
    "lookalike-stored-and-widened": Case(stored_and_widened, X[:, :1], SCALE, X, known=2),
    "L2-operator": one("LpNormalization", WITH_ZEROS),
    "L2-widened": Case(lambda g, x, w: g.Mul(by_length(g, x), w), normal(5, 1), normal(5, 48)),
    "lookalike-L2-of-columns": Case(lambda g, x: g.Div(x, g.ReduceL2(x, [1])), X),
    "lookalike-L2-drops-its-axis": Case(lambda g, x: g.Div(x, g.ReduceL2(x, [1], keepdims=0)), normal(6, 6)),
    "lookalike-L2-of-another": Case(lambda g, x, y: g.Div(y, g.ReduceL2(x, [-1])), X, normal(2, 5, 7)),
    "lookalike-L2-is-an-output": Case(length_is_an_output, X),
}
