"""Products, activations and convolutions as fusion looks for them, and near misses of those."""

import numpy as np

from tests.support.builder import element_type

from .basic import binary, combined, is_real, relu, reshaped, smooth, transpose, unary
from .maker import F32, F64, I32, Value, is_fixed, most, need


def rows(m, fits=is_real):
    shape = [*m.choose(("n", "m"), ("n", "m"), ("n",), (3,)), m.choose(4, 6, 8)]
    return m.pick(lambda x: x.rank >= 1 and is_fixed(x.shape[-1]) and fits(x), shape)


def _image(m, fits=is_real):
    shape = ["n", m.choose(1, 3, 4, 8), *m.choose((7,), (5, 6), (4, 4), (3, 4, 3))]
    return m.pick(lambda each: 3 <= each.rank <= 5 and is_fixed(*each.shape[1:]) and fits(each), shape)


def _finish(m, y):
    """What often follows a product."""
    if y.rank and is_fixed(y.shape[-1]) and m.chance(0.3):
        y = combined(m, "Add", y, m.constant(y.shape[-1:], y.dtype), y.shape)
    elif m.chance(0.5):
        y = binary(m, y, m.choose("Add", "Add", "Mul"))
    y = binary(m, y, "Add") if m.chance(0.3) else y
    return m.choose(relu, relu, unary, smooth, activation)(m, y) if m.chance(0.6) else y


def _gemm(m, x, columns):
    flipped = is_fixed(x.shape[0]) and m.chance(0.2)
    (height, depth), turned = x.shape[::-1] if flipped else x.shape, m.choose(0, 1)
    w = m.constant((columns, depth) if turned else (depth, columns), x.dtype, 1)
    c = m.choose(None, m.constant([columns], x.dtype), m.operand([m.choose(height, 1), m.choose(columns, 1)], x.dtype))
    alpha, beta = m.choose(1.0, 1.0, 1.0, 0.5), m.choose(1.0, 1.0, 1.0, -0.5, 0.0)
    name = m.g.Gemm(x.name, w.name, c and c.name, alpha=alpha, beta=beta, transA=int(flipped), transB=turned)
    return m.summed(name, x._replace(bound=x.bound + 2, grain=x.grain + 1), w, (height, columns), depth)


def product(m, x, columns):
    if x.rank == 2 and m.chance(0.5):
        return _gemm(m, x, columns)
    w = m.constant((x.shape[-1], columns), x.dtype, 1)
    name = m.g.Einsum(x.name, w.name, equation="...i,ij->...j") if m.chance(0.1) else m.g.MatMul(x.name, w.name)
    return m.summed(name, x, w, (*x.shape[:-1], columns), x.shape[-1])


def dense(m):
    x = rows(m)
    for _ in range(m.choose(1, 1, 2, 3)):
        y = product(m, x, m.choose(1, 3, 4, 8))
        _finish(m, reshaped(m, y, (*y.shape[:-1], 1, y.shape[-1])) if m.chance(0.15) else y)


def _gelu(m, x):
    g, number = m.g, x.dtype.type
    if m.chance(0.5):
        inner = g.Erf(g.Div(x.name, number(m.choose(2**0.5, 2**0.5, 1.5))))
    else:
        cube = g.Pow(x.name, number(3)) if m.chance(0.5) else g.Mul(g.Mul(x.name, x.name), x.name)
        bent = g.Add(x.name, g.Mul(cube, number(m.choose(0.044715, 0.044715, 0.044715, 0.05))))
        inner = g.Tanh(g.Mul(bent, number((2 / np.pi) ** 0.5)))
    half = np.full(m.choose((), (), (1,) * x.rank), m.choose(0.5, 0.5, 0.5, 0.4), x.dtype)
    first, second, third = m.random.sample([x.name, g.Add(inner, number(m.choose(1, 1, 1, 0.9))), half], 3)
    return g.Mul(g.Mul(first, second), third)


def activation(m, x=None):
    x, g, kind = x or m.pick(is_real), m.g, m.choose("GELU", "GELU", "SiLU", "operator")
    need(x.dtype.itemsize < 8)
    if kind == "SiLU":
        name = g.Mul(x.name, g.Sigmoid(g.Mul(x.name, x.dtype.type(1.702)) if m.chance(0.4) else x.name))
    elif kind == "operator" and g.opset >= 20:
        name = g.Gelu(x.name, approximate=m.choose("none", "tanh"))
    else:
        name = _gelu(m, x)
    return m.computed(name, x.dtype, x.shape, x.bound, 2 * x.error, steps=4)


def _window(m, x, convolution=False):
    """Attributes for a window over x, and the result's spatial sizes."""
    axes = range(x.rank - 2)
    kernel, strides = [m.choose(1, 1, 2, 3) for _ in axes], [m.choose(1, 1, 2) for _ in axes]
    pads = [m.random.randrange(size) for size in kernel * 2]
    options = {"kernel_shape": kernel, "strides": strides}
    if convolution and m.chance(0.1):
        return options | {"auto_pad": "SAME_UPPER"}, [-(-x.shape[2 + a] // strides[a]) for a in axes]
    if convolution and m.chance(0.25):
        options["dilations"] = [m.choose(1, 2) for _ in axes]
        kernel = [(size - 1) * by + 1 for size, by in zip(kernel, options["dilations"])]
    sizes = [(x.shape[2 + a] + pads[a] + pads[a + len(axes)] - kernel[a]) // strides[a] + 1 for a in axes]
    need(min(sizes) > 0)
    return options | {"pads": pads}, sizes


def _convolve(m, x, weights):
    channels = x.shape[1]
    group = m.choose(1, 1, 1, channels, 2 - channels % 2)
    options, sizes = _window(m, x, convolution=True)
    filters = group * m.choose(1, 1, 2) if group > 1 else m.choose(3, 4, channels)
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
    y = _batch_norm(m, y) if m.chance(0.3) else y
    if m.chance(0.3):
        residual = x if x.shape == y.shape else m.choose(m.input, m.operand)(y.shape, y.dtype)
        m.choose(relu, relu, unary)(m, combined(m, "Add", y, residual, y.shape))
    else:
        _finish(m, y)


def _group_norm(m, x):
    """The operator, an instance norm, or one between Reshapes as PyTorch exports it."""
    g, channels = m.g, x.shape[1]
    groups = m.choose(channels, 1, 2 - channels % 2)
    size, by_operator = most(*x.shape[1:]) // groups, g.opset >= 18 and m.chance(0.5)
    parameters = [m.constant([channels if by_operator and g.opset >= 21 else groups], x.dtype, 1).name for _ in "ab"]
    if by_operator:
        name = g.GroupNormalization(x.name, *parameters, num_groups=groups, epsilon=0.25)
    elif groups == channels:
        name = g.InstanceNormalization(x.name, *parameters, epsilon=0.25)
    else:
        grouped = g.InstanceNormalization(g.Reshape(x.name, [0, groups, size]), *parameters, epsilon=0.25)
        name = g.Reshape(grouped, g.Shape(x.name))
    return m.computed(name, x.dtype, x.shape, 1 + size**0.5, 8 * x.error, steps=4 + 2 * x.bound)


def image_operator(m):
    op = m.choose("MaxPool", "AveragePool", "Global", "Resize", "Transposed", "BatchNorm", "GroupNorm", "GroupNorm")
    x, g = _image(m), m.g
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
        _finish(m, _group_norm(m, x))


def _is_exact_float(x):
    return x.dtype == F32 and not x.error


def _quantization(m):
    """A type, the bits after the point, and a zero point."""
    return m.choose(np.int8, np.uint8), m.choose(0, 1, 1), m.choose(0, 0, 5, 120)


def _quantized(m, x, quantization):
    """Q and DQ, whose scales are powers of two. Another reader may see the integers."""
    (dtype, grain, zero), options, shape = quantization, {}, ()
    if x.rank and m.chance(0.15) and is_fixed(x.shape[axis := m.random.randrange(x.rank)]):
        options, shape = {"axis": axis}, x.shape[axis : axis + 1]
    zero_point = np.full(shape, zero, dtype)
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
    first = _quantization(m)
    x = _quantized(m, (rows if kind in ("MatMul", "alone") else _image)(m, _is_exact_float), first)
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
            _quantized(m, y, first if m.chance(0.5) else _quantization(m))


def dynamically_quantized(m):
    x, g = rows(m, _is_exact_float), m.g
    integers, scale, zero_point = g.DynamicQuantizeLinear(x.name, outputs=3)
    for _ in range(m.choose(1, 2)):
        columns = m.choose(3, 4, 8)
        w, zeros = (m.array(shape, np.dtype(np.int8)) for shape in ((x.shape[-1], columns), m.choose((), (columns,))))
        sums = g.Cast(g.MatMulInteger(integers, w, zero_point, zeros), to=1)
        name = g.Mul(sums, g.Mul(scale, m.constant(m.choose((), (columns,)), F32, 1).name))
        _finish(m, m.computed(name, F32, (*x.shape[:-1], columns), 8 * x.shape[-1] * x.bound, 0, steps=2))


def integer_convolution(m):
    x, dtype = _image(m, lambda each: not each.error and each.bound < 100), m.choose(np.int8, np.uint8)
    group, (options, sizes) = m.choose(1, 1, x.shape[1]), _window(m, x, convolution=True)
    integers = m.g.Cast(m.g.Abs(x.name), to=element_type(dtype))
    w = m.array((2 * group, x.shape[1] // group, *options["kernel_shape"]), np.dtype(np.int8))
    zeros = [dtype(m.choose(0, 3)), m.array(m.choose((), w.shape[:1]), w.dtype)][: m.choose(0, 1, 2)]
    name = m.g.ConvInteger(integers, w, *zeros, group=group, **options)
    m.computed(name, I32, (x.shape[0], len(w), *sizes), 4 * w[0].size * (x.bound + 3), 0, 0)


def quantized_in_blocks(m):
    need(m.g.opset >= 21 and m.real != F64)
    x, columns = m.input([*m.choose((), ("n",), ("n", "m")), 32]), m.choose(1, 3, 8)
    axis, block = m.choose((0, 16), (0, 16), (0, 32), (0, 8), (1, 2))
    blocks = [-(-size // block) if at == axis else size for at, size in enumerate((32, columns))]
    integers, zeros = (m.array(shape, np.dtype(np.int8)) for shape in ((32, columns), blocks))
    scales = (2.0 ** -abs(m.array(blocks, np.dtype(int), bound=1))).astype(x.dtype)
    name = m.g.DequantizeLinear(integers, scales, *[zeros] * m.chance(0.5), axis=axis, block_size=block)
    w = Value(name, x.dtype, (32, columns), 4, grain=1)
    _finish(m, m.summed(m.g.MatMul(x.name, w.name), x, w, (*x.shape[:-1], columns), 32))


PIECES = [
    dense, dense, activation, convolution, convolution, convolution, image_operator, image_operator, quantized,
    quantized, dynamically_quantized, integer_convolution, quantized_in_blocks,
]  # fmt: skip
WEIGHT = 3
