"""The masks and biases of attention, as the kernel addresses them: plain ones, grids, and tables with their indices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from cpu_ep.dtypes import DType, Shape
from cpu_ep.shapes.axes import check_gather_elements
from partitioner.fusion.attention_masks import BY_GRID, BY_SCORE, TABLE
from partitioner.fusion.attention_scores import Reading

from ...lowering.recorder import Recorder
from ...lowering.registry import NodeInfo
from ...lowering.structs import struct
from ...lowering.tensor import Tensor
from ..index.indexing import gather_elements
from ..index.ranges import counter

LONGEST_STEP = 1 << 24  # within a tile, offsets have 32 bits
_FARTHEST_KEY = 1 << 31  # as have those of all a grid's keys


@struct("attention_scores.cuh")
class _Run:
    across: int
    jump: int


@struct("attention_scores.cuh")
class Grid:
    queries: _Run
    keys: _Run


NO_GRID = Grid(queries=_Run(across=1, jump=0), keys=_Run(across=1, jump=0))


def _turned(x: Tensor, reading: Reading) -> Tensor:
    return x.permute([*range(x.ndim - 2), -1, -2]) if reading.turned else x


class Tables:
    """Each method takes all the operands, and changes only the tables and their indices."""

    def __init__(self, node: NodeInfo, readings: Sequence[Reading], types: Sequence[DType]) -> None:
        self._readings = readings
        self._gathers = {
            n: gather_elements(replace(node, input_types=[*types[n : n + 2]]), axis=-1)
            for n, each in enumerate(readings)
            if each.kind == TABLE
        }
        self._counters = {n: counter(node, types[n + 1]) for n in self._gathers}

    def shapes(self, operands: Sequence[Tensor]) -> list[Shape]:
        """Those with which they meet the scores."""
        shapes = [x.shape for x in operands]
        for n in self._gathers:
            table, indices = operands[n : n + 2]
            check_gather_elements(table.shape, indices.shape, table.ndim - 1)
            shapes[n] = shapes[n + 1] = _turned(indices, self._readings[n]).shape
        return shapes

    def gathered(self, recorder: Recorder, operands: Sequence[Tensor]) -> list[Tensor]:
        """With what is picked in place of each table."""
        operands = list(operands)
        for n, gather in self._gathers.items():
            picked = cast(Tensor, gather(recorder, *operands[n : n + 2]))
            operands[n : n + 2] = [_turned(x, self._readings[n]) for x in (picked, operands[n + 1])]
        return operands

    def checked(self, recorder: Recorder, operands: Sequence[Tensor]) -> list[Tensor]:
        """The kernel checks no index. So from a table that may be too narrow, the elements are picked beforehand."""
        operands = list(operands)
        for n, gather in self._gathers.items():
            table, indices = operands[n : n + 2]
            if self._readings[n].highest >= table.shape[-1]:
                table = cast(Tensor, gather(recorder, table, indices))
                indices = self._counters[n](recorder, 0, indices.shape[-1] - 1).broadcast_to(indices.shape)
            operands[n : n + 2] = table.view(indices.shape[:-1] + table.shape[-1:], table.strides), indices
        return operands


def as_matrices(
    recorder: Recorder, operands: Sequence[Tensor], readings: Sequence[Reading], scores: Shape
) -> tuple[list[Tensor], list[Grid]]:
    """Each with the shape of the scores, and the strides from which the kernel works out its addresses."""
    matrices, grids = [], []
    for x, reading in zip(operands, readings):
        grid = NO_GRID
        if reading.kind == BY_GRID:
            x, grid = _as_grid(recorder, x, scores)
        elif reading.kind == TABLE:
            x = x if x.strides[-1] == 1 and abs(x.strides[-2]) <= LONGEST_STEP else recorder.dense(x)
            x = _turned(x.view((*x.shape[:-1], 1), x.strides), reading).broadcast_to(scores)
        else:
            x = _turned(x, reading).broadcast_to(scores)
            x = x if reading.kind != BY_SCORE or abs(x.strides[-1]) <= LONGEST_STEP else recorder.dense(x)
        matrices.append(x)
        grids.append(grid)
    return matrices, grids


def _as_grid(recorder: Recorder, x: Tensor, scores: Shape) -> tuple[Tensor, Grid]:
    if sum(extent * abs(stride) for extent, stride in zip(x.shape[-2:], x.strides[-2:])) >= _FARTHEST_KEY:
        x = recorder.dense(x)
    queries, keys = (
        _Run(across=x.shape[axis], jump=x.strides[axis - 1] - x.shape[axis] * x.strides[axis]) for axis in (-3, -1)
    )
    return x.view(scores, (*x.strides[:-4], x.strides[-3], x.strides[-1])), Grid(queries=queries, keys=keys)
