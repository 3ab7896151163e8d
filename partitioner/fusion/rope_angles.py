"""Exporters write each angle of a rotation twice, once for each element of its pair. RopeAppend needs it only once."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from cpu_ep.shapes.rope import ELEMENTS, SHARED, Heads, read_heads, write_heads

from ..graph.editing import set_inputs
from ..graph.nodes import attributes, constant_axes, known_dims, operand, present_inputs, producer, rank
from .chain import is_number
from .fuser import Fuser
from .rope_patterns import Matcher, is_own

_REASON = "fused: rotary angles"


class _Doubled(NamedTuple):
    """The last of `views` gives the angles, from what `formulas` make of `doubling`'s result."""

    doubling: ir.Node
    formulas: list[ir.Node]
    views: list[ir.Node]


def halve_angles(fuser: Fuser, matcher: Matcher) -> None:
    halved = dict[object, list[ir.Value] | None]()  # all layers share them
    for node in [node for node in fuser.graph if is_own(node, "RopeAppend") and fuser.is_live(node)]:
        tensors, last, total = read_heads(node.inputs, **attributes(node))
        old = [x.producer() for each in tensors for x in (each.cos, each.sin) if x]
        changed = False
        for number, heads in enumerate(tensors):
            if heads.angles != ELEMENTS:
                continue
            if (key := (heads.cos, heads.sin, heads.width, heads.interleaved)) not in halved:
                halved[key] = _halved(fuser, matcher, heads, node)
            if pair := halved[key]:
                tensors[number], changed = heads._replace(cos=pair[0], sin=pair[1], angles=SHARED), True
        if changed:
            inputs, options = write_heads(tensors, last, total)
            set_inputs(node, inputs)
            node.attributes["angles"] = ir.Attr("angles", ir.AttributeType.UNDEFINED, options["angles"])
            fuser.reclaim(node)
            fuser.release(*old)


def _keeps_last_axis(view: ir.Node) -> bool:
    last = (rank(view.outputs[0]) or 0) - 1
    if view.op_type == "Transpose":
        return list(view.attributes.get_ints("perm") or ())[-1:] == [last]
    axes = constant_axes(view)
    return axes is not None and last >= 0 and not {-1, last} & set(axes)


def _doubled(fuser: Fuser, matcher: Matcher, x: ir.Value, heads: Heads[ir.Value]) -> _Doubled | None:
    formulas, views = list[ir.Node](), list[ir.Node]()
    while (view := producer(x, "Transpose", "Unsqueeze")) and fuser.on_gpu(view) and _keeps_last_axis(view):
        views.insert(0, view)
        x = operand(view)
    while (node := x.producer()) and fuser.formula(node):
        tensors = {y for _, y in present_inputs(node) if not is_number(y, node)}
        if len(tensors) != 1:
            return None
        formulas.insert(0, node)
        x = tensors.pop()
    if (node := producer(x, "Reshape" if heads.interleaved else "Concat")) is None or not fuser.on_gpu(node):
        return None
    dims = known_dims(operand(node)) or ()
    if heads.interleaved:
        repeat = producer(operand(node), "Expand", "Tile")
        is_repeated = repeat is not None and (known_dims(operand(repeat)) or ())[-1:] == (1,)
        fits = is_repeated and dims[-2:] == (heads.width // 2, 2) and matcher.merges_last_two(node)
    else:
        is_along_rows = node.attributes.get_int("axis") in (-1, len(dims) - 1)
        fits = is_along_rows and node.inputs == (operand(node),) * 2 and dims[-1:] == (heads.width // 2,)
    return _Doubled(node, formulas, views) if fits else None


def _halved(fuser: Fuser, matcher: Matcher, heads: Heads[ir.Value], reader: ir.Node) -> list[ir.Value] | None:
    found = [each for x in (heads.cos, heads.sin) if x and (each := _doubled(fuser, matcher, x, heads))]
    if len(found) != 2:
        return None
    op, once = fuser.builder(found[0].doubling), dict[ir.Value, ir.Value]()

    def again(nodes: list[ir.Node], x: ir.Value) -> ir.Value:
        for node in nodes:
            if (y := node.outputs[0]) not in once:
                source = next(each for each in node.inputs if each and not is_number(each, node))
                inputs = [x if each is source else each for each in node.inputs]
                op.made.append(fuser.remake(node, inputs, node.outputs))
                once[y] = op.made[-1].outputs[0]
                once[y].shape = None if y.shape is None else ir.Shape([*y.shape[:-1], heads.width // 2])
            x = once[y]
        return x

    halves = []
    for doubling, formulas, _ in found:
        if (doubled := doubling.outputs[0]) not in once:
            once[doubled] = op.Gather(operand(doubling), 0, axis=-1) if heads.interleaved else operand(doubling)
        halves.append(again(formulas, once[doubled]))
    if found[0].doubling is found[1].doubling and (axes := rank(halves[0])) and all(each.formulas for each in found):
        both = op.Where(np.array([True, False]).reshape(2, *[1] * axes), *halves)  # so that one launch makes the two
        halves = [op.Gather(both, index, axis=0) for index in range(2)]
    results = [again(each.views, x) for each, x in zip(found, halves)]
    if refusal := fuser.insert(op.made, reader, _REASON):
        for node in op.made:
            node.resize_inputs(0)
        fuser.decline("rotary angles", reader, refusal)
    return None if refusal else results
