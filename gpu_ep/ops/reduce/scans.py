"""Running totals (scan.cu): CumSum, CumProd and LogCumSumExp."""

from collections.abc import Callable

from cpu_ep.dtypes import FLOATS, DType
from cpu_ep.shapes.axes import normal_axis
from cpu_ep.shapes.size import ceil_div, largest, smallest

from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.steps import Operand
from ...lowering.structs import struct
from ...lowering.tensor import BYTE, Tensor
from ..common.rows import warp_geometry
from ..elementwise.readings import Reading
from .ends import Ends, from_memory
from .reduce_generator import STATE_BYTES

_WARPS_TO_FILL_A_CARD = 4096
_SHORTEST_PART = 1024  # elements


@struct("scan.cu")
class _Scan:
    rows: int
    width: int
    parts: int
    part_width: int
    exclusive: int
    reverse: int


class Scan:
    """One reducer of reducers.cuh."""

    def __init__(self, node: NodeInfo, reducer: str, dtype: DType, ends: Ends | None = None) -> None:
        self._ends = ends or Ends(dtype, dtype)
        self._module = node.module("scan.cu", f"{self._ends.code}#define REDUCER {reducer}\n", T=dtype)

    def __call__(self, recorder: Recorder, y: Tensor, x: Operand, exclusive: int = 0, reverse: int = 0) -> None:
        """Along the last axis. Both are dense."""
        if not y.size:
            return
        width = y.shape[-1]
        rows = y.size // width
        parts = largest(smallest(_WARPS_TO_FILL_A_CARD // rows, width // _SHORTEST_PART), 1)
        sizes = _Scan(
            rows=rows, width=width, parts=parts, part_width=ceil_div(width, parts), exclusive=exclusive, reverse=reverse
        )
        totals = recorder.empty((rows * parts * STATE_BYTES,), BYTE) if parts > 1 else None
        if totals:
            recorder.launch(self._module, "scan_totals", (totals, x, sizes), *warp_geometry(rows * parts))
        recorder.launch(self._module, "scan", (y, totals, x, sizes), *warp_geometry(rows * parts))

    def along(self, recorder: Recorder, x: Reading, axis: int, exclusive: int = 0, reverse: int = 0) -> Tensor:
        order = x.tensor.memory_order(last=normal_axis(axis, x.tensor.ndim))
        elements = self._ends.elements(recorder, x.seen_as(x.tensor.permute(order)))
        y = recorder.empty(elements.shape, x.tensor.dtype)
        self(recorder, y, elements.operand, exclusive, reverse)
        return y.unpermute(order)

    def lowering(self, exclusive: int, reverse: int) -> Callable[..., Tensor]:
        return lambda recorder, x, axis: self.along(recorder, x, axis.item(), exclusive, reverse)


def _register(reducer: str, since: int) -> None:
    @lowering(f"Cum{reducer}", since=since, host=(1,))
    def prepare(node: NodeInfo, *, exclusive: int, reverse: int) -> Lower:
        return from_memory(Scan(node, reducer, node.dtype).lowering(exclusive, reverse))


_register("Sum", since=11)
_register("Prod", since=26)


@lowering("LogCumSumExp", since=29, dtypes=FLOATS)
def log_cumulative_sum_exp(node: NodeInfo, *, axis: int) -> Lower:
    scan = Scan(node, "LogSumExp", node.dtype)
    return lambda recorder, x: scan.along(recorder, Reading(x), axis)
