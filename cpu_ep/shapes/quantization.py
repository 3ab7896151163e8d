"""How a scale or a zero point lines up with the tensor that it quantises."""

from __future__ import annotations

from math import prod

from ..dtypes import Shape
from .axes import normal_axis


def parameter_shape(x: Shape, scale: Shape, zero_point: Shape | None, axis: int, block_size: int) -> Shape:
    """The parameters' shape, ready to broadcast with x. A blocked one must still be repeated along `axis`."""
    if zero_point is not None and zero_point != scale and not prod(zero_point) == prod(scale) == 1:
        raise ValueError(f"the zero point has shape {list(zero_point)}, but the scale has {list(scale)}")
    if block_size < 0:
        raise ValueError(f"block_size is {block_size}; expected 0 or more")
    if len(scale) <= 1 and prod(scale) == 1 and not (block_size and scale):
        return ()
    along = normal_axis(axis, len(x))
    expected = (*x[:along], -(-x[along] // block_size), *x[along + 1 :]) if block_size else (x[along],)
    if scale != expected:
        raise ValueError(f"the scale has shape {list(scale)}; expected {list(expected)} for an input of {list(x)}")
    return scale if block_size else scale + (1,) * (len(x) - 1 - along)
