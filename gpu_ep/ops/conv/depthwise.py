"""Convolutions in which each filter reads one channel (depthwise.cu)."""

from collections.abc import Sequence

from cpu_ep.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, DType
from cpu_ep.shapes.size import ceil_div
from cpu_ep.shapes.windows import WindowAxis

from ...lowering.formula import Link, generate, listed
from ...lowering.recorder import Recorder
from ...lowering.registry import NodeInfo
from ...lowering.steps import by_lanes
from ...lowering.strides import lanes_dividing
from ...lowering.structs import struct
from ...lowering.tensor import VECTOR_BYTES, Tensor
from ..common.windows import Window, channels_last
from .formulas import generate_named

_PIXELS = 2  # of a thread


@struct("depthwise.cu")
class _Sizes:
    threads: int
    filters: int
    channels: int


def taps_first(rank: int) -> list[int]:
    """The order in which the kernel reads the weights' axes."""
    return [*range(2, rank), 1, 0]


class Depthwise:
    """`chain` is elementwise work on the result and on that many vectors along the filters. `before` is work on x."""

    def __init__(
        self, node: NodeInfo, dtype: DType, chain: Sequence[Link] = (), before: Sequence[Link] = (), vectors: int = 0
    ) -> None:
        total = FLOAT64 if dtype == FLOAT64 else FLOAT32 if dtype in FLOATS else INT32
        code, self._numbers = generate(chain, [total] * (1 + vectors))
        earlier_code, self._earlier_numbers = generate_named("before", before, [total])
        code += earlier_code + listed("VECTORS", [total] * vectors)
        code += f"constexpr bool HAS_BEFORE = {int(bool(before))};\n"
        self._result = node.result_type
        self._module = node.module("depthwise.cu", code, T=dtype, Sum=total, Out=self._result)

    def __call__(
        self,
        recorder: Recorder,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        window: Sequence[WindowAxis],
        vectors: Tensor | None = None,
    ) -> Tensor:
        order, channels, filters = channels_last(x.ndim), x.shape[1], w.shape[0]
        y = recorder.empty((x.shape[0], *(each.outputs for each in window), filters), self._result)
        if y.size:
            operands = (
                recorder.dense(x.permute(order)),
                recorder.dense(w.permute(taps_first(w.ndim))),
                bias and recorder.dense(bias),
                vectors and recorder.dense(vectors),
            )
            width = y.shape[-2]
            is_aligned = all(each.alignment == VECTOR_BYTES for each in operands if each)
            lanes = (
                lanes_dividing(VECTOR_BYTES // x.dtype.itemsize, filters) if is_aligned and filters == channels else 1
            )
            threads = y.size // (width * lanes) * ceil_div(width, _PIXELS)
            sizes = _Sizes(threads=threads, filters=filters, channels=channels)
            arguments = (y, *operands, Window.of(window), sizes, self._numbers, self._earlier_numbers)
            recorder.launch_threads(self._module, by_lanes("depthwise", lanes), arguments, threads)
        return y.unpermute(order)
