"""Pieces of one or two nodes: elementwise work, movement and reductions."""

import numpy as np

from tests.support.builder import element_type

from .maker import F16, F32, F64, I32, I64, is_fixed, most, need

_WITH_BODIES = ("If", "Loop", "Scan")


def is_real(x):
    return x.dtype.kind == "f"


def with_axis(m, fits=lambda dim: True):
    x = m.pick(lambda each: any(map(fits, each.shape)))
    return x, m.choose(*[axis for axis, dim in enumerate(x.shape) if fits(dim)])


def changed(shape, axis, *dims):
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def spelt(m, x, axis):
    return axis - x.rank * m.chance(0.4)


def unary(m, x=None):
    x = x or m.pick()
    op = m.choose("Neg", "Abs", "Identity", "Clip", *["Relu", "Relu", "Relu", "Dropout"] * is_real(x))
    bounds = [x.dtype.type(m.choose(-1, 0)), x.dtype.type(m.choose(1, 6))] if op == "Clip" else []
    return m.moved(x._replace(bound=max(x.bound, 1)), getattr(m.g, op)(x.name, *bounds))


def relu(m, x):
    return m.moved(x, m.g.Relu(x.name))


def smooth(m, x=None):
    x = x or m.pick(is_real)
    return m.computed(getattr(m.g, m.choose("Tanh", "Sigmoid", "Sin"))(x.name), x.dtype, x.shape, 1, x.error)


def step(m):
    x = m.pick(lambda each: is_real(each) and not each.error)
    m.moved(x._replace(bound=x.bound + 1, grain=0), getattr(m.g, m.choose("Floor", "Ceil", "Round", "Sign"))(x.name))


def binary(m, x=None, op=None):
    x, op = x or m.pick(), op or m.choose("Add", "Add", "Sub", "Mul", "Max", "Min")
    other, shape = m.widener(x) if m.chance(0.15) else (m.partner(x), x.shape)
    return combined(m, op, x, other, shape)


def combined(m, op, a, b, shape):
    """With the operands in either order."""
    name = getattr(m.g, op)(*m.random.sample([a.name, b.name], 2))
    return m.summed(name, a, b, shape, 1) if op == "Mul" else m.joined(name, a, b, shape)


def twin(m):
    """A node that repeats another."""
    x = m.pick()
    nodes = [node for node in m.g.nodes if node.output[:] == [x.name] and node.op_type not in _WITH_BODIES]
    need(nodes)
    name = getattr(m.g, nodes[0].op_type)(*nodes[0].input)
    m.g.nodes[-1].attribute.extend(nodes[0].attribute)
    combined(m, "Add", x, m.moved(x, name), x.shape)


def where(m):
    x = m.pick(lambda each: not each.error)
    limit, other = m.partner(x), m.partner(x)
    need(not limit.error)
    name = m.g.Where(getattr(m.g, m.choose("Less", "Equal", "GreaterOrEqual"))(x.name, limit.name), x.name, other.name)
    m.computed(name, x.dtype, x.shape, max(x.bound, other.bound), other.error, max(x.grain, other.grain))


def assign(m):
    """PyTorch's `x[mask] = 2`."""
    x, g = m.pick(lambda each: each.rank), m.g
    mask = g.Expand(g.Greater(m.input([m.choose(dim, 1) for dim in x.shape], F32).name, np.float32(0)), g.Shape(x.name))
    indices = g.Transpose(g.NonZero(mask), perm=[1, 0])
    name = g.ScatterND(x.name, indices, g.Expand(x.dtype.type(2), g.Slice(g.Shape(indices), [0], [1])))
    m.moved(x._replace(bound=max(x.bound, 2)), name)


def cast(m, x=None, to=None):
    x, to = x or m.pick(), to or m.choose(F16, F32, F32, F64, I32, I64)
    by_example = m.g.opset >= 15 and m.chance(0.2)
    name = m.g.CastLike(x.name, to.type(0)) if by_example else m.g.Cast(x.name, to=element_type(to))
    return m.computed(name, to, x.shape, x.bound, x.error, x.grain * (to.kind == "f"))


def transpose(m, x=None, perm=None):
    x = x or m.pick(lambda each: each.rank > 1)
    usual = [[0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]]
    perm = perm or m.choose(*usual, m.random.sample(range(x.rank), x.rank))
    return m.moved(x, m.g.Transpose(x.name, perm=perm), [x.shape[axis] for axis in perm])


def reshape(m):
    x, axis = with_axis(m, is_fixed)
    dim, following = x.shape[axis], x.shape[axis + 1 : axis + 2]
    if following and is_fixed(*following) and m.chance(0.5):
        shape = (*x.shape[:axis], dim * following[0], *x.shape[axis + 2 :])
    else:
        factor = m.choose(*[each for each in range(1, dim + 1) if dim % each == 0])
        shape = changed(x.shape, axis, factor, dim // factor)
    reshaped(m, x, shape)


def reshaped(m, x, shape):
    """The target is a constant, in which 0 copies a size, or else is computed from x's shape."""
    target = [n if is_fixed(n) else 0 if x.shape[axis : axis + 1] == (n,) else None for axis, n in enumerate(shape)]
    if None not in target and (is_fixed(*shape) or m.g.opset == 13 or m.chance(0.5)):
        return m.moved(x, m.g.Reshape(x.name, target), shape)
    need(m.g.opset > 13)
    sizes = m.g.Shape(x.name)
    parts = [[n] if isinstance(n, int) else m.g.Gather(sizes, [x.shape.index(n)]) for n in shape]
    return m.moved(x, m.g.Reshape(x.name, m.g.Concat(*parts, axis=0), allowzero=1), shape)


def unsqueeze(m):
    x = m.pick()
    axis = m.random.randint(0, x.rank)
    m.moved(x, m.g.Unsqueeze(x.name, [axis]), (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze_or_expand(m):
    x, axis = with_axis(m, lambda dim: dim == 1)
    if m.chance(0.5):
        m.moved(x, m.g.Squeeze(x.name, [spelt(m, x, axis)]), changed(x.shape, axis))
    else:
        m.moved(x, m.g.Expand(x.name, [4] + [1] * (x.rank - 1 - axis)), changed(x.shape, axis, 4))


def select(m):
    x, axis = with_axis(m, is_fixed)
    dim, kind = x.shape[axis], m.choose("Slice", "Slice", "Gather", "Tile", "Pad", "Split")
    if kind == "Slice":
        start, end, by = m.random.randrange(dim), m.random.randint(-dim - 1, dim), m.choose(1, 1, 2, -1)
        name, dims = m.g.Slice(x.name, [start], [end], [spelt(m, x, axis)], [by]), [len(range(dim)[start:end:by])]
    elif kind == "Gather":
        indices = m.array(m.choose((), (1,), (3,), (2, 2)), I64, bound=9) % (2 * dim) - dim
        name, dims = m.g.Gather(x.name, np.asarray(indices), axis=spelt(m, x, axis)), indices.shape
    elif kind == "Tile":
        name, dims = m.g.Tile(x.name, list(changed((1,) * x.rank, axis, 2))), [2 * dim]
    elif kind == "Pad":
        before, after, zeros = m.choose(0, 1), m.choose(0, 1, 2), (0,) * x.rank
        pads = [*changed(zeros, axis, before), *changed(zeros, axis, after)]
        name, dims = m.g.Pad(x.name, pads, mode=m.choose("constant", "edge")), [before + dim + after]
    else:
        first, name = m.g.Split(x.name, [1, dim - 1], axis=spelt(m, x, axis), outputs=2)
        m.moved(x, first, changed(x.shape, axis, 1))
        dims = [dim - 1]
    m.moved(x, name, changed(x.shape, axis, *dims))


def concat(m):
    x, axis = with_axis(m, lambda dim: isinstance(dim, int))
    alike = [each for each in m.values if (each.dtype, each.shape) == (x.dtype, x.shape)]
    other = m.choose(*alike, m.input(changed(x.shape, axis, m.choose(0, 1, 4)), x.dtype))
    name = m.g.Concat(x.name, other.name, axis=spelt(m, x, axis))
    shape = changed(x.shape, axis, x.shape[axis] + other.shape[axis])
    m.computed(name, x.dtype, shape, max(x.bound, other.bound), max(x.error, other.error), max(x.grain, other.grain))


def reduce(m):
    op = m.choose("ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ArgMax")
    (x, axis), keep = with_axis(m, lambda dim: op == "ReduceSum" or is_fixed(dim)), m.choose(0, 1)
    shape, terms = changed(x.shape, axis, *[1] * keep), most(x.shape[axis])
    if op == "ArgMax":
        need(not x.error)
        return m.computed(m.g.ArgMax(x.name, axis=spelt(m, x, axis), keepdims=keep), I64, shape, terms, 0, 0)
    name, scale = m.reduction(op, x.name, [spelt(m, x, axis)], keepdims=keep), terms if op == "ReduceSum" else 1
    m.computed(name, x.dtype, shape, x.bound * scale, x.error * scale, None if op == "ReduceMean" else x.grain, 2)


def along_an_axis(m):
    (x, axis), op = with_axis(m), m.choose("Softmax", "Softmax", "CumSum", "TopK")
    terms = most(x.shape[axis])
    if op == "Softmax":
        m.computed(m.g.Softmax(x.name, axis=spelt(m, x, axis)), x.dtype, x.shape, 1, 2 * x.error, steps=4)
    elif op == "CumSum":
        need(x.dtype != F16 or m.g.opset > 13)
        name = m.g.CumSum(x.name, spelt(m, x, axis), reverse=m.choose(0, 1))
        m.computed(name, x.dtype, x.shape, terms * x.bound, terms * x.error, x.grain, terms)
    else:
        need(is_fixed(x.shape[axis]))
        k = m.random.randint(1, terms)
        m.moved(x, m.g.TopK(x.name, [k], axis=spelt(m, x, axis), outputs=2)[0], changed(x.shape, axis, k))


def sized_by_data(m):
    x, axis = with_axis(m, lambda dim: most(dim) <= most("n"))
    flags = m.g.Greater(m.input([x.shape[axis]], F32).name, np.float32(0))
    if m.chance(0.5):
        name = m.g.Compress(x.name, flags, axis=axis)
    else:
        name = m.g.Gather(x.name, m.g.Squeeze(m.g.NonZero(flags), [0]), axis=axis)
    m.computed(
        m.reduction("ReduceSum", name, [axis]), x.dtype, changed(x.shape, axis, 1), 9 * x.bound, 9 * x.error, x.grain
    )


PIECES = [
    unary, smooth, step, binary, binary, binary, twin, where, assign, cast, transpose, transpose, transpose, transpose,
    reshape, unsqueeze, squeeze_or_expand, select, select, concat, reduce, along_an_axis, sized_by_data,
]  # fmt: skip
WEIGHT = 7
