"""Small networks with random weights, spelt as exporters spell the real ones."""

import numpy as np

from .builder import Graph

VOCABULARY = 50


def _weights(seed):
    random = np.random.default_rng(seed)
    return lambda *shape, scale=0.2: (scale * random.standard_normal(shape)).astype(np.float32)


def encoder(layers=2, width=32, heads=4):
    """A BERT at opset 11: norms and GELU in primitives, and every Reshape target computed from Shape."""
    g, weight = Graph(opset=11), _weights(0)
    ids, mask = (g.input(name, ["batch", "length"], "int64") for name in ("ids", "mask"))

    def size(x, axis):
        return g.Unsqueeze(g.Gather(g.Shape(x), axis), axes=[0])

    def dense(x, inputs, outputs):
        return g.Add(weight(outputs), g.MatMul(x, weight(inputs, outputs)))

    def norm(x):
        centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
        deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[-1]), 1e-12))
        return g.Add(g.Mul(g.Div(centred, deviation), 1 + weight(width)), weight(width))

    def split(x, perm):
        x = dense(x, width, width)
        return g.Transpose(g.Reshape(x, g.Concat(size(x, 0), size(x, 1), [heads], [width // heads], axis=0)), perm=perm)

    positions = g.Slice(np.arange(512)[None], [0], size(ids, 1), [1])
    x = norm(g.Add(g.Gather(weight(VOCABULARY, width), ids), g.Gather(weight(512, width), positions)))
    bias = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, axes=[1, 2]), to=1)), float(np.finfo(np.float32).min))
    for _ in range(layers):
        scores = g.Div(g.MatMul(split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1])), (width // heads) ** 0.5)
        mixed = g.MatMul(g.Softmax(g.Add(scores, bias), axis=3), split(x, [0, 2, 1, 3]))
        mixed = g.Transpose(mixed, perm=[0, 2, 1, 3])
        mixed = g.Reshape(mixed, g.Concat(size(mixed, 0), size(mixed, 1), [width], axis=0))
        x = norm(g.Add(dense(mixed, width, width), x))
        inner = dense(x, width, 2 * width)
        inner = g.Mul(g.Mul(inner, g.Add(g.Erf(g.Div(inner, 2**0.5)), 1.0)), 0.5)
        x = norm(g.Add(dense(inner, 2 * width, width), x))
    return g.model(x)


def sentences(batch, length, seed=0):
    ids = np.random.default_rng(seed).integers(VOCABULARY, size=(batch, length))
    return {"ids": ids, "mask": (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)}


def residual_network():
    g, weight = Graph(opset=17), _weights(1)

    def conv(x, inputs, outputs, side, stride=1):
        return g.Conv(
            x, weight(outputs, inputs, side, side), weight(outputs), pads=[side // 2] * 4, strides=[stride] * 2
        )

    x = g.Relu(conv(g.input("image", ["batch", 3, "height", "width"]), 3, 8, 7, 2))
    x = g.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for inputs, stride in ((8, 2), (16, 1)):
        branch = conv(g.Relu(conv(g.Relu(conv(x, inputs, 4, 1)), 4, 4, 3, stride)), 4, 16, 1)
        x = g.Relu(g.Add(branch, conv(x, inputs, 16, 1, stride) if stride > 1 else x))
    return g.model(g.Gemm(g.Flatten(g.GlobalAveragePool(x)), weight(10, 16), weight(10), transB=1))
