"""Conversions between element types."""

from __future__ import annotations

import numpy as np
import onnx

from ..dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, INTEGERS, PLAIN, Array, DType
from ..errors import NotImplemented as Unimplemented
from ..registry import op


def _saturate(x: Array, dtype: DType) -> Array:
    limits, wide = np.iinfo(dtype), x.astype(np.float64)
    too_high, too_low = wide >= limits.max, wide <= limits.min
    inside = np.where(too_high | too_low | np.isnan(wide), 0, wide).astype(dtype)
    return np.where(too_high, dtype.type(limits.max), np.where(too_low, dtype.type(limits.min), inside))


def convert(x: Array, dtype: DType) -> Array:
    """ONNX leaves out-of-range floats undefined. Here they convert as on the GPU, so placement changes nothing."""
    if x.dtype not in PLAIN or dtype not in PLAIN:
        raise Unimplemented(f"a cast from {x.dtype} to {dtype} is not implemented")
    if x.dtype in FLOATS and dtype in INTEGERS:
        x = _saturate(x, dtype if dtype.itemsize >= 4 else INT32)
    elif x.dtype == FLOAT64 and dtype in (FLOAT16, BFLOAT16):
        x = x.astype(FLOAT32)
    return x.astype(dtype, copy=False)


# `saturate` and `round_mode` concern only the 8-bit and 4-bit floats, which `convert` refuses.
@op("Cast", since=6)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, onnx.helper.tensor_dtype_to_np_dtype(to))


@op("CastLike", since=15)
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, like.dtype)
