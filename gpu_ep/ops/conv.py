"""Convolution as a matrix product: the input is unfolded to one row for each output pixel.

The result is channels-last in memory, where the bias is the product's own epilogue. Elementwise operators and
pooling keep that order, so the next convolution finds its input ready, and a 1x1 one needs no unfolding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd, prod

from cpu_ep.dtypes import FLOATS
from cpu_ep.shapes.windows import Sweep, check_conv, sweeps

from ..kernels import Module
from ..plan.layout import BLOCK, blocks, power_of_two_above, words
from ..plan.recorder import Recorder
from ..plan.tensor import Tensor
from .formula import Formula
from .map_generator import Map
from .products import Multiplier
from .registry import Lower, Site, lowering
from .windows import channels_last, encode_window, require_spatial_axes

MAX_UNFOLDED_BYTES = 128 << 20  # more is done in several passes
_UNITS_PER_THREAD = 4


@lowering("Conv", since=1, dtypes=FLOATS)
def conv(
    site: Site,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Lower:
    if rank := site.input_ranks[1]:
        require_spatial_axes(rank - 2)
        site.store_as(1, channels_last(rank))
    unfold, multiply = site.module("unfold.cu"), Multiplier(site)
    # Groups are a batch of products, and an epilogue's bias is the same for the whole batch.
    separate_bias = site.has_input(2) and group > 1
    add_bias = Map.of(site, Formula("x0 + x1"), [site.dtype] * 2, site.dtype) if separate_bias else None

    def lower(plan: Recorder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        check_conv(x.shape, w.shape, bias.shape if bias else None, group, kernel_shape)
        window = sweeps(x.shape, w.shape[2:], auto_pad, pads, strides, dilations)
        order, channels, depth = channels_last(x.ndim), w.shape[0], prod(w.shape[1:])
        y = plan.empty((x.shape[0], *(each.outputs for each in window), channels), x.dtype)
        if not y.size:
            return y.unpermute(order)
        filters = plan.reshape(w.permute(order), (group, channels // group, depth)).permute((0, 2, 1))
        results = y.view((y.size // channels, group, channels // group))
        for pixels, rows in _unfolded(plan, unfold, x.permute(order), window, group):
            part = results.take(0, pixels).permute((1, 0, 2))
            addend = bias.broadcast_to(part.shape) if bias and not add_bias else None
            multiply(plan, part, rows.permute((1, 0, 2)), filters, addend)
        return (add_bias(plan, y, bias) if add_bias and bias else y).unpermute(order)

    return lower


def _unfolded(
    plan: Recorder, module: Module, x: Tensor, window: Sequence[Sweep], groups: int
) -> Iterator[tuple[range, Tensor]]:
    """Output pixels, and their rows as [pixels, groups, depth]. x is channels-last."""
    pixels, channels = x.shape[0] * prod(each.outputs for each in window), x.shape[-1] // groups
    depth = channels * prod(each.kernel for each in window)
    if all((each.kernel, each.stride, each.pad_begin, each.pad_end) == (1, 1, 0, 0) for each in window):
        yield range(pixels), plan.reshape(x, (pixels, groups, depth))
        return

    x = plan.dense(x)
    itemsize = x.dtype.itemsize
    unit, row_bytes = gcd(x.alignment, channels * itemsize), groups * depth * itemsize
    threads = min(power_of_two_above(blocks(row_bytes // unit, _UNITS_PER_THREAD)), BLOCK)
    most = max(MAX_UNFOLDED_BYTES // max(row_bytes, 1), 1)
    for first in range(0, pixels, most):
        count = min(most, pixels - first)
        rows = plan.empty((count, groups, depth), x.dtype)
        operands = (rows, x, encode_window(window), words(first, count, groups, channels * itemsize // unit))
        plan.launch(module, f"unfold_{unit}", operands, (blocks(count, BLOCK // threads),), (threads, BLOCK // threads))
        yield range(first, first + count), rows
