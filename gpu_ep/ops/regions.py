"""Pooling over regions of interest, in the input's memory order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

from cpu_ep.dtypes import FLOATS, Shape
from cpu_ep.shapes import sampling as rules

from ..plan.layout import words
from ..plan.recorder import Recorder
from ..plan.tensor import Tensor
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
def roi_align(
    site: Site,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Lower:
    half_pixel = coordinate_transformation_mode == "half_pixel"
    pool = _pool(site, "align", spatial_scale, sampling_ratio, half_pixel, mode == "max")

    def lower(plan: Recorder, x: Tensor, rois: Tensor, images: Tensor) -> Tensor:
        shape = rules.pooled_regions(x.shape, rois.shape, 4, (output_height, output_width))
        rules.check_alignment(rois.shape, images.shape, mode, coordinate_transformation_mode, sampling_ratio)
        return pool(plan, x, shape, rois, images)

    return lower


@lowering("RoiAlign", since=10, dtypes=FLOATS)
def roi_align_on_corners(
    site: Site,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Lower:
    return roi_align(
        site, coordinate_transformation_mode="output_half_pixel", mode=mode, output_height=output_height,
        output_width=output_width, sampling_ratio=sampling_ratio, spatial_scale=spatial_scale,
    )  # fmt: skip


@lowering("MaxRoiPool", since=1, dtypes=FLOATS)
def max_roi_pool(site: Site, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Lower:
    pool = _pool(site, "peak", spatial_scale)
    return lambda plan, x, rois: pool(plan, x, rules.pooled_regions(x.shape, rois.shape, 5, pooled_shape), rois, None)
