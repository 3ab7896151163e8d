"""Convolution, as a matrix product with the unfolded input."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from ..dtypes import Array, widen
from ..registry import op
from ..shapes.windows import check_conv, sweeps
from .sliding import taps


@op("Conv", since=1)
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    check_conv(x.shape, w.shape, None if bias is None else bias.shape, group, kernel_shape)
    window = sweeps(x.shape, w.shape[2:], auto_pad, pads, strides, dilations)
    spatial, depth = [each.outputs for each in window], prod(w.shape[1:])
    filters = widen(w).reshape(group, len(w) // group, depth)
    seen = list(taps(widen(x), window, 0))
    y = np.empty((len(x), group, len(w) // group, prod(spatial)), filters.dtype)
    for image in range(len(x)):  # one at a time, since unfolding multiplies the memory by the kernel's size
        unfolded = seen[0][image] if len(seen) == 1 else np.stack([tap[image] for tap in seen], 1)
        np.matmul(filters, unfolded.reshape(group, depth, prod(spatial)), out=y[image])
    if bias is not None:
        y += widen(bias).reshape(group, -1, 1)
    return y.reshape(len(x), len(w), *spatial).astype(x.dtype, copy=False)
