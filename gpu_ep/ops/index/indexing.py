"""The Gather family, and Trilu."""

from math import prod

import numpy as np

from cpu_ep.dtypes import INT64, Shape
from cpu_ep.shapes.axes import OUT_OF_RANGE, Span, check_gather_elements, gathered_nd, normal_axis
from cpu_ep.shapes.size import gcd

from ...device.module import Module
from ...lowering.formula import Formula
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.steps import by_unit
from ...lowering.strides import MAX_COORDINATES, Layout, collapse, count, pieces
from ...lowering.structs import Padded, struct
from ...lowering.tensor import Tensor
from ..elementwise.map_generator import Map, positions


@struct("indexed.cuh")
class Indexed:
    index_bytes: int
    depth: int
    extents: Padded


@struct("gather.cu")
class _Picks:
    count: int
    picks: int
    slice: int
    outer_stride: int
    indices_per_outer: int
    indices_per_pick: int
    index_step: int
    indexed: Indexed


def pass_indices(indices: Tensor) -> tuple[Tensor | int, int]:
    """The two arguments of `read_index` in fault.cuh."""
    start = indices.first_count
    return (indices, indices.dtype.itemsize) if start is None else (start, 0)


def pass_indexed(indices: Tensor, extents: Shape) -> tuple[Tensor | int, Indexed]:
    """The pointer or what stands in for it, and how to read the indices."""
    if len(extents) > MAX_COORDINATES:
        raise ValueError(f"at most {MAX_COORDINATES} axes can be indexed at once")
    passed, index_bytes = pass_indices(indices)
    return passed, Indexed(index_bytes=index_bytes, depth=len(extents), extents=Padded(extents, MAX_COORDINATES))


def gather_slices(
    recorder: Recorder, module: Module, data: Tensor, indices: Tensor, axes: range, shape: Shape, batched: bool
) -> Tensor:
    """Picks slices along `axes`. If `batched`, each position before those axes has indices of its own."""
    y = recorder.empty(shape, data.dtype)
    if not y.size:
        return y
    data, outer, extents = recorder.dense(data), prod(data.shape[: axes.start]), data.shape[axes.start : axes.stop]
    lists = outer if batched else 1
    indices = recorder.reshape(indices, (lists, indices.size // (lists * len(axes)), len(axes)))
    slice_bytes = prod(data.shape[axes.stop :]) * data.dtype.itemsize
    unit = gcd(data.alignment, slice_bytes)
    units, total = slice_bytes // unit, y.nbytes // unit
    passed, indexed = pass_indexed(indices, extents)
    picks = _Picks(
        count=total,
        picks=total // (outer * units),
        slice=units,
        outer_stride=prod(extents) * units,
        indices_per_outer=indices.strides[0] if batched else 0,
        indices_per_pick=indices.strides[1],
        index_step=indices.strides[2],
        indexed=indexed,
    )
    recorder.launch_threads(
        module, by_unit("gather", unit), (y, data, passed, picks, *recorder.check(OUT_OF_RANGE)), total
    )
    return y


@lowering("Gather", since=1)
def gather(node: NodeInfo, *, axis: int) -> Lower:
    module = node.module("gather.cu")

    def lower(recorder: Recorder, data: Tensor, indices: Tensor) -> Tensor:
        along = normal_axis(axis, data.ndim)
        shape = data.shape[:along] + indices.shape + data.shape[along + 1 :]
        index, extent = indices.buffer.scalar, data.shape[along]
        if index is not None and indices.size == 1 and -extent <= index < extent:  # such as a sentence's first token
            return recorder.reshape(data.take(along, Span(index + extent if index < 0 else index, 1)), shape)
        return gather_slices(recorder, module, data, indices, range(along, along + 1), shape, batched=False)

    return lower


@lowering("GatherND", since=11)
def gather_nd(node: NodeInfo, *, batch_dims: int) -> Lower:
    module = node.module("gather.cu")

    def lower(recorder: Recorder, data: Tensor, indices: Tensor) -> Tensor:
        shape = gathered_nd(data.shape, indices.shape, batch_dims)
        axes = range(batch_dims, batch_dims + indices.shape[-1])
        return gather_slices(recorder, module, data, indices, axes, shape, batched=True)

    return lower


@lowering("GatherElements", since=11)
def gather_elements(node: NodeInfo, *, axis: int) -> Lower:
    module = node.module("gather_elements.cu", T=f"Unit<{node.dtype.itemsize}>")

    def lower(recorder: Recorder, data: Tensor, indices: Tensor) -> Tensor:
        along = normal_axis(axis, data.ndim)
        check_gather_elements(data.shape, indices.shape, along)
        y = recorder.empty(indices.shape, data.dtype)
        others = tuple(0 if each == along else stride for each, stride in enumerate(data.strides))
        rest = (indices.dtype.itemsize, data.shape[along], data.strides[along], *recorder.check(OUT_OF_RANGE))
        for axes, tensors in pieces(collapse(y.shape, y.strides, indices.strides, others), (y, indices, data)):
            recorder.launch_threads(module, "gather_elements", (*tensors, Layout.of(axes), *rest), count(axes))
        return y

    return lower


@lowering("Trilu", since=14)
def triangle(node: NodeInfo, *, upper: int) -> Lower:
    formula = Formula(f"x2 - x1 {'>=' if upper else '<='} x3 ? x0 : 0")
    apply = Map.of(node, formula, [node.dtype, INT64, INT64, INT64], node.dtype)

    def lower(recorder: Recorder, x: Tensor, k: Tensor | None = None) -> Tensor:
        *_, rows, columns = x.shape
        if k and k.size != 1:
            raise ValueError("k must be a scalar")
        first = k.view(()) if k else recorder.literal(np.array(0))
        return apply(recorder, x, positions(recorder, (rows, 1)), positions(recorder, (columns,)), first)

    return lower
