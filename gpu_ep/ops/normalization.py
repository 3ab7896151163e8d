"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from cpu_ep.dtypes import FLOAT32, FLOATS, Shape
from cpu_ep.shapes.axes import flattened, normal_axis

from ..plan.recorder import Recorder
from ..plan.tensor import Tensor
from .elementwise import mapped
from .registry import Lower, Site, Unsupported, lowering
from .rows import row_geometry


def _register_softmax(op_type: str, logarithm: bool) -> None:
    def over_rows(site: Site) -> Callable[[Recorder, Tensor, list[int], int], Tensor]:
        module = site.module("softmax.cu", f"constexpr bool LOGARITHM = {int(logarithm)};\n", T=site.dtype)

        def lower(plan: Recorder, x: Tensor, order: list[int], width: int) -> Tensor:
            """With x's axes in `order`, each run of `width` elements is a row."""
            x = plan.dense(x.permute(order))
            y = plan.empty(x.shape, x.dtype)
            if y.size:
                variant, grid, block = row_geometry(y.size // width, width, x)
                plan.launch(module, f"softmax_{variant}", (y, x, y.size // width, width), (grid,), block)
            return y.unpermute(order)

        return lower

    @lowering(op_type, since=13, dtypes=FLOATS)
    def along_axis(site: Site, *, axis: int = -1) -> Lower:
        rows = over_rows(site)

        def lower(plan: Recorder, x: Tensor) -> Tensor:
            along = normal_axis(axis, x.ndim)
            return rows(plan, x, [*(each for each in x.memory_order() if each != along), along], x.shape[along])

        return lower

    @lowering(op_type, since=1, dtypes=FLOATS)
    def flattening(site: Site, *, axis: int = 1) -> Lower:
        """Before opset 13, all dimensions from `axis` onwards form one row."""
        rows = over_rows(site)
        return lambda plan, x: rows(plan, x, list(range(x.ndim)), flattened(x.shape, axis)[1])


_register_softmax("Softmax", logarithm=False)
_register_softmax("LogSoftmax", logarithm=True)


def _row_parameter(plan: Recorder, parameter: Tensor | None, shape: Shape, axis: int) -> tuple[Tensor | None, int]:
    """A gain or a bias as dense rows, and the stride between them: 0 in the usual case that all rows share it."""
    if parameter is None:
        return None, 0
    full = parameter.broadcast_to(shape)
    if all(stride == 0 or extent == 1 for stride, extent in zip(full.strides[:axis], shape)):
        return plan.dense(full.view(shape[axis:], full.strides[axis:])), 0
    return plan.dense(full), prod(shape[axis:])


@lowering("LayerNormalization", since=17, dtypes=FLOATS)
def layer_norm(site: Site, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Lower:
    statistics = site.output_types[1:]
    if any(dtype is not None and dtype != FLOAT32 for dtype in statistics):
        raise Unsupported("gives the mean and deviation in float32 only")
    module = site.module("layer_norm.cu", T=site.dtype)

    def lower(plan: Recorder, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> list[Tensor]:
        first = normal_axis(axis, x.ndim)
        rows, width = flattened(x.shape, first)
        x = plan.dense(x)
        y = plan.empty(x.shape, x.dtype)
        extras = [plan.empty(x.shape[:first] + (1,) * (x.ndim - first), FLOAT32) for _ in statistics]
        gains, biases = (_row_parameter(plan, each, x.shape, first) for each in (gain, bias))
        variant, grid, block = row_geometry(rows, width, x, gains[0], biases[0])
        operands = (y, *[*extras, None, None][:2], x, *gains, *biases, rows, width, float(epsilon))
        plan.launch(module, f"layer_norm_{variant}", operands, (grid,), block)
        return [y, *extras]

    return lower


@lowering("BatchNormalization", since=7, dtypes=FLOATS)
def batch_norm(
    site: Site, *, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0
) -> Lower:
    if training_mode or len(site.output_types) > 1 or not spatial:
        raise Unsupported("serves only inference, with spatial=1")
    apply = mapped(site, "(x0 - x3) * (x1 / sqrt(x4 + x5)) + x2", epsilon)

    def lower(plan: Recorder, x: Tensor, *parameters: Tensor) -> Tensor:
        channels = x.shape[1] if x.ndim > 1 else 1
        if any(each.shape != (channels,) for each in parameters):
            raise ValueError(f"the gain, bias, mean and variance must each have shape [{channels}]")
        return apply(plan, x, *(plan.reshape(each, (channels,) + (1,) * (x.ndim - 2)) for each in parameters))

    return lower
