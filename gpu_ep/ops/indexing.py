"""The Gather family, and Trilu."""

from __future__ import annotations

from math import gcd, prod

import numpy as np

from cpu_ep.dtypes import INT64, Shape
from cpu_ep.shapes.axes import OUT_OF_RANGE, check_gather_elements, gathered_nd, normal_axis

from ..kernels import Module
from ..lowering.recorder import Recorder
from ..lowering.strides import MAX_COORDINATES, collapse, count, encode, pieces, words
from ..lowering.tensor import Tensor
from .formula import Formula
from .map_generator import Map, positions
from .registry import Lower, Site, lowering


def pass_indices(indices: Tensor) -> tuple[Tensor | int, int]:
    """The two arguments of `read_index` in kernels/fault.cuh."""
    start = indices.first_count
    return (indices, indices.dtype.itemsize) if start is None else (start, 0)


def pass_indexed(indices: Tensor, extents: Shape) -> tuple[Tensor | int, bytes]:
    """The pointer or what stands in for it, and the Indexed of kernels/indexed.cuh."""
    if len(extents) > MAX_COORDINATES:
        raise ValueError(f"at most {MAX_COORDINATES} axes can be indexed at once")
    passed, index_bytes = pass_indices(indices)
    return passed, words(index_bytes, len(extents), *extents).ljust(8 * (2 + MAX_COORDINATES), b"\0")


def gather_slices(
    plan: Recorder, module: Module, data: Tensor, indices: Tensor, axes: range, shape: Shape, batched: bool
) -> Tensor:
    """Picks slices along `axes`. If `batched`, each position before those axes has indices of its own."""
    y = plan.empty(shape, data.dtype)
    if not y.size:
        return y
    data, indices = plan.dense(data), plan.dense(indices)
    outer, extents = prod(data.shape[: axes.start]), data.shape[axes.start : axes.stop]
    slice_bytes = prod(data.shape[axes.stop :]) * data.dtype.itemsize
    unit = gcd(data.alignment, slice_bytes)
    units, total = slice_bytes // unit, y.nbytes // unit
    indices_per_outer = indices.size // outer if batched else 0
    sizes = words(total, total // (outer * units), units, prod(extents) * units, indices_per_outer)
    passed, indexed = pass_indexed(indices, extents)
    operands = (y, data, passed, sizes + indexed, *plan.check(OUT_OF_RANGE))
    plan.launch_threads(module, f"gather_{unit}", operands, total)
    return y


@lowering("Gather", since=1)
def gather(site: Site, *, axis: int = 0) -> Lower:
    module = site.module("gather.cu")

    def lower(plan: Recorder, data: Tensor, indices: Tensor) -> Tensor:
        along = normal_axis(axis, data.ndim)
        shape = data.shape[:along] + indices.shape + data.shape[along + 1 :]
        index, extent = indices.buffer.scalar, data.shape[along]
        if index is not None and indices.size == 1 and -extent <= index < extent:  # such as a sentence's first token
            return plan.reshape(data.take(along, range(index % extent, index % extent + 1)), shape)
        return gather_slices(plan, module, data, indices, range(along, along + 1), shape, batched=False)

    return lower


@lowering("GatherND", since=11)
def gather_nd(site: Site, *, batch_dims: int = 0) -> Lower:
    module = site.module("gather.cu")

    def lower(plan: Recorder, data: Tensor, indices: Tensor) -> Tensor:
        shape = gathered_nd(data.shape, indices.shape, batch_dims)
        axes = range(batch_dims, batch_dims + indices.shape[-1])
        return gather_slices(plan, module, data, indices, axes, shape, batched=True)

    return lower


@lowering("GatherElements", since=11)
def gather_elements(site: Site, *, axis: int = 0) -> Lower:
    module = site.module("gather_elements.cu", T=f"Unit<{site.dtype.itemsize}>")

    def lower(plan: Recorder, data: Tensor, indices: Tensor) -> Tensor:
        along = normal_axis(axis, data.ndim)
        check_gather_elements(data.shape, indices.shape, along)
        y = plan.empty(indices.shape, data.dtype)
        others = tuple(0 if each == along else stride for each, stride in enumerate(data.strides))
        rest = (indices.dtype.itemsize, data.shape[along], data.strides[along], *plan.check(OUT_OF_RANGE))
        for axes, tensors in pieces(collapse(y.shape, y.strides, indices.strides, others), (y, indices, data)):
            plan.launch_threads(module, "gather_elements", (*tensors, encode(axes), *rest), count(axes))
        return y

    return lower


@lowering("Trilu", since=14)
def triangle(site: Site, *, upper: int = 1) -> Lower:
    formula = Formula(f"x2 - x1 {'>=' if upper else '<='} x3 ? x0 : 0")
    apply = Map.of(site, formula, [site.dtype, INT64, INT64, INT64], site.dtype)

    def lower(plan: Recorder, x: Tensor, k: Tensor | None = None) -> Tensor:
        *_, rows, columns = x.shape
        if k and k.size != 1:
            raise ValueError("k must be a scalar")
        first = k.view(()) if k else plan.literal(np.array(0))
        return apply(plan, x, positions(plan, (rows, 1)), positions(plan, (columns,)), first)

    return lower
