"""Blocks of convolutions that take few launches, and their look-alikes."""

import numpy as np

from tests.support.vision import excitation

from ..case import Case, normal, uniform

X, PIXELS = normal(2, 8, 6, 7), normal(2, 6, 7, 8)


def weights(*shape, seed=0, dtype="float32"):
    return (normal(*shape, seed=seed) / np.sqrt(np.prod(shape[1:]))).astype(dtype)


def conv(g, x, *kernel, filters=8, group=1, seed=0, **options):
    """It keeps the size, unless told otherwise."""
    if "auto_pad" not in options:
        options.setdefault("pads", [side // 2 for side in kernel] * 2)
    w = weights(filters, 8 // group, *kernel, seed=seed)
    return g.Conv(x, w, normal(filters, seed=seed), group=group, **options)


def batch_norm(g, x):
    return g.BatchNormalization(x, normal(8), normal(8, seed=1), normal(8, seed=2), uniform(0.5, 2, 8))


def block(build, launches=None, x=PIXELS, **options):
    """Its input and results are channels-last, so that no launch is spent on their layout."""

    def graph(g, pixels):
        results = build(g, g.Transpose(pixels, perm=[0, 3, 1, 2]))
        return [g.Transpose(y, perm=[0, 2, 3, 1]) for y in ([results] if isinstance(results, str) else results)]

    return Case(graph, x, launches=launches, known=1, **options)


def summed(*branches, launches=None):
    """A branch is a function of the input, or a kernel's sides with the options."""

    def build(g, x):
        terms = [
            each(g, x) if callable(each) else conv(g, x, *each[:2], seed=n, **each[2])
            for n, each in enumerate(branches)
        ]
        return g.Add(g.Sum(*terms[:-1]) if len(terms) > 2 else terms[0], terms[-1])

    return block(build, launches)


def itself(g, x):
    return x


def branch_is_read_twice(g, x):
    small = conv(g, x, 1, 1)
    return [g.Add(conv(g, x, 3, 3), small), small]


def siblings(g, x, relu=False):
    first, second = (conv(g, x, 1, 1, seed=seed) for seed in (0, 1))
    return g.Mul(g.Relu(first), g.Relu(second)) if relu else g.Mul(g.Tanh(first), second)


def siblings_before_windows(g, x):
    return [conv(g, conv(g, x, 1, 1, seed=seed), 3, 3) for seed in (0, 1)]


def excited(spelling, x=PIXELS, width=3, launches=3, hidden="Relu", gate="HardSigmoid", also_means=False):
    channels, dtype = x.shape[-1], x.dtype

    def build(g, x):
        first = weights(width, channels, dtype=dtype), normal(width, dtype=dtype)
        second = weights(channels, width, dtype=dtype), normal(channels, dtype=dtype)
        y = g.Mul(x, excitation(g, x, *first, *second, spelling, getattr(g, hidden), getattr(g, gate)))
        return [y, g.GlobalAveragePool(x)] if also_means else y

    case = block(build, launches, x)
    if dtype != np.float32:  # onnxruntime has no such convolution
        case.expected = lambda: [y.astype(dtype) for y in excited(spelling, x.astype("f4"), width).expected()]
    return case


def channels_first_excited(g, x):
    return g.Mul(x, excitation(g, x, weights(3, 8), normal(3), weights(8, 3), normal(8), "Gemm", g.Relu, g.HardSigmoid))


def mean_of_rows(g, x):
    means = g.ReduceMean(x, [3])
    return g.Mul(x, g.HardSigmoid(conv(g, g.Relu(conv(g, means, 1, 1)), 1, 1)))


def depthwise(g, x, **options):
    return conv(g, x, 3, 3, group=8, **options)


def causal(g, x):
    y = g.Conv(g.Transpose(x, perm=[0, 2, 1]), weights(8, 1, 4), group=8, pads=[3, 3])
    y = g.Transpose(g.Slice(y, [0], [-3], [2]), perm=[0, 2, 1])
    return g.Mul(y, g.Sigmoid(y))


def upsampled_residual(g, x):
    y = g.ConvTranspose(x, weights(8, 8, 2, 2), normal(8, seed=1), strides=[2, 2])
    return g.Add(conv(g, g.LeakyRelu(y), 1, 1), y)


def plus_filled(value):
    def build(g, x):
        y = conv(g, x, 1, 1)
        return g.Add(y, g.ConstantOfShape(g.Shape(y), value=np.float32([value])))

    return build


ONE = {"pads": [0] * 4}
CASES = {
    "RepVGG": summed((3, 3, {}), (1, 1, {}), batch_norm, launches=1),
    "summed-with-the-input": summed(itself, (1, 3, {}), (3, 3, {"auto_pad": "SAME_UPPER"}), (3, 1, {}), launches=1),
    "summed-strided": summed((3, 3, {"strides": [2, 2]}), (1, 1, {"strides": [2, 2]}), launches=1),
    "summed-dilated": summed((3, 3, {"dilations": [2, 2], "pads": [2] * 4}), (5, 5, {}), launches=1),
    "summed-off-centre": summed((3, 3, {"pads": [2, 0, 0, 2]}), (1, 1, {}), itself, launches=1),
    "summed-in-groups": summed((3, 3, {"group": 2}), (1, 1, {"group": 2}), batch_norm, launches=1),
    "summed-depthwise": summed((3, 3, {"group": 8}), batch_norm, launches=1),
    "summed-beside-another-term": summed((3, 3, {}), lambda g, x: g.Neg(x), (1, 1, {}), launches=2),
    "summed-crosswise": summed((1, 3, {}), (3, 1, {})),
    "summed-in-other-groups": summed((3, 3, {"group": 8}), (1, 1, {})),
    "summed-between-the-taps": summed((3, 3, {"dilations": [2, 2], "pads": [2] * 4}), (3, 3, {})),
    "summed-by-broadcasting": summed((6, 7, ONE), (1, 1, {})),
    "summed-branch-is-read-twice": block(branch_is_read_twice),
    "siblings": block(siblings, 2),
    "siblings-with-Relu": block(lambda g, x: siblings(g, x, relu=True), 2),
    "siblings-before-windows": block(siblings_before_windows, 4),
    "excited": excited("GlobalAveragePool"),
    "excited-ReduceMean": excited("ReduceMean", normal(1, 30, 40, 72), 40),
    "excited-Gemm": excited("Gemm", normal(3, 5, 5, 13), 300),
    "excited-MatMul": excited("MatMul"),
    "excited-float16": excited("GlobalAveragePool", normal(2, 9, 9, 80, dtype="float16")),
    "excited-no-images": excited("Gemm", normal(0, 2, 2, 8)),
    "excited-channels-first": Case(channels_first_excited, X, known=3),
    "excited-too-wide": excited("Gemm", width=513, launches=None),
    "excited-means-are-read-twice": excited("GlobalAveragePool", launches=None, also_means=True),
    "excited-by-rows": block(mean_of_rows),
    "depthwise-PRelu-and-norm": block(lambda g, x: batch_norm(g, g.PRelu(depthwise(g, x), normal(8, 1, 1))), 1),
    "depthwise-times-columns": block(lambda g, x: g.Mul(depthwise(g, x), normal(8)), x=normal(2, 8, 8, 8)),
    "depthwise-causal": Case(causal, normal(1, 9, 8), known=1, launches=2),
    "depthwise-after-Sigmoid": block(lambda g, x: depthwise(g, g.Sigmoid(conv(g, x, 1, 1)), strides=[2, 2]), 2),
    "upsampled-residual": block(upsampled_residual, 3),
    "plus-zeros": block(plus_filled(0), 1),
    "plus-twos": block(plus_filled(2), 2),
}
