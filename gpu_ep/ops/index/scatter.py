"""The Scatter family, and ReverseSequence."""

from collections.abc import Sequence
from math import isqrt, prod

import numpy as np

from cpu_ep.domains import OWN
from cpu_ep.dtypes import INT64, Shape
from cpu_ep.registry import Operator
from cpu_ep.shapes.axes import OUT_OF_RANGE, normal_axis
from cpu_ep.shapes.scatter import (
    BAD_LENGTH,
    BAD_START,
    REDUCTIONS,
    cache_axis,
    check_reduction,
    check_reversal,
    check_scatter_elements,
    check_scatter_nd,
)
from cpu_ep.shapes.size import derived, gcd, largest
from cpu_ep.type_rules import same_as_input

from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.steps import by_unit
from ...lowering.strides import Axis, Layout, collapse, count, pieces
from ...lowering.structs import struct
from ...lowering.tensor import BYTE, Tensor, dense_strides
from ..reduce.reduce_generator import STATE_BYTES
from .indexing import pass_indexed
from .sorting import Sorter

_WINNER = np.dtype(np.uint32)
_SHORTEST_CHUNK = 64
_isqrt = derived(isqrt)


@struct("scatter_reduce.cu")
class _Problem:
    picks: int
    slice: int
    chunk: int
    reduction: int


@struct("steps.cu")
class _Cache:
    count: int
    between: int
    steps: int
    slice: int
    updated: int
    circular: int


@struct("steps.cu")
class _Sequences:
    count: int
    inner: int
    slice: int
    steps: int
    time_first: int


class _Scatter:
    """Sees the data as slots, each a slice, and the updates as picks of one slot each."""

    def __init__(self, node: NodeInfo, reduction: str) -> None:
        self._reduction, self._module = reduction, node.module("scatter.cu")
        if reduction != "none":
            long_mean = reduction == "mean" and node.dtype in (INT64, np.dtype(np.uint64))
            code = f"constexpr bool LONG_MEAN = {int(long_mean)};\n"
            self._sort, self._reducing = Sorter(node), node.module("scatter_reduce.cu", code, T=node.dtype)

    def __call__(
        self,
        recorder: Recorder,
        data: Tensor,
        indices: Tensor,
        updates: Tensor,
        walk: Sequence[Axis],
        extents: Shape,
        slot_step: int = 1,
    ) -> Tensor:
        """`extents` are those of the indexed axes. `walk` and `slot_step` are as in scatter.cu."""
        check_reduction(self._reduction, data.dtype)
        if not updates.size:
            return data
        y, picks = recorder.empty(data.shape, data.dtype), count(walk)
        recorder.copy(y, data)
        updates = recorder.dense(updates).view((picks, updates.size // picks))
        targets = recorder.empty((picks,), INT64)
        contested = self._reduction == "none" and picks > 1
        winners = recorder.empty((y.size // updates.shape[1],), _WINNER) if contested else None
        check = recorder.check(OUT_OF_RANGE)
        for number, (axes, (part, slots)) in enumerate(pieces(walk, (indices, y))):
            found, steps = count(axes), (indices.strides[-1], slots.offset // y.dtype.itemsize, slot_step)
            operands = (targets.view((), (), number * found), winners, *pass_indexed(part, extents), Layout.of(axes))
            recorder.launch_threads(self._module, "find_targets", (*operands, *steps, *check), found)
        if self._reduction == "none":
            self._replace(recorder, y, updates, targets, winners)
        else:
            self._reduce(recorder, y, updates, targets)
        return y

    def _replace(self, recorder: Recorder, y: Tensor, updates: Tensor, targets: Tensor, winners: Tensor | None) -> None:
        if targets.size > np.iinfo(_WINNER).max:
            raise ValueError(f"{targets.size:,} updates are more than one launch can order")
        if winners:
            recorder.launch_threads(self._module, "claim_targets", (winners, targets, targets.size), targets.size)
        slice_bytes = updates.nbytes // targets.size
        unit = gcd(updates.alignment, slice_bytes)
        operands = (y, updates, targets, winners, updates.nbytes // unit, slice_bytes // unit)
        recorder.launch_threads(self._module, by_unit("scatter", unit), operands, updates.nbytes // unit)

    def _reduce(self, recorder: Recorder, y: Tensor, updates: Tensor, targets: Tensor) -> None:
        picks, width = updates.shape
        chunk = largest(_isqrt(picks), _SHORTEST_CHUNK)
        problem = _Problem(picks=picks, slice=width, chunk=chunk, reduction=REDUCTIONS.index(self._reduction))
        operands = (updates, *self._sort.sorted(recorder, targets), problem)
        sums = picks // chunk * width
        partials = recorder.empty((sums * STATE_BYTES,), BYTE) if picks >= 2 * chunk else None
        if partials:
            recorder.launch_threads(self._reducing, "combine_chunks", (partials, *operands), sums)
        recorder.launch_threads(self._reducing, "scatter_reduce", (y, partials, *operands), updates.size)


@lowering("ScatterND", since=11)
def scatter_nd(node: NodeInfo, *, reduction: str) -> Lower:
    scatter = _Scatter(node, reduction)

    def lower(recorder: Recorder, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        indexed = check_scatter_nd(data.shape, indices.shape, updates.shape)
        walk = collapse(indices.shape[:-1], indices.strides[:-1], (0,) * (indices.ndim - 1))
        return scatter(recorder, data, indices, updates, walk, indexed)

    return lower


@lowering("DistinctScatterND", since=1, domain=OWN, operator=Operator(infer=same_as_input))
def distinct_scatter_nd(node: NodeInfo) -> Lower:
    module = node.module("scatter.cu")

    def lower(recorder: Recorder, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        extents = check_scatter_nd(data.shape, indices.shape, updates.shape)
        if not updates.size:
            return data
        y, updates = recorder.empty(data.shape, data.dtype), recorder.dense(updates)
        recorder.copy(y, data)
        slice_bytes = prod(updates.shape[1:]) * updates.dtype.itemsize
        unit = gcd(updates.alignment, slice_bytes)
        sizes = (*indices.strides, updates.nbytes // unit, slice_bytes // unit)
        operands = (y, updates, *pass_indexed(indices, extents), *sizes, *recorder.check(OUT_OF_RANGE))
        recorder.launch_threads(module, by_unit("scatter_distinct", unit), operands, updates.nbytes // unit)
        return y

    return lower


@lowering("Scatter", since=9)
@lowering("ScatterElements", since=11)
def scatter_elements(node: NodeInfo, *, axis: int, reduction: str) -> Lower:
    scatter = _Scatter(node, reduction)

    def lower(recorder: Recorder, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        along, strides = normal_axis(axis, data.ndim), dense_strides(data.shape)
        check_scatter_elements(data.shape, indices.shape, updates.shape, along)
        walk = collapse(indices.shape, indices.strides, (*strides[:along], 0, *strides[along + 1 :]))
        return scatter(recorder, data, indices, updates, walk, (data.shape[along],), strides[along])

    return lower


@lowering("TensorScatter", since=24)
def tensor_scatter(node: NodeInfo, *, axis: int, mode: str) -> Lower:
    module = node.module("steps.cu")

    def lower(recorder: Recorder, past: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
        along = cache_axis(past.shape, update.shape, starts.shape if starts else None, axis, mode)
        y, past, update = recorder.empty(past.shape, past.dtype), recorder.dense(past), recorder.dense(update)
        slice_bytes = prod(y.shape[along + 1 :]) * y.dtype.itemsize
        unit = gcd(past.alignment, update.alignment, slice_bytes)
        sizes = _Cache(
            count=y.nbytes // unit,
            between=prod(y.shape[1:along]),
            steps=y.shape[along],
            slice=slice_bytes // unit,
            updated=update.shape[along],
            circular=mode == "circular",
        )
        operands = (y, past, update, starts and recorder.dense(starts), sizes)
        recorder.launch_threads(
            module, by_unit("update_cache", unit), (*operands, *recorder.check(BAD_START)), y.nbytes // unit
        )
        return y

    return lower


@lowering("ReverseSequence", since=10)
def reverse_sequence(node: NodeInfo, *, batch_axis: int, time_axis: int) -> Lower:
    module = node.module("steps.cu")

    def lower(recorder: Recorder, x: Tensor, lengths: Tensor) -> Tensor:
        check_reversal(x.shape, lengths.shape, batch_axis, time_axis)
        y, x = recorder.empty(x.shape, x.dtype), recorder.dense(x)
        slice_bytes = prod(y.shape[2:]) * y.dtype.itemsize
        unit = gcd(x.alignment, slice_bytes)
        sizes = _Sequences(
            count=y.nbytes // unit,
            inner=y.shape[1],
            slice=slice_bytes // unit,
            steps=y.shape[time_axis],
            time_first=time_axis == 0,
        )
        operands = (y, x, recorder.dense(lengths), sizes, *recorder.check(BAD_LENGTH))
        recorder.launch_threads(module, by_unit("reverse", unit), operands, y.nbytes // unit)
        return y

    return lower
