"""The Scatter family, and ReverseSequence."""

from math import prod

import numpy as np

from ...domains import OWN
from ...dtypes import FLOATS, Array, summable, widen
from ...registry import op
from ...shapes.axes import OUT_OF_RANGE, normal_axis
from ...shapes.scatter import (
    BAD_LENGTH,
    BAD_START,
    BOUNDS,
    assigned,
    cache_axis,
    check_reduction,
    check_reversal,
    check_scatter_elements,
    check_scatter_nd,
)
from ...type_rules import same_as_input

_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _require_within(values: Array, least: int, most: int, complaint: str, limit: int) -> None:
    if (bad := (values < least) | (values > most)).any():
        raise ValueError(complaint.format(value=values[bad].flat[0], limit=limit))


def _from_start(indices: Array, extent: int) -> Array:
    _require_within(indices, -extent, extent - 1, OUT_OF_RANGE, extent)
    return np.where(indices < 0, indices.astype(np.int64) + extent, indices)


def _scatter(data: Array, slots: Array, updates: Array, reduction: str) -> Array:
    """Each of the slots takes an equal share of the updates, and counts in steps of that size."""
    check_reduction(reduction, data.dtype)
    if not updates.size:
        return data
    slots, updates = slots.ravel(), updates.reshape(slots.size, -1)
    width = updates.shape[1]
    if reduction == "none":
        y = data.copy()
        y.reshape(-1, width)[slots] = updates  # NumPy assigns in order, so the last wins
        return y
    targets = (slots[:, None] * width + np.arange(width)).ravel()
    if reduction == "mean":
        return _mean(data.ravel(), targets, updates.ravel()).reshape(data.shape)
    y = widen(data).flatten()
    _COMBINE[reduction].at(y, targets, widen(updates).ravel())
    return y.reshape(data.shape).astype(data.dtype, copy=False)


def _mean(data: Array, targets: Array, updates: Array) -> Array:
    real, counts = data.dtype in FLOATS, np.bincount(targets, minlength=data.size) + 1
    both = np.concatenate([data, updates])
    totals, added = np.split(both.astype(np.float64) if real else summable(both, int(counts.max())), [data.size])
    np.add.at(totals, targets, added)
    return (totals / counts if real else totals // counts).astype(data.dtype)


@op("ScatterND", since=11)
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    slots = np.zeros(indices.shape[:-1], np.int64)
    for axis, extent in enumerate(check_scatter_nd(data.shape, indices.shape, updates.shape)):
        slots = slots * extent + _from_start(indices[..., axis], extent)
    return _scatter(data, slots, updates, reduction)


@op("Assign", since=1, domain=OWN, sizes=BOUNDS, infer=same_as_input)
def assign(data: Array, updates: Array, *bounds: Array | None) -> Array:
    """`data[a:b, i] = updates`. It stands for a ScatterND whose indices are a grid."""
    spans = assigned(data.shape, updates.shape, bounds)
    if not updates.size:
        return data
    y = data.copy()
    y[tuple(span.as_slice() for span in spans)] = updates
    return y


@op("Scatter", since=9)
@op("ScatterElements", since=11)
def scatter_elements(data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    axis = normal_axis(axis, data.ndim)
    check_scatter_elements(data.shape, indices.shape, updates.shape, axis)
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = _from_start(indices, data.shape[axis])
    slots = sum(along * prod(data.shape[each + 1 :]) for each, along in enumerate(coordinates))
    return _scatter(data, np.asarray(slots), updates, reduction)


@op("TensorScatter", since=24)
def tensor_scatter(
    past: Array, update: Array, starts: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    axis = cache_axis(past.shape, update.shape, None if starts is None else starts.shape, axis, mode)
    if not past.size:
        return past
    starts = np.zeros(len(past), np.int64) if starts is None else starts
    steps, updated = past.shape[axis], update.shape[axis]
    _require_within(starts, 0, steps - updated if mode == "linear" else np.iinfo(np.int64).max, BAD_START, steps)
    y, written = past.copy(), (starts[:, None] % steps + np.arange(updated)) % steps
    np.moveaxis(y, axis, 1)[np.arange(len(y))[:, None], written] = np.moveaxis(update, axis, 1)
    return y


@op("ReverseSequence", since=10)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    check_reversal(x.shape, lengths.shape, batch_axis, time_axis)
    _require_within(lengths, 0, x.shape[time_axis], BAD_LENGTH, x.shape[time_axis])
    steps, samples = np.ogrid[: x.shape[time_axis], : len(lengths)]
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    return x[sources, samples] if time_axis == 0 else x[samples.T, sources.T]
