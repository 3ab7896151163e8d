"""Convolution and its transpose. Results are channels-last in memory, which is how the next one wants its input.

A depthwise convolution has a kernel of its own, and a pointwise one is a matmul as it stands. The others go
to the device's library, and to a matmul with the unfolded input where that refuses or would be slower.
"""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import FLOAT64, FLOATS, Shape
from cpu_ep.registry import ALL, Operator, attributes_of
from cpu_ep.shapes.windows import ConvOptions, WindowAxis
from cpu_ep.traits import MATMUL
from cpu_ep.type_rules import Dim, Dims, Typed
from partitioner.fusion.chain import Step

from ...device.protocol import Convolution
from ...lowering.formula import Formula
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.tensor import Tensor
from ..common.windows import channels_last, require_spatial_axes
from ..elementwise.elementwise import links
from ..elementwise.map_generator import Map
from ..image.sampling import Fold
from ..matmul.gemm import Gemm
from .depthwise import Depthwise, taps_first
from .library_conv import convolve_by_library, prefers_unfolding
from .unfolding import Unfold, is_pointwise


def prepare_weights(node: NodeInfo, options: ConvOptions, transposed: bool = False) -> bool:
    """Chooses how constant weights are stored. Returns whether the convolution is depthwise."""
    if (dims := node.dims(1)) is None:
        return False
    require_spatial_axes(len(dims) - 2)
    depthwise = options.group > 1 and dims[1] == 1 and not transposed
    node.store_as(1, (taps_first if depthwise else channels_last)(len(dims)))
    return depthwise


def in_groups(x: Tensor, groups: int) -> Tensor:
    """A dense, channels-last tensor that is not empty, as [groups, pixels, channels of a group]."""
    return x.view((x.size // x.shape[-1], groups, x.shape[-1] // groups)).permute((1, 0, 2))


def as_filters(recorder: Recorder, w: Tensor, groups: int) -> Tensor:
    """Weights as [groups, first axis, depth], with the depth in the order of an unfolded row."""
    return recorder.reshape(w.permute(channels_last(w.ndim)), (groups, w.shape[0] // groups, prod(w.shape[1:])))


class _Convolver:
    """relu(conv(x, w) + residual + bias). What a route cannot fuse, one more kernel does."""

    def __init__(self, node: NodeInfo, options: ConvOptions, relu: bool) -> None:
        self._options, self._relu, self._tf32 = options, relu, node.multiplies_in_tf32
        self._unfold, self._plain, self._fusing = Unfold(node), Gemm(node), Gemm(node, "relu" * relu)
        node.drops_nans = relu
        # Groups are a batch of matmuls, and an epilogue's bias is the same for the whole batch.
        self._matmuls_fuse = options.group == 1 and node.dtype != FLOAT64
        if node.has_input(2):
            formula = Formula("larger<Wide<Out>>(x0 + x1 + x2, 0)" if relu else "x0 + x1 + x2")
            self._finish = Map.of(node, formula, [node.dtype] * 3, node.dtype)

    def __call__(
        self, recorder: Recorder, x: Tensor, w: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        window = self._options.window(x.shape, w.shape, bias.shape if bias else None)
        order = channels_last(x.ndim)
        y = recorder.empty((x.shape[0], *(each.outputs for each in window), w.shape[0]), x.dtype)
        result = y.unpermute(order)
        is_whole = residual is None or (residual.shape == result.shape and not _repeats(residual))
        may_fuse = is_whole and not (self._relu and recorder.keeps_nans)
        addends = (residual and residual.permute(order), bias) if may_fuse else (None, None)
        fused = not y.size or self._convolve(recorder, y, x.permute(order), w, window, *addends)
        if fused and may_fuse:
            return result
        zero = recorder.literal(np.zeros((), x.dtype))
        return self._finish(
            recorder, result, residual or zero, _along_channels(recorder, bias, x.ndim) if bias else zero
        )

    def _convolve(
        self,
        recorder: Recorder,
        y: Tensor,
        x: Tensor,
        w: Tensor,
        window: Sequence[WindowAxis],
        residual: Tensor | None,
        bias: Tensor | None,
    ) -> bool:
        """Returns whether the addends were applied. The ReLU goes with the bias."""
        groups = self._options.group
        problem = Convolution(
            x.dtype, False, x.shape[0], x.shape[-1], y.shape[-1], groups, tuple(window),
            bool(bias), bool(residual), bool(bias and self._relu), self._tf32,
        )  # fmt: skip
        stored = w.permute(channels_last(w.ndim))
        if not (is_pointwise(window) and groups == 1) and not prefers_unfolding(recorder, problem, x):
            if convolve_by_library(recorder, problem, y, x, stored, residual, bias):
                return True
            # Few engines have an epilogue, and one more pass over the result costs less than unfolding the input.
            plain = problem._replace(bias=False, residual=False, relu=False)
            if bias and convolve_by_library(recorder, plain, y, x, stored, None, None):
                return False
        filters, results = as_filters(recorder, w, groups).permute((0, 2, 1)), in_groups(y, groups)
        for pixels, rows in self._unfold(recorder, x, window, groups):
            if bias and self._matmuls_fuse:
                addend = residual and recorder.reshape(residual, results.shape).take(1, pixels)
                self._fusing(recorder, results.take(1, pixels), rows, filters, addend, bias=bias)
            else:
                self._plain(recorder, results.take(1, pixels), rows, filters)
        return self._matmuls_fuse or not bias


def _repeats(x: Tensor) -> bool:
    """A library would need it written out."""
    return any(stride == 0 and extent > 1 for extent, stride in zip(x.shape, x.strides))


def _along_channels(recorder: Recorder, bias: Tensor, rank: int) -> Tensor:
    return recorder.reshape(bias, bias.shape + (1,) * (rank - 2))


def _convolution(
    node: NodeInfo, options: ConvOptions, relu: bool = False, chain: Sequence[Step] = (), before: Sequence[Step] = ()
) -> Lower:
    if not prepare_weights(node, options):
        return _Convolver(node, options, relu)
    dims = node.dims(3) if node.has_input(3) else None
    depthwise = Depthwise(node, node.dtype, links(chain), links(before), (dims[0] or 0) if dims else 0)
    return lambda recorder, x, w, bias=None, vectors=None: depthwise(
        recorder, x, w, bias, options.window(x.shape, w.shape, bias.shape if bias else None), vectors
    )


@lowering("Conv", since=1, dtypes=FLOATS)
@attributes_of(ConvOptions._fields)
def conv(node: NodeInfo, **attributes: Any) -> Lower:
    return _convolution(node, ConvOptions(**attributes))


def convolved_dims(x: ir.Value, filters: Shape, options: ConvOptions, nhwc: bool) -> Dims:
    """The sides are known only if all of the input's are."""
    if x.shape is None:
        return None
    given = x.shape[1:-1] if nhwc else x.shape[2:]
    known = [side for side in given if isinstance(side, int)]
    sides: list[Dim] = [None] * len(given)
    if len(known) == len(given):
        with suppress(ValueError):  # a run reports it
            sides = [each.outputs for each in options.window((1, filters[1] * options.group, *known), filters, None)]
    return [x.shape[0], *sides, filters[0]] if nhwc else [x.shape[0], filters[0], *sides]


def _fused_type(
    x: ir.Value, w: ir.Value, *addends: ir.Value, options: ConvOptions, nhwc: bool, chain: Sequence[Step]
) -> Typed:
    dtype = ir.DataType.from_numpy(chain[-1].dtype) if chain else x.dtype
    if w.shape is None or not w.shape.is_static():
        return dtype, None if x.shape is None else [None] * len(x.shape)
    return dtype, convolved_dims(x, w.shape.numpy(), options, nhwc)


@lowering(
    "FusedConv", since=1, domain=OWN, dtypes=FLOATS, operator=Operator(traits=MATMUL, data=ALL, infer=_fused_type)
)
def fused_conv(
    node: NodeInfo,
    *,
    options: ConvOptions,
    nhwc: bool,
    relu: bool,
    chain: Sequence[Step],
    before: Sequence[Step],
) -> Lower:
    """The inputs are x, w, a bias and maybe a residual.

    A depthwise one has no residual or ReLU. It applies `before` to x and `chain` to the result, and the rows of its
    fourth input are the chain's other inputs.
    """
    convolve = _convolution(node, options, relu, chain, before)
    if not nhwc:
        return convolve

    def lower(recorder: Recorder, x: Tensor, w: Tensor, bias: Tensor, other: Tensor | None = None) -> Tensor:
        order = channels_last(x.ndim)
        y = convolve(recorder, x.unpermute(order), w, bias, other.unpermute(order) if other and not chain else other)
        assert isinstance(y, Tensor)
        return y.permute(order)

    return lower


def _blocks(recorder: Recorder, gemm: Gemm, x: Tensor, w: Tensor, groups: int) -> Tensor:
    """What each pixel of the channels-last x adds to a transposed convolution: [images, channels, taps, pixels]."""
    filters, images, pixels, taps = as_filters(recorder, w, groups), x.shape[0], prod(x.shape[1:-1]), prod(w.shape[2:])
    inputs = recorder.reshape(x, (images * pixels, groups, filters.shape[1]))
    rows = recorder.empty((images * pixels, groups, filters.shape[2]), x.dtype)
    gemm(recorder, rows.permute((1, 0, 2)), inputs.permute((1, 0, 2)), filters)
    by_channel = rows.view((images, pixels, groups, taps, w.shape[1])).permute((0, 2, 4, 3, 1))
    return recorder.reshape(by_channel, (images, groups * w.shape[1], taps, pixels))


@lowering("ConvTranspose", since=1, dtypes=FLOATS)
@attributes_of(ConvOptions._fields)
def conv_transpose(node: NodeInfo, **attributes: Any) -> Lower:
    options = ConvOptions(**attributes)
    prepare_weights(node, options, transposed=True)
    groups, tf32, gemm, fold = options.group, node.multiplies_in_tf32, Gemm(node), Fold(node)
    add = Map.of(node, Formula("x0 + x1"), [node.dtype] * 2, node.dtype) if node.has_input(2) else None

    def lower(recorder: Recorder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        window = tuple(options.transposed_window(x.shape, w.shape, bias.shape if bias else None))
        order, batch, channels = channels_last(x.ndim), x.shape[0], w.shape[1] * groups
        x, y = x.permute(order), recorder.empty((batch, *(each.extent for each in window), channels), x.dtype)
        problem = Convolution(x.dtype, True, batch, channels, w.shape[0], groups, window, False, False, False, tf32)
        if not y.size or convolve_by_library(recorder, problem, y, x, w.permute(order), None, None):
            y = y.unpermute(order)
        else:
            y = fold(recorder, _blocks(recorder, gemm, x, w, groups), window)
        return add(recorder, y, _along_channels(recorder, bias, y.ndim)) if add and bias else y

    return lower
