"""Attention as two matmuls and a softmax, for a plan in which a Reshape turns out to mix the rows of the scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from cpu_ep.dtypes import FLOAT32, DType
from partitioner.fusion.chain import Input, Result

from ...lowering.formula import Formula, Link
from ...lowering.recorder import Recorder
from ...lowering.registry import LOWERINGS, NodeInfo
from ...lowering.tensor import Tensor
from ..elementwise.map_generator import Map
from ..matmul.gemm import Gemm
from ..matmul.linear import batched_matmul
from .frames import Frames

_SAME = Formula("x0")


class Unfused:
    """It computes in float32, as the fused kernel does between its products."""

    def __init__(self, node: NodeInfo, chain: Sequence[Link], operands: Sequence[DType], zeroes_nans: bool) -> None:
        wide = replace(node, input_types=[FLOAT32], output_types=[FLOAT32])
        softmax = LOWERINGS.find("", "Softmax", 13)
        assert softmax is not None
        self._multiply, self._softmax = Gemm(wide), softmax.prepare(wide, axis=-1)
        last = Link(_SAME, [Result(len(chain) - 1) if chain else Input(0)], FLOAT32)
        self._score = Map(node, [*chain, last], [FLOAT32, *operands])
        self._guard = Map.of(node, Formula("x0 != x0 ? 0 : x0"), [FLOAT32], FLOAT32) if zeroes_nans else None
        changes = [*((dtype, FLOAT32) for dtype in node.present_types[:3]), (FLOAT32, node.result_type)]
        self._casts = {(a, b): Map.of(node, _SAME, [a], b) for a, b in changes if a != b}
        self._result = node.result_type

    def _cast(self, recorder: Recorder, x: Tensor, to: DType = FLOAT32) -> Tensor:
        return x if x.dtype == to else self._casts[x.dtype, to](recorder, x)

    def __call__(
        self, recorder: Recorder, frames: Frames, q: Tensor, turned_k: Tensor, v: Tensor, operands: Sequence[Tensor]
    ) -> Tensor:
        arrangement = frames.arrangement

        def carried(x: Tensor, start: int, end: int) -> Tensor:
            path = arrangement.path(start)
            for frame in path[: path.index(end)]:
                x = recorder.reshape(x.broadcast_to(frames.shapes[frame]), frames.reshaped[frame])
            return x.broadcast_to(frames.shapes[end])

        q, turned_k, v = (self._cast(recorder, x) for x in (q, turned_k, v))
        inputs = [batched_matmul(recorder, self._multiply, q, turned_k, FLOAT32), *operands]
        starts = [arrangement.product, *[each.frame for each in arrangement.operands]]
        scores = self._score(recorder, *[carried(x, start, arrangement.softmax) for x, start in zip(inputs, starts)])
        weights = cast(Tensor, self._softmax(recorder, scores))
        weights = self._guard(recorder, weights) if self._guard else weights
        y = batched_matmul(recorder, self._multiply, carried(weights, arrangement.softmax, 0), v, FLOAT32)
        return self._cast(recorder, y, self._result)
