"""The generator of instance norm and group norm kernels (group_norm.cu)."""

import enum
import math
from collections.abc import Sequence
from math import prod
from typing import Any

from cpu_ep.dtypes import DType
from cpu_ep.shapes.axes import broadcast, same_shape
from cpu_ep.shapes.images import channel_groups
from cpu_ep.shapes.size import aligned, ceil_div, derived, largest, power_of_two_above, smallest
from partitioner.fusion.norm_stages import Measure, Stage

from ...device.module import c_type
from ...lowering.formula import lanes_for, pass_inputs
from ...lowering.recorder import Recorder
from ...lowering.registry import NodeInfo
from ...lowering.steps import Variant
from ...lowering.strides import BLOCK, collapse, lanes_dividing
from ...lowering.structs import struct
from ...lowering.tensor import Tensor
from ..common.rows import WARP, parts_to_fill_a_card
from ..common.sampler import is_channels_last
from ..common.windows import channels_last
from .stages import Stages, narrowed, stand_in

_LEAST_VECTORS = 4  # for each thread, below which joining the moments costs more than finding them
_SLAB_VECTORS = 8  # of one pixel: a whole line of the cache
_BATCH_BYTES = 64  # that a thread has in flight
_VARIANTS = ("scalar", "channels", "pixels")


class Spread(enum.Enum):
    """Along what an operand may vary, besides the images."""

    BY_ELEMENT = enum.auto()
    BY_CHANNEL = enum.auto()
    BY_PIXEL = enum.auto()


@struct("group_norm.cu")
class _Slabs:
    channels: int
    pixels: int
    members: int
    groups: int
    per_image: int
    sharing: int
    across: int
    along: int
    pixel_parts: int
    channels_last: int


@struct("group_norm.cu", "Steps.of")
class _Step:
    image: int
    channel: int
    pixel: int


@struct("group_norm.cu")
class _Steps:
    of: Sequence[_Step]


class GroupNorm:
    """Two launches: the moments of parts of each group, and the results. Those keep the memory order of the input."""

    def __init__(
        self,
        node: NodeInfo,
        stages: Sequence[Stage],
        operands: Sequence[DType],
        spreads: Sequence[Spread],
        parameter: DType,
        groups: int | None,
    ) -> None:
        self._stages, self._spreads, self._groups = Stages(stages, operands, parameter), spreads, groups
        self._measured = measured = next(n for n, stage in enumerate(stages) if stage.measure is Measure.VARIANCE)
        streamed = [dtype for dtype, spread in zip(operands, spreads) if spread is not Spread.BY_CHANNEL]
        self._lanes = lanes_for([*streamed, *self._stages.stored, self._stages.real])
        batch = max(_BATCH_BYTES // (self._lanes * max(sum(dtype.itemsize for dtype in streamed), 2)), 1)
        resumed = max((n for n, stage in enumerate(stages[: measured + 1]) if stage.stored), default=-1)
        listed = " ".join(f"X({n}, {c_type(x)}, {spread.name})" for n, (x, spread) in enumerate(zip(operands, spreads)))
        code = (
            f"{self._stages.code}#define OPERANDS(X) {listed}\n"
            f"#define SAVED y{max(resumed, 0)}\n#define EPSILON epsilon{measured}\n"
            f"constexpr int OPERAND_COUNT = {len(operands)}, MAX_LANES = {self._lanes}, BATCH = {min(batch, 4)};\n"
            f"constexpr int STAGE_COUNT = {len(stages)}, MEASURED = {measured}, RESUMED = {resumed};\n"
        )
        real = self._stages.real
        saved = stages[max(resumed, 0)].stored or real
        self._module = node.module("group_norm.cu", code, Real=real, Parameter=parameter, Saved=saved)

    def __call__(self, recorder: Recorder, scale: Tensor, bias: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        """The operands have one rank, and their channels first. Returns the stages that are stored."""
        shapes = self._stages.shapes([x.shape for x in operands])
        groups = channel_groups(shapes[self._measured], self._groups, scale.shape, bias.shape)
        stored = [(stage.stored, shape) for stage, shape in zip(self._stages.stages, shapes) if stage.stored]
        if 0 in shapes[0]:
            return [recorder.empty(shape, dtype) for dtype, shape in stored]
        if self._spreads == [Spread.BY_ELEMENT] and (image := _unmerged(operands[0])):
            results = self._launch(recorder, scale, bias, [image], groups)
            return [recorder.reshape(y, operands[0].shape) for y in results]
        if 0 in shapes[self._measured]:
            scale, bias, groups = stand_in(recorder, scale), stand_in(recorder, bias), 1
        results = self._launch(
            recorder, scale, bias, [x if x.size else stand_in(recorder, x) for x in operands], groups
        )
        return [narrowed(recorder, y, shape) for y, (_, shape) in zip(results, stored)]

    def _launch(
        self, recorder: Recorder, scale: Tensor, bias: Tensor, operands: Sequence[Tensor], groups: int
    ) -> list[Tensor]:
        shape = broadcast(*[x.shape for x in operands])
        (images, channels), pixels = shape[:2], prod(shape[2:])
        leader = next((x for x in operands if same_shape(x.shape, shape)), operands[0])
        last = is_channels_last(leader) or len(shape) == 2
        order = channels_last(len(shape)) if last else list(range(len(shape)))
        results = [
            recorder.empty(tuple(shape[axis] for axis in order), stage.stored).unpermute(order)
            if stage.stored
            else None
            for stage in self._stages.stages
        ]
        stored = list(filter(None, results))
        flat = [_flattened(recorder, x.broadcast_to(shape), order) for x in (*operands, stored[0])]

        members, lanes = channels // groups, self._usable_lanes(flat, 1 if last else 2)
        if last:
            lanes = _lanes_for_slab(lanes, members, groups)
            slab = _groups_of_slab(lanes, members, groups)
            columns, rows = slab * members // lanes, pixels
            across = _threads_across(slab, columns)
            along = smallest(BLOCK // across, pixels)
        else:
            slab, columns, rows = 1, members, pixels // lanes
            along = smallest(power_of_two_above(rows), BLOCK)
            across = smallest(BLOCK // along, members)
        per_image = ceil_div(groups, slab)
        channel_parts = parts_to_fill_a_card(
            images * per_image, columns // across * ceil_div(rows, along) // _LEAST_VECTORS
        )
        channel_parts = smallest(channel_parts, ceil_div(columns, across))
        pixel_parts = parts_to_fill_a_card(images * per_image * channel_parts, rows // along // _LEAST_VECTORS)
        grid, width = (images * per_image, channel_parts * pixel_parts), power_of_two_above(slab)
        block = (width, largest(power_of_two_above(across * along), width, WARP) // width)

        slabs = _Slabs(
            channels=channels,
            pixels=pixels,
            members=members,
            groups=slab,
            per_image=per_image,
            sharing=channels // scale.size,
            across=across,
            along=along,
            pixel_parts=pixel_parts,
            channels_last=last,
        )
        steps = _Steps(of=[_Step(image=x.strides[0], channel=x.strides[1], pixel=x.strides[2]) for x in flat])
        partials = recorder.empty((*grid, slab, 3), self._stages.real)
        sources, pointers = 0, list[Any](flat[:-1])
        for n, spread in enumerate(self._spreads):
            if spread is Spread.BY_CHANNEL:
                kind, (pointers[n],) = pass_inputs([flat[n]])
                sources |= kind << 2 * n
        variant, parameters = _variant(lanes, last), (recorder.dense(scale), recorder.dense(bias))
        early = [y if n <= self._measured else None for n, y in enumerate(results)]
        for stem, written in (("moments", early), ("group_norm", results)):
            arguments = (slabs, steps, sources, partials, *parameters, *self._stages.arguments(written), *pointers)
            recorder.launch(self._module, Variant(stem, _VARIANTS.__getitem__, variant), arguments, grid, block)
        return stored

    def _usable_lanes(self, tensors: Sequence[Tensor], axis: int) -> int:
        """All, if every tensor that a thread reads in vectors has whole, aligned ones along that axis; else 1."""
        multiples, single = [tensors[-1].shape[axis]], (Spread.BY_CHANNEL, *[Spread.BY_PIXEL] * (axis == 1))
        for x, spread in zip(tensors, [*self._spreads, Spread.BY_ELEMENT]):
            if spread not in single:
                if x.strides[axis] != 1:
                    return 1
                multiples += [x.offset // x.dtype.itemsize, x.strides[0], x.strides[3 - axis]]
        return lanes_dividing(self._lanes, *multiples)


def _flattened(recorder: Recorder, x: Tensor, order: Sequence[int]) -> Tensor:
    """As [images, channels, pixels]. If that takes a copy, it has its axes in this order."""
    if len(collapse(x.shape[2:], x.strides[2:])) > 1:
        x = recorder.dense(x.permute(order)).unpermute(order)
    ((pixels, step),) = collapse(x.shape[2:], x.strides[2:])
    return x.view((*x.shape[:2], pixels), (*x.strides[:2], step))


def _unmerged(x: Tensor) -> Tensor | None:
    """The image behind a Reshape to [images, groups, rest] that was not known at load to keep its channels whole."""
    image = x.uncopied()
    if image is None or image.ndim < 2 or image.shape[0] != x.shape[0] or image.shape[1] % x.shape[1]:
        return None
    return image


@derived
def _groups_of_slab(lanes: int, members: int, groups: int) -> int:
    """Enough for whole vectors, and for loads that coalesce."""
    wanted = ceil_div(_SLAB_VECTORS * lanes if lanes > 1 else WARP, members)
    return min(aligned(wanted, lanes // math.gcd(lanes, members)), groups)


@derived
def _lanes_for_slab(lanes: int, members: int, groups: int) -> int:
    """A thread's vector may span groups only if one row of the block spans the slab."""
    slab = _groups_of_slab(lanes, members, groups)
    return lanes if slab == 1 or slab * members <= BLOCK * lanes else 1


@derived
def _threads_across(slab: int, columns: int) -> int:
    return columns if slab > 1 or columns < 2 * WARP else WARP


@derived
def _variant(lanes: int, channels_last: int) -> int:
    return 0 if lanes == 1 else 1 if channels_last else 2
