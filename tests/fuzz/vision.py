"""Deformable attention, parallel convolutions, squeeze-and-excite and depthwise epilogues, with their near misses."""

from tests.support.vision import deformable_attention, excitation

from .basic import combined, is_real, relu, smooth, unary
from .maker import is_fixed, most, need


def _image(m):
    shape = ["n", m.choose(3, 8, 8), *m.choose((5, 6), (4, 4), (1, 7))]
    return m.pick(lambda x: x.rank == 4 and is_fixed(*x.shape[1:]) and is_real(x), shape)


def deformable(m):
    need(m.g.opset >= 16)
    levels = [(m.choose(1, 2, 3), m.choose(1, 2, 4)) for _ in range(m.choose(1, 2, 3))]
    spelling, heads, channels = m.choose("stacked", "joined"), m.choose(1, 2, 3), m.choose(1, 3, 4, 8)
    points = [m.choose(1, 2, 5)] * len(levels) if spelling == "stacked" else [m.choose(1, 2, 5) for _ in levels]
    batch, queries = m.choose("n", "n", 1, 2), m.choose("m", 1, 3)
    value = m.input([batch, sum(h * w for h, w in levels), heads, channels])
    locations, weights = (m.input([batch, queries, heads, sum(points), *last]) for last in ([2], []))
    sampling = {"align_corners": m.choose(0, 0, 1), "padding_mode": m.choose("zeros", "zeros", "border", "reflection")}
    names = value.name, m.g.Mul(locations.name, 0.5), weights.name
    name = deformable_attention(m.g, *names, levels, points, heads, spelling, **sampling)
    m.computed(name, value.dtype, (batch, queries, heads * channels), 4 * sum(points), 0, steps=4)


def _convolved(m, x, filters, group, stride, sides=None):
    """Its window is anywhere around the pixel, so that its size depends on the stride alone."""
    sides, dilation = sides or [m.choose(1, 1, 2, 3, 3) for _ in "hw"], m.choose(1, 1, 1, 2)
    reach = [(side - 1) * dilation for side in sides]
    begin = [m.choose(each // 2, each // 2, each // 2, 0, each) for each in reach]
    pads = [*begin, *(each - first for each, first in zip(reach, begin))]
    w, bias = m.constant((filters, x.shape[1] // group, *sides), x.dtype, 1), m.constant([filters], x.dtype)
    inputs = [x.name, w.name, *[bias.name] * m.chance(0.7)]
    name = m.g.Conv(*inputs, group=group, pads=pads, strides=[stride] * 2, dilations=[dilation] * 2)
    shape = (x.shape[0], filters, *(-(-side // stride) for side in x.shape[2:]))
    return m.summed(name, x._replace(bound=x.bound + 2, grain=max(x.grain, 2)), w, shape, most(*w.shape[1:]))


def _batch_norm(m, x):
    parameters = [m.constant(x.shape[1:2], x.dtype, 1).name for _ in range(3)]
    name = m.g.BatchNormalization(x.name, *parameters, m.array(x.shape[1:2], x.dtype, bound=0) + x.dtype.type(1.5))
    return m.computed(name, x.dtype, x.shape, x.bound + 2, x.error, steps=4)


def summed_convolutions(m):
    x = _image(m)
    channels, stride = x.shape[1], m.choose(1, 1, 2)
    group = m.choose(1, 1, channels, 2 - channels % 2)
    terms = [_convolved(m, x, channels, group, stride, [3, 3])]
    terms += [_convolved(m, x, channels, m.choose(group, group, group, 1), stride) for _ in range(m.choose(0, 1, 1, 2))]
    if stride == 1:
        terms += [x] * m.choose(0, 0, 1, 2) + [_batch_norm(m, x) for _ in range(m.chance(0.4))]
    terms += [m.partner(terms[0]) for _ in range(m.chance(0.3))] + [terms[0]] * m.chance(0.1)
    m.random.shuffle(terms)
    total = terms[0]
    for term in terms[1:]:
        total = combined(m, "Add", total, term, (x.shape[0], channels, *(-(-side // stride) for side in x.shape[2:])))


def sibling_convolutions(m):
    x, sides, stride = _image(m), m.choose([1, 1], [1, 1], [3, 3]), m.choose(1, 1, 2)
    for _ in range(m.choose(2, 3)):
        y = _convolved(m, x, m.choose(8, 8, 16, 4), 1, stride, sides)
        y = relu(m, y) if m.chance(0.3) else y
        m.choose(unary, smooth, lambda m, y: _convolved(m, y, 3, 1, 1))(m, y)


def squeeze_excite(m):
    x, width = _image(m), m.choose(1, 2, 5)
    channels = x.shape[1]
    parameters = [
        m.array(shape, x.dtype, bound=1) for shape in ((width, channels), [width], (channels, width), [channels])
    ]
    spelling = m.choose("GlobalAveragePool", "ReduceMean", "Gemm", "MatMul")
    hidden, gate = m.choose(m.g.Relu, m.g.Tanh), m.choose(m.g.Sigmoid, m.g.HardSigmoid)
    name = excitation(m.g, x.name, *parameters, spelling, hidden, gate)
    largest = width * (channels * x.bound + 1) + 1  # before the gate
    y = m.computed(name, x.dtype, (x.shape[0], channels, 1, 1), 1, width * channels * x.error, steps=largest)
    m.summed(m.g.Mul(x.name, y.name), x, y, x.shape, 1)


def around_depthwise(m):
    x = _image(m)
    x = m.choose(unary, smooth)(m, _convolved(m, x, m.choose(3, 8), 1, 1, [1, 1])) if m.chance(0.5) else x
    need(is_real(x) and x.rank == 4)
    y = _convolved(m, x, x.shape[1] * m.choose(1, 1, 2), x.shape[1], m.choose(1, 2))
    if m.chance(0.3):
        y = m.moved(y, m.g.Slice(y.name, [0], [1], [3]), (*y.shape[:3], 1))
    for _ in range(m.choose(1, 2, 5)):
        vector = m.constant(m.choose((y.shape[1], 1, 1), (1, y.shape[1], 1, 1), y.shape[3:]), y.dtype, 1)
        y = relu(m, y) if m.chance(0.3) else combined(m, m.choose("Add", "Mul"), y, vector, y.shape)


def upsampled_residual(m):
    x = _image(m)
    w, bias = m.constant((x.shape[1], 4, 2, 2), x.dtype, 1), m.constant([4], x.dtype)
    name = m.g.ConvTranspose(x.name, w.name, bias.name, strides=[2, 2])
    shape = (x.shape[0], 4, *(2 * side for side in x.shape[2:]))
    y = m.summed(name, x._replace(bound=x.bound + 2, grain=max(x.grain, 2)), w, shape, x.shape[1])
    combined(m, "Add", _convolved(m, relu(m, y), 4, 1, 1), y, shape)


PIECES = [upsampled_residual, deformable, summed_convolutions, sibling_convolutions, squeeze_excite, around_depthwise]
WEIGHT = 1
