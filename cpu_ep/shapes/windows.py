"""The geometry of convolution and pooling windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..dtypes import Shape


class Sweep(NamedTuple):
    """A window's way along one spatial axis."""

    extent: int
    kernel: int
    stride: int
    dilation: int
    pad_begin: int
    pad_end: int
    outputs: int


def sweeps(
    shape: Shape,
    kernel: Sequence[int],
    auto_pad: str,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    ceil_mode: int = 0,
) -> list[Sweep]:
    """`shape` is the whole input's: batch, channels, then the spatial axes."""
    rank = len(kernel)
    pads, strides, dilations = pads or [0] * 2 * rank, strides or [1] * rank, dilations or [1] * rank
    if len(shape) != rank + 2 or not rank:
        raise ValueError(f"a {rank}-D window needs an input of rank {rank + 2}, not shape {list(shape)}")
    if (len(pads), len(strides), len(dilations)) != (2 * rank, rank, rank):
        raise ValueError(f"pads, strides or dilations do not fit a {rank}-D window")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("kernel sizes, strides and dilations must be positive, and pads not negative")
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad '{auto_pad}' is unknown")

    result = []
    for axis, extent in enumerate(shape[2:]):
        stride, span = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        begin, end = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + rank])
        if auto_pad.startswith("SAME"):
            total = max((-(-extent // stride) - 1) * stride + span - extent, 0)
            begin = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            end = total - begin
        room = extent + begin + end - span
        outputs = room // stride + 1
        if ceil_mode and room % stride and outputs * stride < extent + begin:
            outputs += 1  # one more window, if it starts inside the input
        if outputs < 1 and extent:
            raise ValueError(f"a window spanning {span} does not fit axis {axis + 2} of shape {list(shape)}")
        result.append(Sweep(extent, kernel[axis], stride, dilations[axis], begin, end, max(outputs, 0)))
    return result


def check_conv(x: Shape, w: Shape, bias: Shape | None, group: int, kernel_shape: Sequence[int] | None) -> None:
    if len(x) != len(w) or len(w) < 3 or group < 1 or x[1] != w[1] * group or w[0] % group:
        raise ValueError(f"an input of shape {list(x)} does not fit weights of shape {list(w)} in {group} group(s)")
    if kernel_shape and tuple(kernel_shape) != w[2:]:
        raise ValueError(f"kernel_shape {list(kernel_shape)} disagrees with weights of shape {list(w)}")
    if bias is not None and bias != w[:1]:
        raise ValueError(f"the bias has shape {list(bias)}; expected [{w[0]}]")
