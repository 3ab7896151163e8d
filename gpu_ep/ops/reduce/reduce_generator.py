"""The generator of reduction kernels (reduce.cu)."""

from collections.abc import Collection
from math import prod

from cpu_ep.shapes.size import ceil_div, power_of_two_above, smallest

from ...lowering.recorder import Recorder
from ...lowering.registry import NodeInfo
from ...lowering.steps import Variant, by_lanes
from ...lowering.strides import BLOCK
from ...lowering.tensor import BYTE, Tensor
from ..common.rows import WARP, parts_to_fill_a_card, row_geometry
from ..elementwise.readings import Reading
from .ends import Elements, Ends

_LEAST_WORK = 32  # elements for each thread, below which a second launch costs more than it saves
STATE_BYTES = 16  # of a reducer


class Reduce:
    """One reducer of reducers.cuh, from the node's input type to its output type."""

    def __init__(self, node: NodeInfo, reducer: str, ends: Ends | None = None) -> None:
        self._ends = ends = ends or Ends(node.dtype, node.result_type)
        code = f"{ends.code}#define REDUCER {reducer}\n"
        self._module = node.module("reduce.cu", code, T=ends.dtype, Out=ends.total)

    def __call__(self, recorder: Recorder, x: Tensor, axes: Collection[int], keepdims: bool) -> Tensor:
        return self.of(recorder, Reading(x), axes, keepdims)

    def of(self, recorder: Recorder, reading: Reading, axes: Collection[int], keepdims: bool) -> Tensor:
        order = _grouped(reading.tensor, axes)
        x = self._ends.elements(recorder, reading.seen_as(reading.tensor.permute(order)))
        places = [place for place, axis in enumerate(order) if axis in axes and x.shape[place] != 1]
        width, inner = prod(x.shape[place] for place in places), prod(x.shape[places[-1] + 1 :]) if places else 1

        shape = tuple(1 if axis in axes else extent for axis, extent in zip(order, x.shape))
        y = recorder.empty(shape, self._ends.result)
        if y.size:
            self._launch(recorder, y, x, width, inner)
        y = y.unpermute(order)
        return y if keepdims else recorder.reshape(y, tuple(n for axis, n in enumerate(y.shape) if axis not in axes))

    def _launch(self, recorder: Recorder, y: Tensor, x: Elements, width: int, inner: int) -> None:
        outputs, totals = y.size, self._ends.totals(recorder, y)
        if inner == 1:
            lanes = x.lanes(width)
            (grid,), block = row_geometry(outputs, width, lanes)
            kernel: str | Variant = by_lanes("reduce", lanes)
            sharing, sizes = block[0], [outputs, width]
        else:
            sharing = smallest(BLOCK // smallest(power_of_two_above(outputs), WARP), power_of_two_above(width))
            block = (BLOCK // sharing, sharing)
            kernel, grid, sizes = "reduce_columns", ceil_div(outputs, block[0]), [outputs, width, inner]
        parts = parts_to_fill_a_card(grid, width // (sharing * _LEAST_WORK))
        partials = recorder.empty((outputs * parts * STATE_BYTES,), BYTE) if parts > 1 else None
        recorder.launch(self._module, kernel, (totals, partials, x.operand, *sizes), (grid, parts), block)
        if partials is not None:
            operands = (totals, partials, outputs, parts, width)
            recorder.launch(self._module, "reduce_partials", operands, *row_geometry(outputs, parts))


def _grouped(x: Tensor, axes: Collection[int]) -> list[int]:
    """An order of x's axes in which the reduced ones are neighbours: that of its memory, if possible."""
    order = x.memory_order()
    places = [place for place, axis in enumerate(a for a in order if x.shape[a] != 1) if axis in axes]
    if not places or places[-1] - places[0] < len(places):
        return order
    return sorted(order, key=lambda axis: axis in axes)
