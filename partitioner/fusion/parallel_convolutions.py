"""Convolutions of one input become one: by adding their weights if they are summed, or else by stacking them."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from cpu_ep.dtypes import FLOAT64, FLOATS, Array
from cpu_ep.shapes.windows import ConvOptions, WindowAxis

from ..graph.nodes import (
    NHWC,
    attributes,
    constant,
    dtype,
    is_one_of,
    known_dims,
    operand,
    optional_input,
    present_inputs,
    producer,
)
from ..graph.weights import Stored, apply, derived, forgotten, stored
from ..placement.predicates import node_predicates
from ..rewrite.fold_into_conv import Affine, batch_norm_terms
from .convolutions import fused_conv
from .fuser import Fuser
from .siblings import commit_joined

_SUMMED, _STACKED = "summed convolutions", "convolutions of one input"
_FILTER_STEP = 8  # with any other count, the parts after it would be misaligned in float16


class _Axis(NamedTuple):
    """What a window covers, relative to its result's position times the stride."""

    taps: range
    stride: int
    beyond: int  # the padding at the end, less the last tap. With the stride, it sets the result's size.

    @classmethod
    def of(cls, along: WindowAxis) -> "_Axis":
        taps = range(-along.pad_begin, along.kernel * along.dilation - along.pad_begin, along.dilation)
        return cls(taps, along.stride, along.pad_end - taps[-1])


class Layer(NamedTuple):
    """A convolution with constant weights, whose pads do not depend on the input's size."""

    node: ir.Node
    weight: Stored
    bias: Array
    options: ConvOptions
    axes: tuple[_Axis, ...]

    @property
    def is_pointwise(self) -> bool:
        return self.options.group == 1 and all(each.taps == range(1) and not each.beyond for each in self.axes)


def constant_layer(conv: ir.Node) -> Layer | None:
    weight, given = stored(conv.inputs[1]), optional_input(conv, 2)
    if weight is None or weight.ndim < 3 or not weight.size or weight.dtype not in FLOATS:
        return None
    options = ConvOptions(**attributes(conv))
    if (bias := constant(given) if given else np.zeros(weight.shape[0], weight.dtype)) is None:
        return None
    if options.auto_pad.startswith("SAME") and max(options.strides or [1]) > 1:
        return None
    image = (1, weight.shape[1] * options.group, *[1 << 30] * (weight.ndim - 2))
    try:
        return Layer(conv, weight, bias, options, tuple(map(_Axis.of, options.window(image, weight.shape, bias.shape))))
    except ValueError:  # a run reports it
        return None


def merge_convolutions(fuser: Fuser) -> None:
    inputs = [operand(conv) for conv in fuser.nodes("Conv")]
    if all(len(x.uses()) == 1 for x in inputs):
        return
    for node in fuser.nodes("Add", "Sum"):
        if not _is_partial_sum(fuser, node.outputs[0]):
            _merge_terms(fuser, node)
    _stack_siblings(fuser)


def _is_partial_sum(fuser: Fuser, value: ir.Value) -> bool:
    reader = fuser.only_reader(value, "Add", "Sum") if producer(value, "Add", "Sum") else None
    return reader is not None and reader.inputs.count(value) == 1


def _terms(fuser: Fuser, total: ir.Node) -> tuple[list[ir.Value], list[ir.Node]]:
    """With the nodes that add them, of which `total` is the last."""
    terms, sums = [], [total]
    for node in sums:
        for _, value in present_inputs(node):
            if _is_partial_sum(fuser, value) and (source := value.producer()):
                sums.append(source)
            else:
                terms.append(value)
    return terms, sums[::-1]


def _merge_terms(fuser: Fuser, total: ir.Node) -> None:
    terms, sums = _terms(fuser, total)
    by_input = defaultdict[object, list[Layer]](list)
    for term in terms:
        if (conv := producer(term, "Conv")) and (layer := constant_layer(conv)):
            by_input[operand(conv), conv.domain].append(layer)
    made, sources = list[ir.Node](), list[ir.Node]()
    for layers in by_input.values():
        if merged := _merged(fuser, layers, terms, sums):
            conv, replaced = merged
            terms = [conv.outputs[0], *(term for term in terms if term not in replaced)]
            made.append(conv)
            sources += [node for term in replaced if term is not operand(conv) and (node := term.producer())]
    if made:
        op = fuser.builder(total)
        y = functools.reduce(op.Add, terms)
        fuser.commit(_SUMMED, [*sources, *sums], [*made, *op.made], {total.outputs[0]: y})


def _merged(
    fuser: Fuser, layers: list[Layer], terms: list[ir.Value], sums: list[ir.Node]
) -> tuple[ir.Node, list[ir.Value]] | None:
    """One convolution, and the terms that it stands for."""
    widest = max(layers, key=lambda layer: layer.weight.size)
    x, same = operand(widest.node), [_Axis(range(1), 1, 0)] * len(widest.axes)
    filters, depth = widest.weight.shape[:2]
    centre = _places(same, widest.axes) if filters == depth * widest.options.group else None
    shortcuts = [(term, affine) for term in terms if centre and (affine := _shortcut(fuser, term, widest, sums))]
    if len(layers) == 1 and all(term is x for term, _ in shortcuts):  # a plain residual costs nothing as it is
        return None
    parts = [
        (layer, places)
        for layer in layers
        if (layer.weight.shape[:2], layer.options.group) == ((filters, depth), widest.options.group)
        and (places := _places(layer.axes, widest.axes))
    ]
    if len(parts) == 1 and not shortcuts:
        fuser.decline(_SUMMED, sums[-1], "no window holds the others, with the same strides, groups and result")
        return None
    if any(fuser.escapes(layer.node.outputs[0], sums) for layer, _ in parts):
        fuser.decline(_SUMMED, sums[-1], "a convolution's result is read elsewhere")
        return None
    shape, real = widest.weight.shape, widest.weight.dtype
    all_places, factors = [places for _, places in parts], [factor for _, (factor, _) in shortcuts]

    def add_weights(*weights: Array) -> Array:
        total, channels = np.zeros(shape), np.arange(filters)
        for weight, places in zip(weights, all_places):
            total[np.ix_(channels, np.arange(depth), *places)] += weight.astype(FLOAT64)
        for factor in factors:
            total[(channels, channels % depth, *(centre or []))] += factor
        return total.astype(real)

    weights = [layer.weight for layer, _ in parts]
    addends = [layer.bias.astype(FLOAT64) for layer, _ in parts] + [addend for _, (_, addend) in shortcuts]
    with np.errstate(all="ignore"):
        weight, bias = apply(add_weights, weights), np.sum(addends, 0).astype(real)
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        fuser.decline(_SUMMED, sums[-1], "the summed weights are not finite")
        return None
    inputs = [x, *_constants(fuser, widest.node, forgotten(weight, add_weights, weights), bias)]
    replaced = [layer.node.outputs[0] for layer, _ in parts] + [term for term, _ in shortcuts]
    return fuser.remake(widest.node, inputs, widest.node.outputs), replaced


def _places(inner: Sequence[_Axis], outer: Sequence[_Axis]) -> list[Array] | None:
    """Where one window's taps lie in another that gives a result of the same size, for each axis."""
    fits = (a.stride == b.stride and a.beyond == b.beyond and set(a.taps) <= set(b.taps) for a, b in zip(inner, outer))
    if len(inner) != len(outer) or not all(fits):
        return None
    return [np.array([b.taps.index(tap) for tap in a.taps]) for a, b in zip(inner, outer)]


def _shortcut(fuser: Fuser, term: ir.Value, layer: Layer, sums: list[ir.Node]) -> Affine | None:
    """If the term is the layer's input, or a batch norm of it."""
    x, filters = operand(layer.node), layer.weight.shape[0]
    if term is x:
        return np.ones(filters), np.zeros(filters)
    norm = producer(term, "BatchNormalization")
    if not norm or (operand(norm), norm.domain) != (x, layer.node.domain) or fuser.escapes(term, sums):
        return None
    if (found := batch_norm_terms(norm)) is None or len(found[0]) != filters:
        return None
    mean, factor, addend = found
    return factor, addend - mean * factor


def _constants(fuser: Fuser, conv: ir.Node, weight: Stored, bias: Array) -> list[ir.Value]:
    return [fuser.editor.constant(weight, f"{conv.name}_weights"), fuser.editor.constant(bias, f"{conv.name}_bias")]


def _stack_siblings(fuser: Fuser) -> None:
    siblings = defaultdict[object, list[tuple[Layer, list[ir.Node]]]](list)
    predicates = node_predicates(fuser.graph)  # a branch's convolution must not run outside it
    for conv in filter(fuser.on_gpu, fuser.nodes("Conv")):
        layer = constant_layer(conv) if conv.domain == NHWC and len(operand(conv).uses()) > 1 else None
        if layer and layer.options.group == 1 and layer.weight.shape[0] % _FILTER_STEP == 0:
            nodes = [conv, *filter(None, [fuser.only_reader(conv.outputs[0], "Relu")])]
            key = operand(conv), layer.weight.shape[1:], layer.axes, len(nodes), predicates[conv]
            siblings[key].append((layer, nodes))
    for found in (each for each in siblings.values() if len(each) > 1):
        fitting = [each for each in found if _is_read_in_place(fuser, each[1][-1].outputs[0], each[0].weight.shape[0])]
        if len(fitting) > 1:
            _stack(fuser, [layer for layer, _ in fitting], [nodes for _, nodes in fitting])
        else:
            fuser.decline(_STACKED, found[-1][0].node, "a reader would need a copy of its part of the result")


def _stack(fuser: Fuser, layers: list[Layer], nodes: list[list[ir.Node]]) -> None:
    first, widths = layers[0], [layer.weight.shape[0] for layer in layers]
    weights, shape = [layer.weight for layer in layers], (sum(widths), *first.weight.shape[1:])
    weight = derived(lambda *parts: np.concatenate(parts), weights, shape, first.weight.dtype)
    inputs = [operand(first.node), *_constants(fuser, first.node, weight, np.concatenate([x.bias for x in layers]))]
    conv = fused_conv(fuser, first.node, inputs, relu=len(nodes[0]) > 1)
    commit_joined(fuser, conv, nodes, widths, _STACKED)


def _is_read_in_place(fuser: Fuser, value: ir.Value, channels: int | None) -> bool:
    """Whether its readers follow strides with gaps between pixels. `channels` is None once they have been reshaped."""

    def takes_it(reader: ir.Node) -> bool:
        y = reader.outputs[0]
        if is_one_of(reader, ("Transpose", "Slice", "Split")):
            return all(_is_read_in_place(fuser, part, channels) for part in reader.outputs)
        if is_one_of(reader, ("Reshape",)):
            return (channels is None or _keeps_apart(y, channels)) and _is_read_in_place(fuser, y, None)
        if is_one_of(reader, ("Conv",)):
            layer = constant_layer(reader)
            return layer is not None and layer.is_pointwise and all(each.stride == 1 for each in layer.axes)
        if is_one_of(reader, ("Add", "Sum")):  # a residual goes to an epilogue or a norm
            return any(x.const_value is not None for _, x in present_inputs(reader))
        return bool(fuser.formula(reader)) or is_one_of(reader, ("Concat", "MatMul"))

    return dtype(value) in FLOATS and not value.is_graph_output() and all(map(takes_it, fuser.readers(value)))


def _keeps_apart(reshaped: ir.Value, channels: int) -> bool:
    """Whether the channels, first or last, still have axes of their own."""
    dims = [dim or 0 for dim in known_dims(reshaped) or ()]
    return any(channels in accumulate(run, mul) for run in (dims[1:], dims[:0:-1]))
