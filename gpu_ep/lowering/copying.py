"""Launches of kernels/copy.cu: copies between strided views, in the widest units that alignment allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd

from ..kernels import module
from .steps import Launch
from .strides import BLOCK, MAX_RANK, Axis, ceil_div, collapse, count, encode, pieces, words
from .tensor import BYTE, Buffer, Tensor

COPY = module("copy.cu")

_MAX_PARTS, _TILE, _MAX_PAYLOAD = 8, 32, 1024
_SHORTEST_TILED_SIDE = 8


def _widest_unit(axes: Sequence[Axis], to: Tensor, source: Tensor) -> int:
    itemsize = to.dtype.itemsize
    if axes[0][1:] != (1, 1):
        return itemsize
    outer_strides = [stride for axis in axes[1:] for stride in axis[1:]]
    return gcd(to.alignment, source.alignment, itemsize * gcd(axes[0][0], *outer_strides))


def _in_units(axes: Sequence[Axis], elements: int) -> Sequence[Axis]:
    if elements == 1:
        return axes
    outer = [(extent, to // elements, source // elements) for extent, to, source in axes[1:]]
    return [(axes[0][0] // elements, 1, 1), *outer]


def copy(to: Tensor, source: Tensor) -> Iterator[Launch]:
    """The two have one shape, and are not empty."""
    for axes, (target, origin) in pieces(collapse(to.shape, to.strides, source.strides), (to, source)):
        rows = next((axis for axis in axes[1:] if axis[2] == 1), None)
        if rows and axes[0][1] == 1 and axes[0][2] > 1 and min(rows[0], axes[0][0]) >= _SHORTEST_TILED_SIDE:
            yield _transpose(target, origin, axes, rows)
        else:
            unit = _widest_unit(axes, target, origin)
            walk = _in_units(axes, unit // to.dtype.itemsize)
            yield Launch(
                COPY, f"copy_{unit}", (target, origin, encode(walk)), (ceil_div(count(walk), BLOCK),), (BLOCK,)
            )


def _transpose(to: Tensor, source: Tensor, axes: Sequence[Axis], rows: Axis) -> Launch:
    columns, batch = axes[0], [axis for axis in axes[1:] if axis is not rows] or [(1, 0, 0)]
    operands = (to, source, words(rows[0], columns[0], rows[1], columns[2]), encode(batch))
    tiles = ceil_div(rows[0], _TILE) * ceil_div(columns[0], _TILE) * count(batch)
    return Launch(COPY, f"transpose_{to.dtype.itemsize}", operands, (tiles,), (_TILE, BLOCK // _TILE))


def copy_together(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[Launch]:
    """Like `copy` for each (to, source), in fewer launches."""
    parts = [part for to, x in pairs for part in pieces(collapse(to.shape, to.strides, x.strides), (to, x))]
    for start in range(0, len(parts), _MAX_PARTS):
        group = parts[start : start + _MAX_PARTS]
        unit = gcd(*(_widest_unit(axes, *ends) for axes, ends in group))
        walks = [_in_units(axes, unit // ends[0].dtype.itemsize) for axes, ends in group]
        unused = (None,) * (_MAX_PARTS - len(group))
        targets, sources = ((*(ends[side] for _, ends in group), *unused) for side in (0, 1))
        encoded = b"".join(map(encode, walks)).ljust(_MAX_PARTS * 8 * (2 + 3 * MAX_RANK), b"\0")
        grid = (ceil_div(max(map(count, walks)), BLOCK), len(group))
        yield Launch(COPY, f"concat_{unit}", (targets, sources, encoded), grid, (BLOCK,))


def write_argument(data: bytes, to: Buffer) -> Iterator[Launch]:
    """Puts host bytes on the device inside launches' arguments, which costs no transfer."""
    for start in range(0, len(data), _MAX_PAYLOAD):
        chunk = data[start : start + _MAX_PAYLOAD]
        operands = (Tensor(to, BYTE, (), (), start), len(chunk), chunk.ljust(_MAX_PAYLOAD, b"\0"))
        yield Launch(COPY, "write_argument", operands, (ceil_div(len(chunk), BLOCK),), (BLOCK,))
