"""Norms among the nodes that they take in, products with a scale and a residual, and near misses of those."""

import numpy as np

from .basic import binary, cast, combined, is_real, relu, smooth, transpose, unary
from .layers import rows
from .maker import F16, F32, I32, I64, is_fixed, most, need
from .transformer import norm


def _gated_residual(m, x):
    branch = binary(m, m.input(x.shape, x.dtype), "Mul")
    return combined(m, "Add", x, branch, branch.shape)


def _neighbours(m, x):
    for _ in range(m.choose(0, 1, 1, 2, 3)):
        x = m.choose(
            binary,
            binary,
            _gated_residual,
            lambda m, x: combined(m, "Mul", x, smooth(m, x), x.shape),
            lambda m, x: cast(m, x, m.choose(F16, F32)),
            smooth,
            unary,
        )(m, x)
        need(x is not None and is_real(x))
    return x


def _by_length(m, x):
    g, axis = m.g, m.choose(-1, -1, -1, x.rank - 1, 0)
    need(x.dtype != F16 or x.bound < 10)
    if m.chance(0.5):
        length = m.reduction("ReduceL2", x.name, [axis])
    else:
        length = g.Sqrt(m.reduction("ReduceSum", g.Mul(x.name, x.name), [axis]))
    length = m.choose(g.Max, g.Add, g.Clip)(length, x.dtype.type(1))
    like = g.Identity(x.name) if m.chance(0.5) else g.Concat(x.name, axis=0)  # the second hides that it is x's shape
    length = g.Expand(length, g.Shape(like)) if m.chance(0.3) else length
    return m.computed(g.Div(x.name, length), x.dtype, x.shape, 1, 2 * most(x.shape[axis]) * x.error, steps=4)


def _rows_of_a_table(m):
    """Feeds of integers lie between -2 and 2."""
    lead, table = m.choose(("n", "m"), ("n",), (3,)), m.choose(m.constant, m.input)((3, m.choose(4, 6, 8)))
    return m.moved(table, m.g.Gather(table.name, m.input(lead, m.choose(I32, I64)).name), (*lead, table.shape[1]))


def row_norms(m):
    x = _neighbours(m, _rows_of_a_table(m) if m.chance(0.25) else rows(m))
    for _ in range(m.choose(1, 1, 2)):
        need(x.rank)
        x = _neighbours(m, _by_length(m, x) if m.chance(0.25) else norm(m, x))


def group_norm(m):
    g, groups, members = m.g, m.choose(1, 2, 3, 4), m.choose(1, 2, 3, 4, 8)
    sides = m.choose(("m",), (4,), (2, "m"), (3, 4), (1, 1))
    if m.chance(0.5):
        x = transpose(m, m.input(("n", *sides, groups * members)), [0, len(sides) + 1, *range(1, len(sides) + 1)])
    else:
        x = m.input(("n", groups * members, *sides))
    x = _neighbours(m, x)
    need(x.rank > 2 and is_fixed(x.shape[1]) and x.shape[1] % groups == 0)
    size = most(*x.shape[1:]) // groups
    if g.opset >= 21 and m.chance(0.5):
        parameters = [m.constant(x.shape[1:2], x.dtype, 1).name for _ in range(2)]
        name = g.GroupNormalization(x.name, *parameters, num_groups=groups, epsilon=0.25)
    else:
        need(is_fixed(*x.shape[1:]))
        plain = [np.ones(groups, x.dtype), np.zeros(groups, x.dtype)]
        parameters = plain if m.chance(0.7) else [m.constant((groups,), x.dtype, 1).name for _ in range(2)]
        grouped = g.InstanceNormalization(g.Reshape(x.name, [0, groups, size]), *parameters, epsilon=0.25)
        name = g.Reshape(grouped, g.Shape(x.name))
    y = m.computed(name, x.dtype, x.shape, 1 + size**0.5, 8 * x.error, steps=4 + 2 * x.bound)
    for op in m.choose(["Mul", "Add"], ["Mul"], ["Add", "Mul"], []):
        y = combined(m, op, y, m.constant((y.shape[1], *[1] * (y.rank - 2)), y.dtype, 1), y.shape)
    _neighbours(m, y)


def _layer(m, x, width):
    weight = m.constant((x.shape[-1], width), x.dtype)
    y = m.summed(m.g.MatMul(x.name, weight.name), x, weight, (*x.shape[:-1], width), x.shape[-1])
    return combined(m, "Add", y, m.constant((width,), x.dtype), y.shape) if m.chance(0.6) else y


def scaled_layer(m):
    x, width = rows(m), m.choose(4, 6, 8)
    y = _layer(m, x, width)
    if m.chance(0.3):
        y = _layer(m, combined(m, "Mul", relu(m, y), _layer(m, x, width), y.shape), width)
    if m.chance(0.7):
        y = combined(m, "Mul", y, m.constant((width,), x.dtype), y.shape) if m.chance(0.8) else binary(m, y, "Mul")
    combined(m, "Add", y, m.input(y.shape, x.dtype), y.shape) if m.chance(0.5) else binary(m, y, "Add")


PIECES = [row_norms, row_norms, group_norm, group_norm, scaled_layer]
WEIGHT = 1
