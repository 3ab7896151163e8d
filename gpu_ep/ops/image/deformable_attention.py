"""Deformable attention in one launch. partitioner/fusion/deformable_attention.py explains the axes' names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Self

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import FLOATS, Array, Shape
from cpu_ep.registry import Operator
from cpu_ep.shapes import sampling as rules
from cpu_ep.shapes.axes import Span, broadcast, concatenated, reduced_axes, reshaped, same_shape
from cpu_ep.shapes.size import ceil_div, gcd
from cpu_ep.traits import HALF_SAFE
from cpu_ep.type_rules import Typed
from partitioner.fusion.deformable_attention import MAX_LEVELS

from ...device.module import Module
from ...lowering.formula import Formula
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.steps import by_lanes
from ...lowering.strides import BLOCK
from ...lowering.structs import Padded, struct
from ...lowering.tensor import Tensor
from ..common.rows import lanes_of
from ..common.windows import channels_last
from ..elementwise.map_generator import Map
from ..reduce.reduce_generator import Reduce
from .heads import by_head, count_heads
from .sampling import grid_sample

_FILE = "deformable_attention.cu"
_SHARING = 4  # threads that share a query's points


@struct(_FILE)
class _Strides:
    batch: int
    head: int
    channel: int
    query: int
    point: int

    @classmethod
    def of(cls, x: Tensor) -> Self:
        batch, head, channel, query, point = x.strides
        return cls(batch=batch, head=head, channel=channel, query=query, point=point)


@struct(_FILE)
class _Level:
    image: Tensor
    grid: Tensor
    weights: Tensor
    in_image: _Strides
    in_grid: _Strides
    in_weights: _Strides
    height: int
    width: int
    points: int

    @classmethod
    def of(cls, image: Tensor, grid: Tensor, weights: Tensor) -> Self:
        return cls(
            image=image, grid=grid, weights=weights,
            in_image=_Strides.of(image), in_grid=_Strides.of(grid), in_weights=_Strides.of(weights),
            height=image.shape[3], width=image.shape[4], points=grid.shape[4],
        )  # fmt: skip


@struct(_FILE)
class _Problem:
    vectors: int
    queries: int
    heads: int
    channels: int
    padding: int
    aligned: int
    count: int
    levels: Padded


def _result_type(weights: ir.Value, target: ir.Value | None, image: ir.Value, *others: ir.Value) -> Typed:
    return image.dtype, None


@lowering(
    "DeformableAttention",
    since=1,
    domain=OWN,
    dtypes=FLOATS,
    host=(1,),
    operator=Operator(traits=HALF_SAFE, data=slice(2, None, 2), infer=_result_type),
)
def deformable_attention(
    node: NodeInfo,
    *,
    order: str,
    axes: Sequence[int],
    keepdims: bool,
    allowzero: int,
    nhwc: bool,
    padding_mode: str,
    align_corners: int,
) -> Lower:
    """The inputs are the weights, maybe a new shape for the joined samples, and each level's image and grid."""
    of_level = replace(node, input_types=node.input_types[2:])
    real, grid_type = of_level.present_types[:2]
    module = node.module(_FILE, T=real, G=grid_type, W=node.dtype)
    sampling = rules.PADDINGS.index(padding_mode), align_corners
    sample = grid_sample(of_level, align_corners=align_corners, mode="linear", padding_mode=padding_mode)
    multiply, add_up = Map.of(node, Formula("x0 * x1"), [real, node.dtype], real), Reduce(of_level, "Sum")
    along = order.index("l" if "l" in order else "p")

    def lower(recorder: Recorder, weights: Tensor, target: Array | None, *inputs: Tensor) -> Tensor:
        images, grids = [x.unpermute(channels_last(x.ndim)) if nhwc else x for x in inputs[::2]], inputs[1::2]
        shapes = [_ordered(rules.grid_sampled(x.shape, grid.shape), order) for x, grid in zip(images, grids)]
        joined = concatenated(shapes, along)
        seen = joined if target is None else reshaped(joined, target, allowzero)
        whole = broadcast(seen, weights.shape)
        summed, parts = reduced_axes(len(whole), axes, 0), _spans(shapes, along)

        if all(map(prod, shapes)) and same_shape(whole, seen) and _are_points(order, joined, seen, summed):
            weights = recorder.reshape(weights.broadcast_to(seen), joined)
            by_level = [_unordered(weights.take(along, part), order) for part in parts]
            y = _attend(recorder, module, images, grids, by_level, *sampling)
            kept = [
                1 if axis in summed else extent for axis, extent in enumerate(seen) if keepdims or axis not in summed
            ]
            return recorder.reshape(y.permute(["ncq".index(name) for name in order if name in "ncq"]), tuple(kept))

        # These shapes make it no sum over the points, so it takes the graph's own steps.
        samples = recorder.empty(joined, real)
        for x, grid, part in zip(images, grids, parts):
            if part.length:
                level = sample(recorder, x, grid)
                assert isinstance(level, Tensor)
                recorder.copy(_unordered(samples.take(along, part), order), level)
        return add_up(recorder, multiply(recorder, samples.view(seen), weights), summed, keepdims)

    return lower


def _ordered(shape: Shape, order: str) -> Shape:
    if len(shape) != 4:
        raise ValueError(f"expected samples of 4 axes, not of shape {list(shape)}")
    return tuple((*shape, 1)["ncqpl".index(name)] for name in order)


def _unordered(x: Tensor, order: str) -> Tensor:
    """One level's part, with the axes of a GridSample's result."""
    return x.permute([order.index(name) for name in "ncqp"])


def _spans(shapes: Sequence[Shape], along: int) -> list[Span]:
    return [Span(sum(each[along] for each in shapes[:index]), shape[along]) for index, shape in enumerate(shapes)]


def _are_points(order: str, joined: Shape, seen: Shape, summed: list[int]) -> bool:
    """Whether those axes of the reshaped samples hold the levels and points, and nothing else."""
    points = [axis for axis, name in enumerate(order) if name in "lp"]
    if summed == points and same_shape(joined, seen):
        return True
    if any(each[-1] - each[0] >= len(each) for each in (points, summed)):
        return False
    before = prod(joined[: points[0]]) == prod(seen[: summed[0]])
    return before and prod(joined[points[-1] + 1 :]) == prod(seen[summed[-1] + 1 :])


def _attend(
    recorder: Recorder,
    module: Module,
    images: Sequence[Tensor],
    grids: Sequence[Tensor],
    weights: Sequence[Tensor],
    padding: int,
    aligned: int,
) -> Tensor:
    """The result is [batch * heads, channels, queries], and lies in memory as the next matmul wants it."""
    merged, channels, queries, _ = weights[0].shape
    heads = count_heads([*images, *grids, *weights], merged)
    operands = zip(images, [grid.permute((0, 3, 1, 2)) for grid in grids], weights)
    levels = [_Level.of(*(by_head(x, heads) for x in each)) for each in operands]

    lanes = gcd(*(_lanes(level.image, level.weights) for level in levels))
    y = recorder.empty((merged // heads, queries, heads * channels), images[0].dtype)
    problem = _Problem(
        vectors=y.size // lanes, queries=queries, heads=heads, channels=channels, padding=padding, aligned=aligned,
        count=len(levels), levels=Padded(levels, MAX_LEVELS),
    )  # fmt: skip
    block = BLOCK // _SHARING, _SHARING
    kernel = by_lanes("deformable_attention", lanes)
    recorder.launch(module, kernel, (y, problem), (ceil_div(problem.vectors, block[0]),), block)
    return recorder.reshape(y.permute((0, 2, 1)), (merged, channels, queries))


def _lanes(image: Tensor, weights: Tensor) -> int:
    if image.strides[2] != 1 or weights.strides[2]:
        return 1
    return lanes_of(image, gcd(image.shape[2], *image.strides[:2], *image.strides[3:]))
