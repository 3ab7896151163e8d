"""Convolution and pooling."""

import numpy as np

from .case import BFLOAT16, Case, Fixed, integers, normal


def conv(x, w, bias=True, dtype="float32", **attributes):
    constants = [Fixed(normal(*shape, dtype=dtype)) for shape in [w, w[:1]][: 1 + bias]]
    return Case("Conv", normal(*x, dtype=dtype), *constants, **attributes)


def after_conv(op, **attributes):
    """A convolution's result is channels-last in memory."""
    return Case(
        lambda g, x, w: getattr(g, op)(g.Conv(x, w), **attributes), normal(2, 3, 9, 11), Fixed(normal(8, 3, 1, 1))
    )


CASES = {
    "Conv": conv((2, 8, 9, 11), (6, 8, 3, 3), pads=[1, 1, 1, 1]),
    "Conv-three-channels": conv((1, 3, 20, 20), (8, 3, 7, 7), pads=[3] * 4, strides=[2, 2]),
    "Conv-pointwise": conv((2, 8, 5, 5), (4, 8, 1, 1)),
    "Conv-pointwise-strided": conv((2, 6, 5, 5), (4, 6, 1, 1), bias=False, strides=[2, 2]),
    "Conv-uneven-pads-and-dilation": conv((1, 4, 9, 8), (5, 4, 2, 3), pads=[0, 2, 3, 1], dilations=[3, 2]),
    "Conv-same-upper": conv((1, 2, 8, 7), (3, 2, 2, 4), auto_pad="SAME_UPPER", strides=[1, 2]),
    "Conv-same-lower": conv((1, 2, 8, 7), (3, 2, 2, 4), auto_pad="SAME_LOWER"),
    "Conv-valid": conv((1, 2, 8, 7), (3, 2, 3, 3), auto_pad="VALID"),
    "Conv-groups": conv((2, 12, 6, 6), (6, 4, 3, 3), group=3),
    "Conv-pointwise-groups": conv((2, 12, 3, 3), (6, 4, 1, 1), group=3, bias=False),
    "Conv-depthwise": conv((2, 5, 6, 6), (5, 1, 3, 3), group=5, pads=[1] * 4),
    "Conv-1d": conv((2, 4, 50), (3, 4, 5), strides=[2], pads=[2, 2]),
    "Conv-3d": conv((1, 2, 5, 6, 7), (3, 2, 2, 3, 2), pads=[1, 0, 1, 0, 1, 1]),
    "Conv-float16": conv((1, 3, 9, 9), (8, 3, 3, 3), dtype="float16"),
    "Conv-bfloat16": conv((1, 8, 9, 9), (8, 8, 3, 3), dtype=BFLOAT16, opset=22),
    "Conv-empty-batch": conv((0, 3, 9, 9), (8, 3, 3, 3)),
    "Conv-fed-weights": Case("Conv", normal(1, 4, 6, 6), normal(5, 4, 3, 3), normal(5)),
    "MaxPool": Case("MaxPool", -abs(normal(2, 3, 15, 16)), kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    "MaxPool-ceil": Case("MaxPool", normal(1, 2, 8, 9), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    "MaxPool-ceil-drops-a-window-in-the-padding": Case(
        "MaxPool", normal(1, 1, 5), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1, opset=22
    ),
    "MaxPool-dilated-3d": Case("MaxPool", normal(1, 2, 5, 6, 7), kernel_shape=[2, 2, 2], dilations=[2, 1, 3]),
    "MaxPool-same": Case("MaxPool", normal(1, 2, 8, 7), kernel_shape=[3, 2], strides=[2, 1], auto_pad="SAME_LOWER"),
    "MaxPool-int8": Case("MaxPool", integers(-128, 0, 1, 2, 6, 6, dtype="int8"), kernel_shape=[2, 2], pads=[1] * 4),
    "MaxPool-keeps-nan": Case(
        "MaxPool",
        np.array([[[1, np.nan, 2, 3]]], "f4"),
        kernel_shape=[2],
        expect=lambda x: np.maximum(x[..., 1:], x[..., :-1]),
    ),
    "MaxPool-channels-last": after_conv("MaxPool", kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    "AveragePool": Case("AveragePool", normal(2, 3, 9, 8), kernel_shape=[3, 3], pads=[1, 0, 2, 1]),
    "AveragePool-counts-pads": Case(
        "AveragePool",
        normal(1, 2, 8, 8),
        kernel_shape=[3, 3],
        pads=[1] * 4,
        strides=[2, 2],
        count_include_pad=1,
        ceil_mode=1,
    ),
    "AveragePool-dilated-float16": Case(
        "AveragePool", normal(1, 2, 30, dtype="float16"), kernel_shape=[3], dilations=[2]
    ),
    "AveragePool-channels-last": after_conv("AveragePool", kernel_shape=[2, 2], strides=[2, 2]),
    "GlobalAveragePool-channels-last": after_conv("GlobalAveragePool"),
    "Softmax-over-channels-last": after_conv("Softmax", axis=1),
}
