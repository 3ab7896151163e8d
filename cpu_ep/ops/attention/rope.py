"""What comes between a decoder's projections and its attention: norms, rotations, and the update of the cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...domains import OWN
from ...dtypes import Array, widen
from ...registry import attributes_of, op
from ...shapes import rope as rules
from ...shapes.rope import Heads
from ...type_rules import Dim, Typed, broadcast_dims


def _heads_types(*inputs: ir.Value | None, angles: Sequence[str]) -> list[Typed]:
    tensors, _, _ = rules.read_heads(inputs, **dict.fromkeys(rules.ATTRIBUTES, angles))  # the others have no bearing
    return [_heads_type(each) for each in tensors]


def _heads_type(heads: Heads[Any]) -> Typed:
    dims = list[Dim](heads.x.shape or [None] * 4)
    if heads.past is not None:
        dims = [a if isinstance(a, int) else b for a, b in zip(dims, heads.past.shape or dims)]
        return heads.past.dtype, [*dims[:2], None, *dims[3:]]
    if heads.angles in (rules.ELEMENTS, rules.SHARED) and heads.cos and heads.sin:
        lead = broadcast_dims(dims[:3], *[None if x.shape is None else x.shape[:-1] for x in (heads.cos, heads.sin)])
        dims[:3] = lead or [None] * 3
    return heads.x.dtype, dims


@op("RopeAppend", since=1, domain=OWN, infer=_heads_types, sizes=(rules.TOTAL,))
@attributes_of(rules.ATTRIBUTES)
def rope_append(*inputs: Array | None, **attributes: Any) -> list[Array]:
    """Normalises, rotates and appends up to three tensors, each as far as it has inputs for that.

    With `last`, each sample's index of its last key, new rows follow that sample's own past and have their place as
    their position. A prompt that is padded on the right starts at 0. The present has `total` rows, or the past's.
    """
    tensors, last, given = rules.read_heads(inputs, **attributes)
    total = None if given is None else rules.total_length(given)
    queries = tensors[0].x.shape[2]
    first = None
    if last is not None:
        rules.check_lengths(last.shape, len(tensors[0].x))
        first = np.maximum(last.astype(np.int64) + 1 - queries, 0)
        if not any(each.past is not None for each in tensors):
            _require_lengths(last, total or 0)
    results = []
    for each in tensors:
        if first is not None and each.x.shape[2] not in (0, queries):
            raise ValueError(f"there are {each.x.shape[2]} new keys for {queries} queries")
        new = _rotated(each, first, is_prompt=total == queries)
        results.append(new if each.past is None else _appended(each.past, new, first, last, total))
    return results


def _require_lengths(last: Array, limit: int) -> None:
    lengths = last.astype(np.int64) + 1
    for bad in lengths[(lengths < 1) | (lengths > limit)][:1]:
        raise ValueError(rules.BAD_LENGTH.format(value=bad, limit=limit))


def _rotated(heads: Heads[Array], first: Array | None, is_prompt: bool) -> Array:
    shape, width = rules.fitted(heads)
    x = np.broadcast_to(widen(heads.x), shape)
    if heads.scale is not None:
        x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + x.dtype.type(heads.epsilon)) * widen(heads.scale)
    if heads.cos is None or heads.sin is None or not x.size:
        return x.astype(heads.x.dtype)
    cos, sin = widen(heads.cos), widen(heads.sin)
    if heads.angles == rules.TABLE:
        positions = _positions(heads.positions, first, shape[2], is_prompt)
        for bad in positions[(positions < 0) | (positions >= len(cos))][:1]:
            raise ValueError(rules.BAD_POSITION.format(value=bad, limit=len(cos)))
        cos, sin = cos[positions[:, None]], sin[positions[:, None]]
    sides = (
        (slice(0, width, 2), slice(1, width, 2)) if heads.interleaved else (slice(width // 2), slice(width // 2, width))
    )
    y = x.copy()
    for own, other, sign in ((*sides, -1), (*sides[::-1], 1)):
        c, s = (_per_element(each, width)[..., own] if heads.angles == rules.ELEMENTS else each for each in (cos, sin))
        y[..., own] = x[..., own] * c + sign * x[..., other] * s
    return y.astype(heads.x.dtype)


def _per_element(angles: Array, width: int) -> Array:
    return np.broadcast_to(angles, (*angles.shape[:-1], width))


def _positions(given: Array | None, first: Array | None, length: int, is_prompt: bool) -> Array:
    if given is None:
        assert first is not None
        return first[:, None] + np.arange(length)
    if given.ndim < 2 or is_prompt:  # in a first prompt, onnxruntime counts every sample on from the very first id
        return given.reshape(-1)[:1, None] + np.arange(length)
    return given


def _appended(past: Array, new: Array, first: Array | None, last: Array | None, total: int | None) -> Array:
    length, added = rules.present_length(past.shape, new.shape, total), new.shape[2]
    if first is None or last is None:
        return np.concatenate([past, new.astype(past.dtype)], axis=2)
    _require_lengths(last, min(length, past.shape[2] + added))
    if not added and length == past.shape[2]:
        return past
    present = np.zeros((*past.shape[:2], length, past.shape[3]), past.dtype)
    for sample, start in enumerate(first if added else last + 1):
        present[sample, :, :start] = past[sample, :, :start]
        present[sample, :, start : start + added] = new[sample]
    return present


def _slide_types(past_k: ir.Value, past_v: ir.Value, k: ir.Value, v: ir.Value, last: ir.Value) -> list[Typed]:
    presents = [_heads_type(Heads(x, past=past)) for x, past in ((k, past_k), (v, past_v))]
    return [*presents, *presents, (last.dtype, last.shape)]


@op("SlideCache", since=1, domain=OWN, infer=_slide_types)
def slide_cache(past_k: Array, past_v: Array, k: Array, v: Array, last: Array, *, window: int) -> list[Array]:
    """Updates caches that hold only the latest keys, from row 0 on, as GroupQueryAttention's `sliding_window_cache`.

    Gives the presents; then the keys and values to attend to, with each sample's last index in those.
    """
    rules.check_sliding(past_k.shape, past_v.shape, k.shape, v.shape, last.shape, window)
    capacity, added = past_k.shape[2], k.shape[2]
    lengths = last.astype(np.int64) + 1
    valid = np.minimum(lengths, added)
    before, after = (resident(each, capacity, window) for each in (lengths - valid, lengths))
    presents, staged = [], []
    for past, new in ((past_k, k), (past_v, v)):
        staged.append(both := _appended(past, new, before, before + added - 1, capacity + added) if added else past)
        presents.append(present := np.zeros_like(past))
        for sample, (end, kept) in enumerate(zip(before + valid, after)):
            present[sample, :, :kept] = both[sample, :, end - kept : end]
    if added <= 1:
        return [*presents, *presents, (after - 1).astype(last.dtype)]
    return [*presents, *staged, (before + valid - 1).astype(last.dtype)]


def resident(length: Array, capacity: int, window: int) -> Array:
    """How many of so many keys the cache holds. When it is full, it drops all but those that the next query sees."""
    step = capacity - window + 1
    return np.where(length <= capacity, length, length + step * ((capacity - length) // step))
