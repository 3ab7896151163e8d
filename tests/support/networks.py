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


def _layers(g, seed):
    """A function for a convolution and its batch norm, with weights that keep the activations' size."""
    weight = _weights(seed)

    def conv(x, inputs, outputs, side, group=1, **attributes):
        depth = inputs // group
        y = g.Conv(x, weight(outputs, depth, side, side, scale=depth**-0.5 / side), group=group, **attributes)
        return g.BatchNormalization(y, 1 + weight(outputs), weight(outputs), weight(outputs), 1 + weight(outputs) ** 2)

    return conv


def detector():
    """YOLOv3 in small: it downsamples with padding on two sides only, and joins upsampled features to earlier ones."""
    g = Graph(opset=13)
    normed = _layers(g, 2)

    def conv(x, inputs, outputs, side, stride=1, pads=None):
        y = normed(x, inputs, outputs, side, pads=pads or [side // 2] * 4, strides=[stride] * 2)
        return g.LeakyRelu(y, alpha=0.1)

    def stage(x, inputs):
        return g.Add(x, conv(conv(x, inputs, inputs // 2, 1), inputs // 2, inputs, 3))

    def head(x, inputs):
        y = g.Conv(conv(x, inputs, 16, 3), _weights(inputs)(21, 16, 1, 1), _weights(3)(21))
        return g.Sigmoid(g.Transpose(g.Reshape(y, [0, 3, 7, -1]), perm=[0, 1, 3, 2]))

    x = conv(g.input("image", ["batch", 3, "height", "width"]), 3, 8, 3)
    fine = stage(conv(x, 8, 16, 3, 2, [1, 1, 0, 0]), 16)
    middle = stage(conv(fine, 16, 16, 3, 2, [0, 0, 1, 1]), 16)
    x = stage(conv(g.Pad(middle, [0, 0, 1, 1, 0, 0, 0, 0]), 16, 32, 3, 2, [0] * 4), 32)
    outputs, channels = [head(x, 32)], 32
    for skip in (middle, fine):
        upsampled = g.Resize(conv(x, channels, 8, 1), None, [1.0, 1.0, 2.0, 2.0], mode="nearest")
        x, channels = g.Concat(upsampled, skip, axis=1), 24
        outputs.append(head(x, channels))
    return g.model(*outputs)


def mobile_network():
    """MobileNet's inverted residuals: version 2's with ReLU6, and version 3's with a gate and a hard swish."""
    g, weight = Graph(opset=14), _weights(4)
    conv = _layers(g, 5)

    def relu6(x):
        return g.Clip(x, 0.0, 6.0)

    def gated(x, channels):
        squeezed = g.Relu(g.Conv(g.GlobalAveragePool(x), weight(8, channels, 1, 1), weight(8)))
        return g.Mul(x, g.HardSigmoid(g.Conv(squeezed, weight(channels, 8, 1, 1), weight(channels))))

    x = relu6(conv(g.input("image", ["batch", 3, "height", "width"]), 3, 8, 3, strides=[2, 2], pads=[1] * 4))
    for inputs, outputs, side, stride, activation in (
        (8, 8, 3, 1, relu6),
        (8, 16, 3, 2, relu6),
        (16, 16, 5, 1, g.HardSwish),
    ):
        wide = 4 * inputs
        y = activation(conv(x, inputs, wide, 1))
        y = activation(conv(y, wide, wide, side, group=wide, strides=[stride] * 2, auto_pad="SAME_UPPER"))
        y = conv(y if activation is relu6 else gated(y, wide), wide, outputs, 1)
        x = g.Add(x, y) if stride == 1 else y
    return g.model(g.Gemm(g.Flatten(g.GlobalAveragePool(x)), weight(10, 16), weight(10), transB=1))
