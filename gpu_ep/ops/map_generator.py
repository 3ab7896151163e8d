"""The generator of elementwise kernels (kernels/elementwise.cu)."""

from __future__ import annotations

from collections.abc import Sequence

from cpu_ep.dtypes import DType, Shape
from cpu_ep.shapes.axes import broadcast

from ..kernels import c_type
from ..plan.layout import Axis, blocks, collapse, count, encode, pieces
from ..plan.recorder import Recorder
from ..plan.tensor import PACK_BYTES, Tensor
from .registry import Site


class Map:
    """One formula over broadcast inputs, which it names x0, x1 and so on. 16-bit floats arrive as float.

    A formula that sets `fault` needs a `complaint`. Numbers from a model are inputs, never part of the text.
    """

    def __init__(self, site: Site, formula: str, inputs: Sequence[DType], result: DType, complaint: str = "") -> None:
        self._result, self._complaint = result, complaint
        self._lanes = PACK_BYTES // max(dtype.itemsize for dtype in (*inputs, result))
        listed = " ".join(f"X({number}, {c_type(dtype)})" for number, dtype in enumerate(inputs))
        code = (
            f"#define INPUTS(X) {listed}\n#define FORMULA ({formula})\n"
            f"constexpr int ARITY = {len(inputs)}, MAX_LANES = {self._lanes};\n"
        )
        self._module = site.module("elementwise.cu", code, Out=result)

    def __call__(self, plan: Recorder, *inputs: Tensor) -> Tensor:
        shape = broadcast(*[x.shape for x in inputs])
        if 0 in shape:
            return plan.empty(shape, self._result)
        leader = next((x for x in inputs if x.shape == shape), None)
        if leader is None or leader.is_dense:
            return self._launch(plan, shape, inputs)
        # The result is laid out like its input, so that channels-last data stays so and reads coalesce.
        order = leader.memory_order()
        turned = [x.broadcast_to(shape).permute(order) for x in inputs]
        return self._launch(plan, turned[0].shape, turned).unpermute(order)

    def _launch(self, plan: Recorder, shape: Shape, inputs: Sequence[Tensor]) -> Tensor:
        y = plan.empty(shape, self._result)
        walk = collapse(shape, y.strides, *[x.broadcast_strides(shape) for x in inputs])
        check = plan.check(self._complaint) if self._complaint else (None, 0)
        by_value = sum([1 << number for number, x in enumerate(inputs) if x.buffer.scalar is not None])
        for axes, tensors in pieces(walk, (y, *inputs)):
            operands = [x if x.buffer.scalar is None else x.buffer.scalar for x in tensors]
            kernel, lanes = ("map_packed", self._lanes) if self._can_pack(axes, tensors) else ("map_scalar", 1)
            threads = blocks(count(axes), lanes)
            plan.launch_threads(self._module, kernel, (encode(axes), by_value, *check, *operands), threads)
        return y

    def _can_pack(self, axes: list[Axis], tensors: Sequence[Tensor]) -> bool:
        lanes, (inner, *outer) = self._lanes, axes
        if outer and inner[0] % lanes:
            return False
        for number, tensor in enumerate(tensors, 1):
            if inner[number] and (
                inner[number] != 1
                or tensor.offset % (lanes * tensor.dtype.itemsize)
                or any(axis[number] % lanes for axis in outer)
            ):
                return False
        return True
