"""The emulated device's matrix library: NumPy, on the memory that a Product describes."""

from __future__ import annotations

import ctypes

import numpy as np

from cpu_ep.dtypes import Array, widen
from cpu_ep.ops.unary import gelu

from ..protocol import Matrix, Product


def _view(product: Product, address: int, matrix: Matrix, rows: int, columns: int) -> Array:
    shape, itemsize = (product.batch, rows, columns), product.dtype.itemsize
    strides = (matrix.batch_stride, *((1, matrix.leading) if matrix.transposed else (matrix.leading, 1)))
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
    memory = (ctypes.c_char * (span * itemsize)).from_address(address)
    return np.ndarray(shape, product.dtype, memoryview(memory), strides=[stride * itemsize for stride in strides])


def multiply(product: Product, y: int, a: int, b: int, c: int, bias: int) -> None:
    m, n, k = product.m, product.n, product.k
    with np.errstate(all="ignore"):
        result = widen(_view(product, a, product.a, m, k)) @ widen(_view(product, b, product.b, k, n))
        if product.alpha != 1:
            result *= product.alpha
        if product.c:
            result += product.beta * widen(_view(product, c, product.c, m, n))
        if bias:
            result += widen(_view(product, bias, Matrix(False, 0, 0, 0), m, n))
        if product.activation:
            result = np.fmax(result, 0) if product.activation == "relu" else gelu(result, approximate="tanh")
        _view(product, y, product.y, m, n)[...] = result
