"""Deformable attention, by its meaning: GridSamples are joined, multiplied by weights and summed over their points.

The axes of a sample are followed by name through Transposes and Unsqueezes: `n` is the image, `c` the channel, `q` and
`p` the grid's rows and columns, which are queries and points, and `l` the level, where samples are stacked.
"""

from typing import NamedTuple

import onnx_ir as ir

from cpu_ep.dtypes import FLOATS
from cpu_ep.shapes.sampling import grid_taps

from ..graph.nodes import (
    NHWC,
    attributes_with_defaults,
    constant_axes,
    dtype,
    operand,
    other_operand,
    present_inputs,
    producer,
    rank,
)
from ..graph.perms import perm_of
from .fuser import Fuser

MAX_LEVELS = 6
_NAME = "deformable attention"


class _Samples(NamedTuple):
    levels: list[ir.Node]  # the GridSamples
    nodes: list[ir.Node]  # those, and all that follow them
    order: str  # of the axes


def fuse_deformable_attention(fuser: Fuser) -> None:
    if not any(fuser.nodes("GridSample")):
        return
    for total in fuser.nodes("ReduceSum"):
        if (product := producer(operand(total), "Mul")) and (axes := constant_axes(total)):
            for _, value in present_inputs(product):
                reshape = producer(value, "Reshape")
                samples = _samples(operand(reshape) if reshape else value)
                if samples and _sums_points(samples.order, axes, reshape):
                    _fuse(fuser, samples, reshape, other_operand(product, value), total, axes)
                    break


def _samples(value: ir.Value, may_join: bool = True) -> _Samples | None:
    node = producer(value, "GridSample", "Transpose", "Unsqueeze", *["Concat"] * may_join)
    if node is None:
        return None
    if node.op_type == "GridSample":
        return _Samples([node], [node], "nqpc" if node.domain == NHWC else "ncqp") if _is_planar(node) else None
    if node.op_type == "Concat":
        return _joined(node)
    if (before := _samples(operand(node), may_join)) is None:
        return None
    order = before.order
    if node.op_type == "Transpose":
        order = "".join(order[axis] for axis in perm) if (perm := perm_of(node)) and len(perm) == len(order) else ""
    elif may_join or "l" in order or len(axes := constant_axes(node) or []) != 1 or not -5 <= axes[0] < 5:
        return None  # only what a Concat stacks gets a fifth axis
    else:
        place = axes[0] % 5
        order = f"{order[:place]}l{order[place:]}"
    return _Samples(before.levels, [*before.nodes, node], order) if order else None


def _is_planar(sampler: ir.Node) -> bool:
    return 4 in map(rank, (operand(sampler), operand(sampler, 1))) and dtype(operand(sampler)) in FLOATS


def _joined(concat: ir.Node) -> _Samples | None:
    found = [_samples(value, may_join=False) for _, value in present_inputs(concat)]
    parts = [each for each in found if each]
    if len(parts) < len(found) or len({each.order for each in parts}) != 1:
        return None
    order, axis = parts[0].order, concat.attributes.get_int("axis", 1)
    if not -len(order) <= axis < len(order) or order[axis] != ("l" if "l" in order else "p"):
        return None
    nodes = [node for each in parts for node in each.nodes]
    return _Samples([each.levels[0] for each in parts], [*nodes, concat], order)


def _sums_points(order: str, axes: list[int], reshape: ir.Node | None) -> bool:
    """After a Reshape, only the plan can tell."""
    if reshape:
        return len(reshape.inputs) == 2
    named = {order[axis] if -len(order) <= axis < len(order) else "?" for axis in axes}
    return named == set(order) - set("ncq")


def _fuse(
    fuser: Fuser, samples: _Samples, reshape: ir.Node | None, weights: ir.Value, total: ir.Node, axes: list[int]
) -> None:
    first, product = samples.levels[0], operand(total).producer()
    sources = [*samples.nodes, *filter(None, (reshape, product)), total]
    if obstacle := _obstacle(fuser, samples.levels, sources):
        return fuser.decline(_NAME, total, obstacle)
    sampling, summing = attributes_with_defaults(first), attributes_with_defaults(total)
    fused = fuser.own(
        "DeformableAttention",
        [weights, operand(reshape, 1) if reshape else None, *(x for level in samples.levels for x in level.inputs)],
        total,
        order=samples.order,
        axes=axes,
        keepdims=bool(summing["keepdims"]),
        allowzero=reshape.attributes.get_int("allowzero", 0) if reshape else 0,
        nhwc=first.domain == NHWC,
        padding_mode=sampling["padding_mode"],
        align_corners=sampling["align_corners"],
    )
    fuser.commit(_NAME, sources, [fused], {total.outputs[0]: fused.outputs[0]})


def _obstacle(fuser: Fuser, levels: list[ir.Node], sources: list[ir.Node]) -> str:
    if len(levels) > MAX_LEVELS:
        return f"it has more than {MAX_LEVELS} levels"
    if not all(map(_is_bilinear, levels)):
        return "its samples are not bilinear"
    if len(set(map(_form, levels))) > 1:
        return "its levels differ in their padding, alignment or types"
    if any(fuser.escapes(node.outputs[0], sources) for node in sources[:-1]):
        return "its samples are read elsewhere"
    return ""


def _is_bilinear(sampler: ir.Node) -> bool:
    options = attributes_with_defaults(sampler)
    try:
        return grid_taps(options["mode"], options["padding_mode"]) == 2
    except ValueError:  # a run reports it
        return False


def _form(sampler: ir.Node) -> object:
    options = attributes_with_defaults(sampler)
    return sampler.domain, options["padding_mode"], options["align_corners"], dtype(sampler.inputs[1])
