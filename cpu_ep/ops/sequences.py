"""Sequences and optionals."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..dtypes import Array
from ..registry import op
from ..shapes.axes import normal_axis, split_sizes
from ..values import Items


def _place(position: Array, length: int, last: int) -> int:
    at = int(position.item())
    if not -length <= at <= last:
        raise ValueError(f"position {at} is out of range for a sequence of length {length}")
    return at + length if at < 0 else at


@op("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> Items:
    return Items()


@op("SequenceConstruct", since=11)
def sequence_construct(*tensors: Array) -> Items:
    return Items(tensors)


@op("SequenceLength", since=11)
def sequence_length(items: Items) -> Array:
    return np.array(len(items), np.int64)


@op("SequenceAt", since=11, sizes=(1,))
def sequence_at(items: Items, position: Array) -> Any:
    return items[_place(position, len(items), len(items) - 1)]


@op("SequenceInsert", since=11, sizes=(2,))
def sequence_insert(items: Items, tensor: Array, position: Array | None = None) -> Items:
    result = Items(items)
    result.insert(len(items) if position is None else _place(position, len(items), len(items)), tensor)
    return result


@op("SequenceErase", since=11, sizes=(1,))
def sequence_erase(items: Items, position: Array | None = None) -> Items:
    result = Items(items)
    del result[_place(np.array(-1) if position is None else position, len(items), len(items) - 1)]
    return result


@op("SplitToSequence", since=11, sizes=(1,))
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    axis = normal_axis(axis, x.ndim)
    extent = x.shape[axis]
    if split is not None and split.ndim:
        return Items(np.split(x, np.cumsum(split_sizes(extent, split, split.size))[:-1], axis))
    if (step := 1 if split is None else int(split)) <= 0:
        raise ValueError(f"cannot split into parts of length {step}")
    parts = np.split(x, range(step, extent, step), axis) if extent else []
    return Items(parts if keepdims or split is not None else [part.squeeze(axis) for part in parts])


@op("ConcatFromSequence", since=11)
def concat_from_sequence(items: Items, *, axis: int, new_axis: int = 0) -> Array:
    if not items:
        raise ValueError("the sequence is empty")
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@op("Optional", since=15)
def optional(content: Any = None, *, type: object = None) -> Any:
    return content


@op("OptionalHasElement", since=15)
def optional_has_element(content: Any = None) -> Array:
    return np.array(content is not None)


@op("OptionalGetElement", since=15)
def optional_get_element(content: Any) -> Any:
    if content is None:
        raise ValueError("the optional is empty")
    return content
