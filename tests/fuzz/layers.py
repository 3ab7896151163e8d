"""The patterns that fusion looks for, and near misses of them."""

import numpy as np

from .basic import binary, changed, is_real, smooth, transpose, unary
from .maker import F32, Value, is_fixed, most, need


def _rows(m, fits=is_real):
    return m.pick(lambda x: x.rank >= 1 and is_fixed(x.shape[-1]) and fits(x), ["n", "m", m.choose(4, 6, 8)])


def _image(m, fits=is_real):
    shape = ["n", m.choose(1, 3, 4, 8), *m.choose((7,), (5, 6), (4, 4), (3, 4, 3))]
    return m.pick(lambda each: 3 <= each.rank <= 5 and is_fixed(*each.shape[1:]) and fits(each), shape)


def _finish(m, y):
    """What often follows a product."""
    y = binary(m, y, m.choose("Add", "Add", "Mul")) if m.chance(0.6) else y
    y = binary(m, y, "Add") if m.chance(0.3) else y
    return m.choose(unary, unary, smooth)(m, y) if m.chance(0.6) else y


def dense(m):
    x = _rows(m)
    for _ in range(m.choose(1, 1, 2, 3)):
        columns, turned = m.choose(1, 3, 4, 8), x.rank == 2 and m.chance(0.3)
        w = m.constant((columns, x.shape[-1]) if turned else (x.shape[-1], columns), x.dtype, 1)
        name = m.g.Gemm(x.name, w.name, transB=1) if turned else m.g.MatMul(x.name, w.name)
        _finish(m, m.summed(name, x, w, (*x.shape[:-1], columns), x.shape[-1]))


def norm(m):
    x, g = _rows(m), m.g
    x = binary(m, x, "Add") if m.chance(0.5) else x
    gain, bias = (m.constant(m.choose(x.shape[-1:], x.shape[-1:], (1,)), x.dtype, 1) for _ in range(2))
    if g.opset >= 17 and gain.shape == bias.shape == x.shape[-1:] and m.chance(0.5):
        name = g.LayerNormalization(x.name, gain.name, bias.name, epsilon=0.25)
    else:
        need(x.dtype.itemsize > 2 or x.bound < 100)
        fixed = [axis for axis, dim in enumerate(x.shape) if is_fixed(dim)]
        first, second = ([-1] if m.chance(0.85) else [m.choose(*fixed)] for _ in range(2))
        centred = g.Sub(x.name, m.reduction("ReduceMean", x.name, first)) if m.chance(0.7) else x.name
        squares = g.Mul(centred, centred) if m.chance(0.5) else g.Pow(centred, x.dtype.type(2))
        deviation = g.Sqrt(g.Add(m.reduction("ReduceMean", squares, second), x.dtype.type(0.25)))
        if centred != x.name and m.chance(0.1):
            m.computed(centred, x.dtype, x.shape, 2 * x.bound, 2 * x.error, steps=2)
        name = g.Add(g.Mul(g.Div(centred, deviation), gain.name), bias.name)
    m.computed(
        name, x.dtype, x.shape, 1 + min(4 * x.bound, max(map(most, x.shape)) ** 0.5), 8 * x.error, steps=4 + 2 * x.bound
    )


def activation(m):
    x, g = m.pick(lambda each: is_real(each) and each.dtype.itemsize < 8), m.g
    number = x.dtype.type
    if m.chance(0.5):
        inner = g.Erf(g.Div(x.name, number(m.choose(2**0.5, 2**0.5, 1.5))))
        name = g.Mul(g.Mul(x.name, g.Add(inner, number(m.choose(1, 1, 1, 0.9)))), number(m.choose(0.5, 0.5, 0.4)))
    else:
        name = g.Mul(x.name, g.Sigmoid(g.Mul(x.name, number(1.702)) if m.chance(0.5) else x.name))
    m.computed(name, x.dtype, x.shape, x.bound, 2 * x.error, steps=4)


def attention(m):
    q = m.pick(lambda x: is_real(x) and x.rank >= 2 and is_fixed(x.shape[-1]) and x.bound <= 16, ["n", 2, "m", 8])
    keys, width, g = m.choose(1, 3, 5), q.shape[-1], m.g
    k, v = (m.input(changed(q.shape, q.rank - 2, keys), q.dtype) for _ in range(2))
    turned = transpose(m, k, [*range(q.rank - 2), q.rank - 1, q.rank - 2])
    scores = m.summed(g.MatMul(q.name, turned.name), q, turned, (*q.shape[:-1], keys), width)
    for op in m.choose([], ["Mul"], ["Add"], ["Mul", "Add"]):
        scores = binary(m, scores, op)
    axis = -1 if m.chance(0.85) else -2
    weights = m.computed(
        g.Softmax(scores.name, axis=axis), q.dtype, scores.shape, 1, 2 * scores.error, steps=4 + scores.bound / 4
    )
    m.summed(g.MatMul(weights.name, v.name), weights, v, q.shape, keys)


def _window(m, x):
    """Attributes for a window over x, and the result's spatial sizes."""
    axes = range(x.rank - 2)
    kernel, strides = [m.choose(1, 1, 2, 3) for _ in axes], [m.choose(1, 1, 2) for _ in axes]
    pads = [m.random.randrange(size) for size in kernel * 2]
    sizes = [(x.shape[2 + a] + pads[a] + pads[a + len(axes)] - kernel[a]) // strides[a] + 1 for a in axes]
    need(min(sizes) > 0)
    return {"kernel_shape": kernel, "strides": strides, "pads": pads}, sizes


def _convolve(m, x, weights):
    channels = x.shape[1]
    group = m.choose(1, 1, 1, channels, 2 - channels % 2)
    (options, sizes), filters = _window(m, x), group * m.choose(1, 1, 2) if group > 1 else m.choose(3, 4, channels)
    w = weights((filters, channels // group, *options["kernel_shape"]))
    bias = [m.constant([filters], x.dtype).name] * m.chance(0.6)
    name = m.g.Conv(x.name, w.name, *bias, group=group, **options)
    return m.summed(
        name,
        x._replace(bound=x.bound + 2 / w.bound, grain=max(x.grain, 2)),
        w,
        (x.shape[0], filters, *sizes),
        most(*w.shape[1:]),
    )


def _batch_norm(m, x):
    parameters = [m.constant(x.shape[1:2], x.dtype, 1).name for _ in range(3)]
    name = m.g.BatchNormalization(x.name, *parameters, np.full(x.shape[1], 1.5, x.dtype))
    return m.computed(name, x.dtype, x.shape, x.bound + 2, x.error, steps=4)


def convolution(m):
    x = _image(m)
    if m.chance(0.2):
        pads = [0, 0, *[m.choose(0, 1) for _ in x.shape[2:]]]
        fill = [x.dtype.type(m.choose(0, 1))] * m.chance(0.5)
        x = m.moved(
            x._replace(bound=max(x.bound, 1)),
            m.g.Pad(x.name, pads * 2, *fill),
            [n + 2 * pad if pad else n for n, pad in zip(x.shape, pads)],
        )
    y = _convolve(m, x, lambda shape: m.constant(shape, x.dtype, 1))
    _finish(m, _batch_norm(m, y) if m.chance(0.3) else y)


def image_operator(m):
    x, g, op = (
        _image(m),
        m.g,
        m.choose("MaxPool", "AveragePool", "Global", "Resize", "Transposed", "BatchNorm", "Instance"),
    )
    spatial = x.shape[2:]
    if op in ("MaxPool", "AveragePool"):
        options, sizes = _window(m, x)
        name, grain = getattr(g, op)(x.name, **options), x.grain if op == "MaxPool" else None
        m.computed(name, x.dtype, (*x.shape[:2], *sizes), x.bound, x.error, grain, 4)
    elif op == "Global":
        m.computed(g.GlobalAveragePool(x.name), x.dtype, x.shape[:2] + (1,) * len(spatial), x.bound, x.error, steps=4)
    elif op == "Resize":
        mode, scales = m.choose("nearest", "linear"), np.array([1, 1] + [2] * len(spatial), F32)
        shape, grain = (*x.shape[:2], *[2 * n for n in spatial]), x.grain if mode == "nearest" else None
        m.computed(g.Resize(x.name, None, scales, mode=mode), x.dtype, shape, x.bound, x.error, grain, 4)
    elif op == "Transposed":
        w = m.constant((x.shape[1], 4, *[m.choose(1, 2, 3) for _ in spatial]), x.dtype, 1)
        name = g.ConvTranspose(x.name, w.name, m.constant([4], x.dtype).name, strides=[2] * len(spatial))
        shape = (x.shape[0], 4, *[2 * (n - 1) + k for n, k in zip(spatial, w.shape[2:])])
        _finish(m, m.summed(name, x._replace(bound=x.bound + 2), w, shape, most(x.shape[1], *w.shape[2:])))
    elif op == "BatchNorm":
        _finish(m, _batch_norm(m, x))
    else:
        parameters = [m.constant(x.shape[1:2], x.dtype, 1).name for _ in range(2)]
        name = g.InstanceNormalization(x.name, *parameters, epsilon=0.25)
        m.computed(name, x.dtype, x.shape, 1 + most(*spatial) ** 0.5, 8 * x.error, steps=4 + 2 * x.bound)


def _is_exact_float(x):
    return x.dtype == F32 and not x.error


def _quantized(m, x):
    """Q and DQ, whose scales are powers of two. Another reader may see the integers."""
    dtype, grain, options, shape = m.choose(np.int8, np.uint8), m.choose(0, 1, 1), {}, ()
    if x.rank and m.chance(0.15) and is_fixed(x.shape[axis := m.random.randrange(x.rank)]):
        options, shape = {"axis": axis}, x.shape[axis : axis + 1]
    zero_point = np.full(shape, m.choose(0, 0, 5, 120), dtype)
    parameters = [
        np.full(shape, 2.0**-grain, F32),
        *[zero_point] * (bool(zero_point.any()) or dtype == np.int8 or m.chance(0.5)),
    ]
    integers = m.g.QuantizeLinear(x.name, *parameters, **options)
    if m.chance(0.1):
        m.keep(Value(m.g.Cast(integers, to=1), F32, x.shape, 255))
    name = m.g.DequantizeLinear(integers, *parameters, **options)
    return m.keep(Value(name, F32, x.shape, min(x.bound + 1, 255), grain=grain))


def _quantized_weights(m, shape, axis):
    dtype, per_axis = m.choose(np.int8, np.uint8), m.chance(0.6)
    axis = axis if m.chance(0.9) else m.random.randrange(len(shape))
    parameters = (shape[axis],) * per_axis
    offsets = m.array(parameters, np.dtype(int), bound=m.choose(0, 2)) + m.choose(0, 100) + 6 * (dtype == np.uint8)
    integers = (m.array(shape, np.dtype(int), bound=2) + offsets.max()).astype(dtype)
    scales = np.asarray(2.0 ** -abs(m.array(parameters, np.dtype(int), bound=1)), F32)
    name = m.g.DequantizeLinear(integers, scales, np.asarray(offsets, dtype), axis=axis)
    return Value(name, F32, tuple(shape), 6, grain=1)


def quantized(m):
    kind = m.choose("Conv", "Conv", "MatMul", "MatMul", "move", "alone")
    x = _quantized(m, _rows(m, _is_exact_float) if kind in ("MatMul", "alone") else _image(m, _is_exact_float))
    for _ in range(m.choose(1, 1, 2) * (kind != "alone")):
        if kind == "Conv":
            y = _finish(m, _convolve(m, x, lambda shape: _quantized_weights(m, shape, 0)))
        elif kind == "MatMul":
            w = _quantized_weights(m, (x.shape[-1], m.choose(3, 4, 8)), 1)
            y = m.summed(m.g.MatMul(x.name, w.name), x, w, (*x.shape[:-1], w.shape[1]), x.shape[-1])
            y = _finish(m, y) if m.chance(0.6) else y
        else:
            options, sizes = _window(m, x)
            y = m.moved(x, m.g.MaxPool(x.name, **options), (*x.shape[:2], *sizes)) if m.chance(0.5) else transpose(m, x)
        if not y.error and m.chance(0.7):
            _quantized(m, y)


def dynamically_quantized(m):
    x, g = _rows(m, _is_exact_float), m.g
    integers, scale, zero_point = g.DynamicQuantizeLinear(x.name, outputs=3)
    for _ in range(m.choose(1, 2)):
        columns = m.choose(3, 4, 8)
        w, zeros = (m.array(shape, np.dtype(np.int8)) for shape in ((x.shape[-1], columns), m.choose((), (columns,))))
        sums = g.Cast(g.MatMulInteger(integers, w, zero_point, zeros), to=1)
        name = g.Mul(sums, g.Mul(scale, m.constant(m.choose((), (columns,)), F32, 1).name))
        _finish(m, m.computed(name, F32, (*x.shape[:-1], columns), 8 * x.shape[-1] * x.bound, 0, steps=2))


PIECES = [
    dense, dense, norm, activation, attention, convolution, convolution, image_operator, quantized, quantized,
    dynamically_quantized,
]  # fmt: skip
