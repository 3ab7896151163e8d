"""Launch geometry for the kernels built on kernels/rows.cuh."""

from __future__ import annotations

from typing import NamedTuple

from ..plan.layout import blocks, power_of_two_above
from ..plan.tensor import PACK_BYTES, Tensor

WARP, MAX_ROW_THREADS = 32, 512
_PACKS_PER_THREAD = 4  # what a thread keeps in registers
_SMALLEST_BLOCK = 128


class RowGeometry(NamedTuple):
    variant: str
    blocks: int
    block: tuple[int, int]


def row_geometry(rows: int, width: int, *operands: Tensor | None) -> RowGeometry:
    """The operands are dense, and have rows of `width` elements. With none, rows are read an element at a time."""
    tensors = [each for each in operands if each is not None]
    lanes = PACK_BYTES // tensors[0].dtype.itemsize if tensors else 1
    packed = bool(tensors) and width % lanes == 0 and all(each.alignment == PACK_BYTES for each in tensors)
    threads = min(power_of_two_above(blocks(width // lanes if packed else width, _PACKS_PER_THREAD)), MAX_ROW_THREADS)
    rows_per_block = _SMALLEST_BLOCK // threads if threads <= WARP else 1
    return RowGeometry("packed" if packed else "scalar", blocks(rows, rows_per_block), (threads, rows_per_block))
