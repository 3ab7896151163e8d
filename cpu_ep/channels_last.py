"""Serves an operator's channels-last form with its ordinary kernel."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from .dtypes import Array
from .registry import Kernel


@functools.cache
def with_channels_last(kernel: Kernel) -> Kernel:
    """For the first input and the one result."""

    @functools.wraps(kernel.function)  # its signature lists the attributes
    def function(x: Array, *others: Array | None, **attributes: Any) -> Array:
        y = kernel.function(np.moveaxis(x, -1, 1), *others, **attributes)
        return np.moveaxis(y[0] if isinstance(y, (tuple, list)) else y, 1, -1)

    return replace(kernel, function=function)
