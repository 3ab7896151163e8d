"""Launches of copy.cu: copies between strided views, in the widest units that alignment allows."""

from collections.abc import Iterator, Sequence

import numpy as np

from cpu_ep.dtypes import INT64, Array
from cpu_ep.shapes.size import aligned, ceil_div, gcd, smallest
from cpu_ep.shapes.size_array import SizeArray

from ..device.module import module
from .steps import Launch, by_unit
from .strides import BLOCK, Axis, Layout, collapse, count, pieces
from .structs import Bits, Padded, struct, to_words
from .tensor import BYTE, Buffer, Tensor

COPY = module("copy.cu")

_MAX_PARTS, _TILE, _MAX_PAYLOAD = 8, 32, 1024
_SHORTEST_TILED_SIDE = 8


@struct("copy.cu")
class _Plane:
    rows: int
    columns: int
    to_row_stride: int
    from_column_stride: int


@struct("copy.cu")
class _Part:
    to: Tensor
    source: Tensor
    unit: int
    end: int
    walk: Layout


@struct("copy.cu")
class _Parts:
    part: Padded


@struct("copy.cu")
class _Payload:
    bytes: Padded


def _widest_unit(axes: Sequence[Axis], to: Tensor, source: Tensor) -> int:
    itemsize = to.dtype.itemsize
    if axes[0][1:] != (1, 1):
        return itemsize
    outer_strides = [stride for axis in axes[1:] for stride in axis[1:]]
    return gcd(to.alignment, source.alignment, itemsize * gcd(axes[0][0], *outer_strides))


def _in_units(axes: Sequence[Axis], elements: int) -> Sequence[Axis]:
    if axes[0][1:] != (1, 1):
        return axes
    outer = [(extent, to // elements, source // elements) for extent, to, source in axes[1:]]
    return [(axes[0][0] // elements, 1, 1), *outer]


def _tiled_rows(axes: Sequence[Axis]) -> Axis | None:
    """The axis along which the source is contiguous, if it is worth turning tiles."""
    rows = next((axis for axis in axes[1:] if axis[2] == 1), None)
    is_turned = rows and axes[0][1] == 1 and axes[0][2] > 1 and smallest(rows[0], axes[0][0]) >= _SHORTEST_TILED_SIDE
    return rows if is_turned else None


def is_transposition(to: Tensor, source: Tensor) -> bool:
    """Then a kernel that takes the elements in the source's order would scatter its writes."""
    return _tiled_rows(collapse(to.shape, to.strides, source.strides)) is not None


def copy(to: Tensor, source: Tensor) -> Iterator[Launch]:
    """The two have one shape, and are not empty."""
    return copy_together([(to, source)])


def copy_together(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[Launch]:
    """Like `copy` for each (to, source), in fewer launches and in any order."""
    parts = []
    for to, source in pairs:
        for axes, (target, origin) in pieces(collapse(to.shape, to.strides, source.strides), (to, source)):
            if rows := _tiled_rows(axes):
                yield _transpose(target, origin, axes, rows)
            else:
                unit = _widest_unit(axes, target, origin)
                parts.append((target, origin, unit, _in_units(axes, unit // to.dtype.itemsize)))
    for start in range(0, len(parts), _MAX_PARTS):
        yield _copy_parts(parts[start : start + _MAX_PARTS])


def _copy_parts(parts: Sequence[tuple[Tensor, Tensor, int, Sequence[Axis]]]) -> Launch:
    blocks, encoded = 0, []
    for to, source, unit, walk in parts:
        blocks += ceil_div(count(walk), BLOCK)
        encoded.append(_Part(to=to, source=source, unit=unit, end=blocks, walk=Layout.of(walk)))
    if len(parts) == 1:
        return Launch(COPY, by_unit("copy", unit), (to, source, Layout.of(walk)), (blocks,), (BLOCK,))
    return Launch(COPY, "copy_parts", (_Parts(part=Padded(encoded, _MAX_PARTS)),), (blocks,), (BLOCK,))


def _transpose(to: Tensor, source: Tensor, axes: Sequence[Axis], rows: Axis) -> Launch:
    columns, batch = axes[0], [axis for axis in axes[1:] if axis is not rows] or [(1, 0, 0)]
    plane = _Plane(rows=rows[0], columns=columns[0], to_row_stride=rows[1], from_column_stride=columns[2])
    operands = (to, source, plane, Layout.of(batch))
    tiles = ceil_div(rows[0], _TILE) * ceil_div(columns[0], _TILE) * count(batch)
    return Launch(COPY, f"transpose_{to.dtype.itemsize}", operands, (tiles,), (_TILE, BLOCK // _TILE))


def write_argument(array: Array, to: Buffer) -> Iterator[Launch]:
    """Puts a host value on the device inside launches' arguments, which costs no transfer."""
    nbytes = array.size * array.dtype.itemsize
    if isinstance(array, SizeArray):
        words = to_words([Bits(bits, array.dtype.itemsize) for bits in array.bits])
    else:
        words = np.frombuffer(array.tobytes().ljust(aligned(nbytes, 8), b"\0"), INT64).tolist()
    for start in range(0, nbytes, _MAX_PAYLOAD):
        length = min(nbytes - start, _MAX_PAYLOAD)
        payload = _Payload(bytes=Padded(words[start // 8 : (start + _MAX_PAYLOAD) // 8], _MAX_PAYLOAD // 8))
        operands = (Tensor(to, BYTE, (), (), start), length, payload)
        yield Launch(COPY, "write_argument", operands, (ceil_div(length, BLOCK),), (BLOCK,))
