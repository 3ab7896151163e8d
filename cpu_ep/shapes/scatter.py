"""The rules of the Scatter family and ReverseSequence."""

from collections.abc import Sequence

from ..dtypes import NUMBERS, Array, DType, Shape
from .axes import OUT_OF_RANGE, Span, check_gather_elements, ints, normal_axis, slice_ranges
from .size import largest

REDUCTIONS = ("add", "mul", "max", "min", "mean")
BOUNDS_PER_AXIS, MOST_ASSIGNED_AXES = 4, 8  # of Assign
BOUNDS = tuple(range(2, 2 + BOUNDS_PER_AXIS * MOST_ASSIGNED_AXES))  # its inputs that hold them
BAD_START = "the update does not fit at write index {value} in a cache of {limit} steps"
BAD_LENGTH = "a sequence has length {value}; expected 0 to {limit}"


def check_reduction(reduction: str, dtype: DType) -> None:
    if reduction != "none" and reduction not in REDUCTIONS:
        raise ValueError(f"the reduction is '{reduction}'; expected none, {', '.join(REDUCTIONS)}")
    if reduction == "mean" and dtype not in NUMBERS:
        raise ValueError("only numbers have a mean")


def check_scatter_nd(data: Shape, indices: Shape, updates: Shape) -> Shape:
    """Returns the sizes of the indexed axes."""
    if not indices or indices[-1] > len(data) or updates != indices[:-1] + data[indices[-1] :]:
        raise ValueError(
            f"indices of shape {list(indices)} and updates of shape {list(updates)} do not fit data of shape "
            f"{list(data)}"
        )
    return data[: indices[-1]]


def assigned(data: Shape, updates: Shape, bounds: Sequence[Array | None]) -> list[Span]:
    """The indices that Assign writes along each axis of the data.

    Each of the first axes has four bounds, for `arange(limit)[start:end:step]`. Without a limit, it has the one index
    `start`, which may count from the end.
    """
    spans = [_span(*bounds[at : at + BOUNDS_PER_AXIS]) for at in range(0, len(bounds), BOUNDS_PER_AXIS)]
    check_scatter_nd(data, (*[span.length for span in spans], len(spans)), updates)
    if 0 in updates:
        return [Span(0, 0) for _ in data]
    for span, extent in zip(spans, data):
        for index in (span.start, span.start + (span.length - 1) * span.step):
            if not -extent <= index < extent:
                raise ValueError(OUT_OF_RANGE.format(value=index, limit=extent))
    spans = [Span(span.start + extent, 1) if span.start < 0 else span for span, extent in zip(spans, data)]
    return [*spans, *[Span(0, extent) for extent in data[len(spans) :]]]


def _span(limit: Array | None, start: Array | None, end: Array | None, step: Array | None) -> Span:
    if limit is None:
        assert start is not None
        return Span(start.item(), 1)
    length = largest(ints(limit)[0], 0)
    return Span(0, length) if start is None or end is None else slice_ranges((length,), start, end, None, step)[0]


def check_scatter_elements(data: Shape, indices: Shape, updates: Shape, axis: int) -> None:
    check_gather_elements(data, indices, axis)
    if updates != indices:
        raise ValueError(f"the updates have shape {list(updates)}; expected that of the indices, {list(indices)}")


def cache_axis(past: Shape, update: Shape, starts: Shape | None, axis: int, mode: str) -> int:
    along = normal_axis(axis, len(past))
    if mode not in ("linear", "circular"):
        raise ValueError(f"the mode is '{mode}'; expected linear or circular")
    if along == 0:
        raise ValueError("the sequence axis cannot be the first, which holds the samples")
    if len(update) != len(past) or any(
        new > old if each == along else new != old for each, (new, old) in enumerate(zip(update, past))
    ):
        raise ValueError(f"an update of shape {list(update)} does not fit a cache of shape {list(past)}")
    if starts is not None and starts != past[:1]:
        raise ValueError(f"the write indices have shape {list(starts)}; expected [{past[0]}]")
    return along


def check_reversal(x: Shape, lengths: Shape, batch_axis: int, time_axis: int) -> None:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError("of batch_axis and time_axis, one must be 0 and the other 1")
    if len(x) < 2 or lengths != (x[batch_axis],):
        raise ValueError(f"lengths of shape {list(lengths)} do not fit an input of shape {list(x)}")
