"""A small model with its feeds, and random operands for it."""

import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.builder import Graph
from tests.support.oracle import run_onnxruntime

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = [np.dtype("float16"), BFLOAT16]
FLOATS = [np.dtype("float32"), np.dtype("float64"), *HALVES]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def _random(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def normal(*shape, dtype="float32", seed=0):
    return np.asarray(_random(shape, seed).standard_normal(shape)).astype(dtype)


def uniform(low, high, *shape, dtype="float32", seed=0):
    return np.asarray(_random(shape, low, high, seed).uniform(low, high, shape)).astype(dtype)


def integers(low, high, *shape, dtype="int64", seed=0):
    return np.asarray(_random(shape, low, high, seed).integers(low, high, shape)).astype(dtype)


def f32(*values):
    return np.array(values, np.float32)


class Fixed(NamedTuple):
    """An array that is a constant of the model. A bare array is fed; lists and numbers are constants."""

    array: np.ndarray


class Case:
    """`op` names one operator, or is a function of a Graph and the inputs that builds several.

    The oracle is onnxruntime, in float32 where the case is in 16 bits, or else the formula `expect`.
    `launches` is the most that it may take. The last `known` axes of each input have fixed sizes.
    `read_backs` is the number of sizes that depend on data.
    """

    def __init__(
        self, op, *inputs, opset=21, expect=None, tolerance=None, launches=None, known=0, read_backs=0, **attributes
    ):
        self.op, self.inputs, self.opset, self.attributes = op, inputs, opset, attributes
        self.expect, self.tolerance, self.launches, self.known = expect, tolerance, launches, known
        self.read_backs = read_backs

    def build(self, convert=lambda array: array):
        reals = [convert(x).dtype for x in self.inputs if isinstance(x, np.ndarray) and x.dtype in FLOATS]
        g, feeds, operands = Graph(self.opset, *reals[:1]), {}, []
        for index, each in enumerate(self.inputs):
            if isinstance(each, np.ndarray):
                feeds[f"x{index}"] = array = convert(each)
                dims = [
                    n if axis >= array.ndim - self.known else f"d{index}_{axis}" for axis, n in enumerate(array.shape)
                ]
                each = g.input(f"x{index}", dims, array.dtype)
            operands.append(convert(each.array) if isinstance(each, Fixed) else each)
        if isinstance(self.op, str):
            outputs = getattr(g, self.op)(*operands, **self.attributes)
        else:
            outputs = self.op(g, *operands)
        return g.model(*([outputs] if isinstance(outputs, str) else outputs)), feeds

    def expected(self):
        arrays = [each.array if isinstance(each, Fixed) else each for each in self.inputs]
        if self.expect:
            with np.errstate(all="ignore"):
                results = self.expect(*arrays)
            return list(results) if isinstance(results, (list, tuple)) else [results]
        halves = [each.dtype for each in arrays if isinstance(each, np.ndarray) and each.dtype in HALVES]
        results = run_onnxruntime(*self.build(lambda x: x.astype(np.float32) if x.dtype in HALVES else x))
        return [y.astype(halves[0]) if halves and y.dtype == np.float32 else y for y in results]
