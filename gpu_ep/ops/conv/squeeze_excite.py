"""The gate of a squeeze-and-excite block, in two launches (squeeze_excite.cu)."""

from collections.abc import Sequence
from math import prod

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import FLOATS, arithmetic_type
from cpu_ep.registry import ALL, Operator
from cpu_ep.shapes.size import ceil_div, power_of_two_above, smallest
from cpu_ep.traits import MATMUL
from cpu_ep.type_rules import Typed
from partitioner.fusion.chain import Result, Step
from partitioner.fusion.squeeze_excite import MAX_HIDDEN

from ...lowering.formula import Formula, Link
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.steps import by_lanes
from ...lowering.strides import BLOCK
from ...lowering.structs import struct
from ...lowering.tensor import Tensor
from ..common.rows import WARP, lanes_of, parts_to_fill_a_card
from ..common.windows import channels_last
from ..elementwise.elementwise import links
from ..elementwise.map_generator import Map
from ..matmul.gemm import Gemm
from ..reduce.reduce_generator import Reduce
from .formulas import generate_named

_ROW_THREADS = 8  # 128 bytes of a pixel
_LEAST_PIXELS = 4  # of a thread
_MOST_PIECES = 128  # of an image, as far as its channels allow: each block of `excite` reads all their shares
_MOST_WEIGHT_READS = 1 << 23  # beyond this many, matmuls gain more by sharing the weights than their launches cost


@struct("squeeze_excite.cu")
class _Sizes:
    pixels: int
    channels: int
    slabs: int
    parts: int
    hidden: int
    outputs: int


def _result_type(x: ir.Value, *parameters: ir.Value) -> Typed:
    return x.dtype, None


@lowering(
    "SqueezeExcite", since=1, domain=OWN, dtypes=FLOATS, operator=Operator(traits=MATMUL, data=ALL, infer=_result_type)
)
def squeeze_excite(
    node: NodeInfo, *, axis: int, hidden: Sequence[Step], gate: Sequence[Step], result_rank: int, result_axis: int
) -> Lower:
    """The inputs are x, then each layer's weights and bias. The channels' axis, in x and in the result, is 1 or -1."""
    real = arithmetic_type(node.dtype)
    hidden_code, hidden_numbers = generate_named("hidden", links(hidden), [real])
    gate_code, gate_numbers = generate_named("gate", links(gate), [real])
    module = node.module("squeeze_excite.cu", hidden_code + gate_code, T=node.dtype)
    mean, gemm = Reduce(node, "Mean"), Gemm(node)
    activations = [_activation(node, links(steps)) for steps in (hidden, gate)]

    def by_matmuls(recorder: Recorder, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        y = recorder.reshape(mean(recorder, x, range(1, x.ndim - 1), False), (1, x.shape[0], x.shape[-1]))
        for w, bias, activation in zip(parameters[::2], parameters[1::2], activations):
            rows, y = y, recorder.empty((1, x.shape[0], w.shape[1]), x.dtype)
            gemm(recorder, y, rows, w.broadcast_to((1, *w.shape)), bias.broadcast_to(y.shape))
            y = activation(recorder, y) if activation else y
        return y

    def by_kernels(recorder: Recorder, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        w1, b1, w2, b2 = map(recorder.dense, parameters)
        images, pixels, (channels, width), outputs = x.shape[0], prod(x.shape[1:-1]), w1.shape, w2.shape[1]
        lanes = lanes_of(x, channels)
        across = smallest(power_of_two_above(channels // lanes), _ROW_THREADS)
        slabs = ceil_div(channels, across * lanes)
        most = smallest(pixels // (BLOCK // across * _LEAST_PIXELS), _MOST_PIECES // slabs)
        parts = parts_to_fill_a_card(images * slabs, most)
        sizes = _Sizes(pixels=pixels, channels=channels, slabs=slabs, parts=parts, hidden=width, outputs=outputs)
        shares, y = recorder.empty((images, slabs * parts, width), real), recorder.empty((images, outputs), x.dtype)
        grid, block = (images * slabs * parts,), (across, BLOCK // across)
        recorder.launch(module, by_lanes("squeeze", lanes), (shares, x, w1, sizes), grid, block)
        operands = (y, shares, b1, w2, b2, sizes, hidden_numbers, gate_numbers)
        recorder.launch(module, "excite", operands, (images * ceil_div(outputs, WARP),), (WARP, MAX_HIDDEN // WARP))
        return y

    def lower(recorder: Recorder, x: Tensor, *parameters: Tensor) -> Tensor:
        x = x.permute(channels_last(x.ndim)) if axis == 1 else x
        is_small = x.shape[0] * sum(w.size for w in parameters[::2]) <= _MOST_WEIGHT_READS
        y = (by_kernels if x.size and x.is_dense and is_small else by_matmuls)(recorder, x, parameters)
        shape = [x.shape[0], *[1] * (result_rank - 1)]
        shape[result_axis] = y.shape[-1]
        return recorder.reshape(y, tuple(shape))

    return lower


def _activation(node: NodeInfo, chain: list[Link]) -> Map | None:
    """Its result has the node's type, which `precision` may have changed since the chain was made."""
    if not chain:
        return None
    return Map(node, [*chain, Link(Formula("x0"), [Result(len(chain) - 1)], node.dtype)], [node.dtype])
