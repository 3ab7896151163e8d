"""Normalisations of an image's channels, on channels-first or channels-last data as it comes."""

from collections.abc import Sequence

from cpu_ep.domains import OWN
from cpu_ep.dtypes import FLOATS, widened_type
from cpu_ep.registry import Operator
from cpu_ep.shapes.images import channel_window
from partitioner.fusion.chain import Input, Step
from partitioner.fusion.norm_stages import CARRIED, FIRST_OPERAND, Arithmetic, Measure, Stage

from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.structs import Bits, struct
from ...lowering.tensor import Tensor
from ..common.sampler import Sampler, coordinate
from ..common.windows import channels_last
from .group_norm_generator import GroupNorm, Spread
from .stages import stored_types


@struct("local_response.cu")
class _Response:
    channels: int
    stride: int
    before: int
    after: int
    bias: Bits
    factor: Bits
    exponent: Bits
    unused: Bits


def _plain_norm(node: NodeInfo, groups: int | None, epsilon: float) -> Lower:
    copies = [[Step(Arithmetic.SUM, [x], widened_type(node.dtype))] for x in (Input(FIRST_OPERAND), CARRIED)]
    stages = [Stage(copies[0], None, Measure.VARIANCE, epsilon), Stage(copies[1], node.dtype)]
    norm = GroupNorm(node, stages, [node.dtype], [Spread.BY_ELEMENT], node.input_types[1] or node.dtype, groups)
    return lambda recorder, x, scale, bias: norm(recorder, scale, bias, [x])


@lowering("InstanceNormalization", since=6, dtypes=FLOATS)
def instance_norm(node: NodeInfo, *, epsilon: float) -> Lower:
    return _plain_norm(node, None, epsilon)


@lowering("GroupNormalization", since=18, dtypes=FLOATS)
def group_norm(node: NodeInfo, *, num_groups: int, epsilon: float, stash_type: int) -> Lower:
    return _plain_norm(node, num_groups, epsilon)


def _spread(dims: tuple[int | None, ...] | None, rank: int, nhwc: bool) -> Spread:
    if dims is None:
        return Spread.BY_ELEMENT
    sizes = list((1,) * (rank - len(dims)) + dims)[1:]
    channels = sizes.pop(-1 if nhwc else 0)
    return Spread.BY_CHANNEL if set(sizes) <= {1} else Spread.BY_PIXEL if channels == 1 else Spread.BY_ELEMENT


@lowering("FusedGroupNormalization", since=1, domain=OWN, dtypes=FLOATS, operator=Operator(infer=stored_types))
def staged_group_norm(node: NodeInfo, *, stages: Sequence[Stage], groups: int | None, nhwc: bool, rank: int) -> Lower:
    """The inputs are the scale, the bias and the stages' operands. The outputs are the stored stages."""
    spreads = [_spread(node.dims(index), rank, nhwc) for index in range(2, len(node.input_types))]
    norm = GroupNorm(node, stages, node.present_types[2:], spreads, node.dtype, groups)
    order = channels_last(rank) if nhwc else list(range(rank))

    def lower(recorder: Recorder, scale: Tensor, bias: Tensor, *operands: Tensor) -> list[Tensor]:
        images = [x.broadcast_to((1,) * (rank - x.ndim) + x.shape).unpermute(order) for x in operands]
        return [y.permute(order) for y in norm(recorder, scale, bias, images)]

    return lower


@lowering("LRN", since=1, dtypes=FLOATS)
def local_response_norm(node: NodeInfo, *, size: int, alpha: float, beta: float, bias: float) -> Lower:
    sample = Sampler(node, "local_response.cu")

    def lower(recorder: Recorder, x: Tensor) -> Tensor:
        before, after = channel_window(x.shape, size)
        problem = _Response(
            channels=x.shape[1],
            stride=x.strides[1],
            before=before,
            after=after,
            bias=sample.real(bias),
            factor=sample.real(alpha / size),
            exponent=sample.real(-beta),
            unused=sample.real(0),
        )
        return sample(recorder, "respond", x, x.shape, [1], [coordinate(1, x.ndim)], problem)

    return lower
