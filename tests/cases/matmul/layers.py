"""Layer scales, residuals and gates around matmuls with constant weights."""

import numpy as np

from ..case import Case, Fixed, normal
from ..mixed.fused import SCALE, SHIFT, SKIP, X, fixed, gelu_tanh, one

WEIGHT = fixed(48, 48)


def scaled_branch(g, x, skip, w, bias, scale):
    return g.Add(skip, g.Mul(scale, g.Add(g.MatMul(x, w), bias)))


def residual(g, x, skip, w):
    return g.Add(g.MatMul(x, w), skip)


def gated(activation):
    return lambda g, x, gate, up: g.Mul(activation(g, g.MatMul(x, gate)), g.MatMul(x, up))


def shared_weight(g, x, w, scale):
    w = g.constant(w)
    return g.MatMul(g.Mul(g.MatMul(x, w), scale), w)


def shared_with_an_earlier_layer(g, x, w, bias, scale):
    w = g.constant(w)
    return g.Mul(g.MatMul(g.Relu(g.Add(g.MatMul(x, w), bias)), w), scale)


HALF_X, HALF_WEIGHT = (1e3 * X).astype("f2"), Fixed((1e-3 * WEIGHT.array).astype("f2"))
CASES = {
    "MatMul-scale-and-residual": one(scaled_branch, X, SKIP, WEIGHT, SHIFT, SCALE),
    "Gemm-scale-of-a-transposed-weight": one(
        lambda g, x, w, b, scale: g.Mul(g.Gemm(x, w, b, transB=1), scale), X[0], WEIGHT, SHIFT, SCALE
    ),
    "MatMul-residual": one(residual, X, SKIP, WEIGHT),
    "MatMul-residual-of-one-row": one(residual, X[:1, :1], SKIP[:1, :1], WEIGHT),
    "MatMul-residual-broadcasts": one(residual, X, SKIP[:1], WEIGHT, launches=2),
    "MatMul-residual-widens": one(residual, X[:1], SKIP, WEIGHT, launches=2),
    "MatMul-residual-is-transposed": one(
        lambda g, x, skip, w: residual(g, x, g.Transpose(skip), w), X[0], normal(48, 5), WEIGHT, launches=2
    ),
    "MatMul-gelu-gate": one(gated(gelu_tanh), X / 4, fixed(48, 32), fixed(48, 32, seed=1), launches=2),
    "MatMul-relu-gate": one(gated(lambda g, x: g.Relu(x)), X, fixed(48, 32), fixed(48, 32, seed=1), launches=2),
    "MatMul-lookalike-scale-of-rows": Case(lambda g, x, w, s: g.Mul(g.MatMul(x, w), s), X, fixed(48, 5), fixed(5, 1)),
    "MatMul-lookalike-scale-of-a-shared-weight": Case(shared_weight, X, WEIGHT, SCALE),
    "MatMul-lookalike-scale-of-a-weight-already-fused": Case(shared_with_an_earlier_layer, X, WEIGHT, SHIFT, SCALE),
    "MatMul-lookalike-scale-would-underflow": Case(
        lambda g, x, w, s: g.Mul(g.MatMul(x, w), s), HALF_X, HALF_WEIGHT, Fixed(np.full(48, 2.0**-13, "f2"))
    ),
}
