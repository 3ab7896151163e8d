"""Pooling over regions of interest, in the input's memory order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from cpu_ep.dtypes import FLOATS, Shape
from cpu_ep.registry import attributes_of
from cpu_ep.shapes import sampling as rules

from ..lowering.recorder import Recorder
from ..lowering.strides import words
from ..lowering.tensor import Tensor
from .registry import Lower, Site, lowering
from .sampler import Sampler, coordinate

Pool = Callable[[Recorder, Tensor, Shape, Tensor, Tensor | None], Tensor]


def _pool(site: Site, kernel: str, scale: float, ratio: int = 0, half_pixel: bool = False, peak: bool = False) -> Pool:
    sample = Sampler(site, "regions.cu")

    def pool(plan: Recorder, x: Tensor, shape: Shape, rois: Tensor, images: Tensor | None) -> Tensor:
        (record, image_check), (_, size_check) = plan.check(rules.BAD_IMAGE), plan.check(rules.HUGE_REGION)
        sides = chain(*zip(x.shape[2:], x.strides[2:], shape[2:]))
        options = (image_check, size_check, ratio, rules.most_samples(x.shape), half_pixel, peak)
        problem = words(x.shape[0], x.strides[0], *sides, *options) + sample.reals(scale, 0)
        sampled, others = (0, 2, 3), [plan.dense(rois), record, images and plan.dense(images)]
        return sample(plan, kernel, x, shape, sampled, [coordinate(axis, 4) for axis in sampled], problem, others)

    return pool


@lowering("RoiAlign", since=16, dtypes=FLOATS)
@attributes_of(rules.Alignment._fields)
def roi_align(site: Site, **attributes: Any) -> Lower:
    how = rules.Alignment(**attributes)
    pool = _pool(site, "align", how.spatial_scale, how.sampling_ratio, how.half_pixel, how.mode == "max")
    return lambda plan, x, rois, images: pool(plan, x, how.pooled(x.shape, rois.shape, images.shape), rois, images)


@lowering("RoiAlign", since=10, dtypes=FLOATS)
@attributes_of(rules.EARLY_ALIGNMENT)
def roi_align_on_corners(site: Site, **attributes: Any) -> Lower:
    return roi_align(site, coordinate_transformation_mode="output_half_pixel", **attributes)


@lowering("MaxRoiPool", since=1, dtypes=FLOATS)
def max_roi_pool(site: Site, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Lower:
    pool = _pool(site, "peak", spatial_scale)
    return lambda plan, x, rois: pool(plan, x, rules.pooled_regions(x.shape, rois.shape, 5, pooled_shape), rois, None)
