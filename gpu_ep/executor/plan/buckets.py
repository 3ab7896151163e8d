"""Rounds a matmul's rows up to a bucket, so that one captured graph serves many lengths.

A library's nodes in a graph cannot be patched. Rows are independent, so those beyond the real ones hold garbage that
nothing reads. The bucket follows from the sizes alone, and so a result never depends on what ran before it.
"""

import enum

from cpu_ep.shapes.size import derived, largest, power_of_two_above, sizes_in, smallest

from ...device.protocol import Matmul, Matrix
from ...lowering.steps import LibraryCall, Step
from ...lowering.tensor import ABSOLUTE, ARENA, KEPT, Tensor

_LEAST_STEP, _LARGEST_STEP = 16, 128  # rows, from a tensor core's tile to a block's
_WIDEST_SPACING = 4  # of rows, in their lengths. Room for one more first token would be a whole sentence.
_MOST_WASTE = 1 << 27  # multiplications, which take a GPU about as long as a launch takes the host


def padded_rows(rows: int, row_work: int) -> int:
    """A power of two up to 16. Beyond, there are at least four buckets to each doubling."""
    affordable = power_of_two_above(_MOST_WASTE // row_work + 1) // 2
    return _rounded_up(rows, smallest(affordable, _LARGEST_STEP))


@derived
def _rounded_up(rows: int, largest_step: int) -> int:
    above = 1 << (rows - 1).bit_length()
    step = above if rows <= _LEAST_STEP else max(_LEAST_STEP, min(above // 8, largest_step))
    return -(-rows // step) * step


def to_pad(call: Step) -> list[tuple[Tensor, Matrix]]:
    """The operands that get extra rows, if they can. Only temporaries can, so it never touches a caller's memory."""
    if not isinstance(call, LibraryCall) or not isinstance(matmul := call.problem, Matmul) or matmul.batch != 1:
        return []
    y, a, _, c, _ = call.operands
    by_rows = [(x, matrix) for x, matrix in ((y, matmul.y), (a, matmul.a), (c, matmul.c)) if x and matrix]
    if any(x.buffer.region is not None or matrix.transposed for x, matrix in by_rows):
        return []
    if any(matrix.leading > _WIDEST_SPACING * x.shape[2] for x, matrix in by_rows):
        return []
    # Unless y's rows span its buffer, the extra ones would overwrite its neighbours.
    return by_rows if y and matmul.m * matmul.y.leading * y.dtype.itemsize == y.buffer.nbytes else []


def pad_rows(call: LibraryCall) -> bool:
    if not (by_rows := to_pad(call)) or not isinstance(matmul := call.problem, Matmul):
        return False
    rows = padded_rows(matmul.m, matmul.n * matmul.k)
    for x, matrix in by_rows:
        x.buffer.room = largest(x.buffer.room, _reach(x, matrix, rows))
    call.problem = matmul._replace(m=rows)
    return True


def _reach(x: Tensor, matrix: Matrix, rows: int) -> int:
    return x.offset + ((rows - 1) * matrix.leading + x.shape[2]) * x.dtype.itemsize


class Steadiness(enum.IntEnum):
    """For which other runs a step that was captured is still right."""

    SAME_ADDRESSES = enum.auto()  # a call on a value that lies outside the arena
    SAME_SIZES = enum.auto()
    SAME_BUCKET = enum.auto()


def steadiness(call: LibraryCall, is_padded: bool) -> Steadiness:
    if any(x.buffer.region not in (None, ABSOLUTE, ARENA, KEPT) for x in call.tensors):
        return Steadiness.SAME_ADDRESSES
    problem = call.problem._replace(m=0) if is_padded and isinstance(call.problem, Matmul) else call.problem
    offsets = [(x.offset, x.buffer.offset) for x in call.tensors]
    return Steadiness.SAME_SIZES if list(sizes_in((problem, offsets))) else Steadiness.SAME_BUCKET
