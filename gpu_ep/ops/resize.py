"""Resize and Upsample, along any axes and in the input's memory order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from cpu_ep.dtypes import Array
from cpu_ep.registry import attributes_of
from cpu_ep.shapes.axes import Ints
from cpu_ep.shapes.resizing import ROUNDINGS, Line, Reals, Resizing, Stretch, narrowed, resized

from ..lowering.recorder import Recorder
from ..lowering.strides import words
from ..lowering.tensor import Tensor
from .registry import Lower, Site, lowering, with_inputs
from .remapping import Remap, Rule
from .sampler import Sampler, coordinate

Apply = Callable[[Recorder, Tensor, dict[int, Stretch]], Tensor]
_UNUSED = Stretch(extent=1, outputs=1, line=Line(), rounding="", pitch=1.0, reach=0)
_MAX_AXES = 3


def _nearest(site: Site, how: Resizing) -> Apply:
    remap, filling = Remap(site), narrowed(np.array(how.extrapolation_value), site.dtype)
    name = "nearest inside" if how.crops else "nearest"

    def apply(plan: Recorder, x: Tensor, stretches: dict[int, Stretch]) -> Tensor:
        rules = {
            axis: Rule(each.outputs, name, 0, each.line, ROUNDINGS[each.rounding]) for axis, each in stretches.items()
        }
        return remap(plan, x, rules, plan.literal(filling))

    return apply


def _filtered(site: Site, how: Resizing) -> Apply:
    sample = Sampler(site, "resize.cu")
    plain = how.mode == "linear" and not (how.antialias or how.crops)  # where exclude_outside changes nothing

    def one_pass(plan: Recorder, x: Tensor, stretches: dict[int, Stretch]) -> Tensor:
        axes = [*stretches, None, None][:_MAX_AXES]
        used = [(_UNUSED, 0) if axis is None else (stretches[axis], x.strides[axis]) for axis in axes]
        problem = words(
            *chain(*((each.extent, stride, each.reach) for each, stride in used)),
            how.mode == "cubic",
            how.exclude_outside,
            how.crops,
        ) + sample.reals(
            *chain(*(each.line for each, _ in used)),
            *(each.pitch for each, _ in used),
            how.cubic_coeff_a,
            how.extrapolation_value,
            0,
        )
        kernel, count = ("bilinear", 2) if plain and len(stretches) == 2 else ("filter", _MAX_AXES)
        finds = [coordinate(axis, x.ndim) for axis in axes[:count]]
        return sample(plan, kernel, x, resized(x.shape, stretches), stretches, finds, problem)

    def apply(plan: Recorder, x: Tensor, stretches: dict[int, Stretch]) -> Tensor:
        for together in how.passes(stretches):
            x = one_pass(plan, x, together)
        return x

    return apply


def _resize(site: Site, how: Resizing) -> Lower:
    apply = (_nearest if how.mode == "nearest" else _filtered)(site, how)

    def lower(
        plan: Recorder, x: Tensor, roi: Array | None = None, scales: Reals | None = None, sizes: Ints | None = None
    ) -> Tensor:
        return apply(plan, x, how.stretches(x.shape, roi, scales, sizes, how.real(x.dtype)))

    return lower


@lowering("Resize", since=11, host=(1, 2, 3))
@attributes_of(Resizing._fields)
def resize(site: Site, **attributes: Any) -> Lower:
    return _resize(site, Resizing(**attributes))


@lowering("Resize", since=10, host=(1,))
@lowering("Upsample", since=9, host=(1,))
def upsample(site: Site, *, mode: str = "nearest") -> Lower:
    lower = _resize(site, Resizing.early(mode))
    return lambda plan, x, scales: lower(plan, x, None, scales)


@lowering("Upsample", since=7)
def upsample_by_attribute(site: Site, *, scales: Sequence[float], mode: str = "nearest") -> Lower:
    return with_inputs(upsample(site, mode=mode), scales)
