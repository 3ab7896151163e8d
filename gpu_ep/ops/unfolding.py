"""Convolution as a matrix product: the input is unfolded to one row for each output pixel.

Tensors here have their channels as the last axis.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd, prod

from cpu_ep.shapes.windows import Sweep

from ..lowering.recorder import Recorder
from ..lowering.strides import BLOCK, ceil_div, power_of_two_above, words
from ..lowering.tensor import Tensor
from .registry import Site
from .windows import encode_window

MAX_UNFOLDED_BYTES = 128 << 20  # more is done in several passes
_UNITS_PER_THREAD = 4


def is_pointwise(window: Sequence[Sweep]) -> bool:
    """Then the input is its own unfolding."""
    return all((each.kernel, each.stride, each.pad_begin, each.pad_end) == (1, 1, 0, 0) for each in window)


class Unfold:
    def __init__(self, site: Site) -> None:
        self._module = site.module("unfold.cu")

    def __call__(
        self,
        plan: Recorder,
        x: Tensor,
        window: Sequence[Sweep],
        groups: int,
        fill: Tensor | None = None,
        depth: int | None = None,
    ) -> Iterator[tuple[range, Tensor]]:
        """Output pixels, and their rows as [groups, pixels, depth].

        Padding reads as the byte `fill`. With one group, `depth` may ask for rows that are longer than the window.
        """
        pixels, channels = x.shape[0] * prod(each.outputs for each in window), x.shape[-1] // groups
        depth = depth or channels * prod(each.kernel for each in window)
        if not depth or (is_pointwise(window) and depth == channels):
            rows = plan.reshape(x, (pixels, groups, depth)) if depth else plan.empty((pixels, groups, 0), x.dtype)
            yield range(pixels), rows.permute((1, 0, 2))
            return
        x, itemsize = plan.dense(x), x.dtype.itemsize
        unit, row_bytes = gcd(x.alignment, channels * itemsize, depth * itemsize), groups * depth * itemsize
        threads = min(power_of_two_above(ceil_div(row_bytes // unit, _UNITS_PER_THREAD)), BLOCK)
        most = max(MAX_UNFOLDED_BYTES // row_bytes, 1)
        for first in range(0, pixels, most):
            count = min(most, pixels - first)
            rows = plan.empty((count, groups, depth), x.dtype)
            sizes = words(first, count, groups, channels * itemsize // unit, row_bytes // unit)
            grid, block = (ceil_div(count, BLOCK // threads),), (threads, BLOCK // threads)
            plan.launch(self._module, f"unfold_{unit}", (rows, x, fill, encode_window(window), sizes), grid, block)
            yield range(first, first + count), rows.permute((1, 0, 2))
