"""Launch geometry for the kernels built on kernels/rows.cuh."""

from __future__ import annotations

from typing import NamedTuple

from ..lowering.strides import BLOCK, ceil_div, power_of_two_above
from ..lowering.tensor import PACK_BYTES, Tensor

WARP, MAX_ROW_THREADS = 32, 512
BLOCKS_TO_FILL_A_CARD = 512
_PACKS_PER_THREAD = 4  # what a thread keeps in registers
_SMALLEST_BLOCK = 128


class RowGeometry(NamedTuple):
    variant: str
    blocks: int
    block: tuple[int, int]


def lanes_of(x: Tensor, width: int) -> int:
    """How many elements of a row a thread can load at once. x is dense."""
    lanes = PACK_BYTES // x.dtype.itemsize
    return lanes if width % lanes == 0 and x.alignment == PACK_BYTES else 1


def row_geometry(rows: int, width: int, lanes: int = 1) -> RowGeometry:
    threads = min(power_of_two_above(ceil_div(width // lanes, _PACKS_PER_THREAD)), MAX_ROW_THREADS)
    rows_per_block = _SMALLEST_BLOCK // threads if threads <= WARP else 1
    return RowGeometry("packed" if lanes > 1 else "scalar", ceil_div(rows, rows_per_block), (threads, rows_per_block))


def warp_geometry(warps: int) -> tuple[tuple[int], tuple[int, int]]:
    """The grid and the block that give a warp to each row."""
    return (ceil_div(warps, BLOCK // WARP),), (WARP, BLOCK // WARP)
