"""Matmuls with constant weights take in a scale, a bias and an activation, and siblings become one matmul."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from cpu_ep.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array

from ..graph.nodes import attributes, constant, dtype, operand, other_operand, rank
from ..graph.weights import Stored, apply, derived, stored
from ..placement.predicates import Predicate, node_predicates
from .fuser import Fuser
from .packed_matmul import join_packed_matmuls
from .siblings import WIDTH_STEP, commit_joined

LAYER_TYPES = (FLOAT32, FLOAT16, BFLOAT16)
_HEADROOM = 16  # of a column's largest weight above the subnormals, in which the others lose bits


@dataclass
class _Layer:
    """x weight + bias"""

    nodes: list[ir.Node]
    stored: ir.Value
    weight: Stored  # [k, n]
    transposed: bool  # the weight is [n, k]
    bias: ir.Value | None = None
    activation: str = ""  # that can follow as an epilogue
    path: Sequence[ir.Node] = ()  # the nodes up to that

    @property
    def depth(self) -> int:
        return self.weight.shape[self.transposed]

    @property
    def width(self) -> int:
        return self.weight.shape[not self.transposed]


def fuse_matmuls(fuser: Fuser, half: bool) -> None:
    siblings: dict[tuple[ir.Value, int, Predicate], list[_Layer]] = defaultdict(list)
    weights, predicates = _Weights(fuser), node_predicates(fuser.graph)  # a branch's matmul must not run outside it
    matmuls = list(fuser.nodes("MatMul", "Gemm"))
    shared = {weight for node in matmuls if len((weight := operand(node, 1)).uses()) > 1}  # fusing removes uses
    for node in filter(fuser.is_live, matmuls):
        if layer := _layer(fuser, node):
            if layer.stored not in shared:
                _take_scale(fuser, layer, half)
            layer.activation, layer.path = _activation(fuser, layer.nodes[-1].outputs[0])
            step = WIDTH_STEP * (2 if half or layer.weight.dtype.itemsize == 2 else 1)  # 16 bytes
            if layer.width % step or (layer.activation and not _is_gate(fuser, layer.path[-1])):
                _fuse_one(fuser, weights, layer)
            else:
                siblings[operand(node), layer.depth, predicates[node]].append(layer)
    for layers in siblings.values():
        if len(layers) == 1:
            _fuse_one(fuser, weights, layers[0])
        else:
            _pack(fuser, weights, layers)
    join_packed_matmuls(fuser, predicates)


def _layer(fuser: Fuser, node: ir.Node) -> _Layer | None:
    weight, options = stored(node.inputs[1]), attributes(node)
    if weight is None or weight.ndim != 2 or not fuser.on_gpu(node) or dtype(operand(node)) not in LAYER_TYPES:
        return None
    if options.get("transA") or options.get("alpha", 1) != 1 or options.get("beta", 1) != 1:
        return None
    layer = _Layer([node], operand(node, 1), weight, bool(options.get("transB")))

    if len(node.inputs) > 2 and (addend := node.inputs[2]):
        layer.bias = addend
        return layer if _is_by_column(addend, layer) else None
    add = fuser.only_reader(node.outputs[0], "Add")
    if add and _is_by_column(addend := other_operand(add, node.outputs[0]), layer):
        layer.nodes, layer.bias = [node, add], addend
    return layer


def _is_by_column(value: ir.Value, layer: _Layer) -> bool:
    array, width = stored(value), layer.width
    fits = array is not None and array.size == width and array.shape[-1:] in ((), (width,))
    return fits and (rank(value) or 0) <= (rank(layer.nodes[0].outputs[0]) or 1)


def _take_scale(fuser: Fuser, layer: _Layer, half: bool) -> None:
    """Folds a layer scale into the weights, which must be the layer's own."""
    mul = fuser.only_reader(y := layer.nodes[-1].outputs[0], "Mul")
    if not mul or not _is_by_column(scale := other_operand(mul, y), layer):
        return
    factors, bias, kind = constant(scale), constant(layer.bias), layer.weight.dtype
    assert factors is not None
    factors, depth_axis = factors.ravel().astype(FLOAT32), int(layer.transposed)
    limits = ml_dtypes.finfo(FLOAT16 if half and kind == FLOAT32 else kind)  # type: ignore[no-untyped-call]
    with np.errstate(all="ignore"):
        largest = apply(lambda w: abs(w).max(depth_axis, initial=0), [layer.weight]).astype(FLOAT64) * abs(factors)
        addend = np.zeros(1) if bias is None else bias.ravel().astype(FLOAT32) * factors
    vanishes = (largest > 0) & (largest < _HEADROOM * float(limits.tiny))
    if vanishes.any() or not np.concatenate([largest, abs(addend)]).max(initial=0) <= float(limits.max):
        fuser.decline("layer scale", mul, f"the scaled weights would be out of the range of {limits.dtype}")
        return

    def scaled(weight: Array) -> Array:
        return (weight.astype(FLOAT32, copy=False) * np.expand_dims(factors, depth_axis)).astype(kind, copy=False)

    layer.weight = derived(scaled, [layer.weight], layer.weight.shape, kind)
    layer.bias = layer.bias and fuser.editor.constant(addend.astype(kind), f"{layer.bias.name}_scaled")
    layer.nodes.append(mul)


def _is_gate(fuser: Fuser, activation: ir.Node) -> bool:
    """A kernel that multiplies by it runs anyway, so joining its matmul to others gains more than an epilogue."""
    return fuser.only_reader(activation.outputs[0], "Mul") is not None


def _activation(fuser: Fuser, y: ir.Value) -> tuple[str, list[ir.Node]]:
    """The epilogue that follows, and the nodes up to it. A Reshape may stand between."""
    path = list(filter(None, [fuser.only_reader(y, "Reshape")]))
    node = fuser.only_reader(path[0].outputs[0] if path else y, "Relu", "Gelu")
    if node and node.op_type == "Gelu" and node.attributes.get_string("approximate") != "tanh":
        fuser.decline("activation epilogue", node, "cuBLASLt's GELU is the tanh form, which differs from this one")
    elif node:
        return "relu" if node.op_type == "Relu" else "gelu_tanh", [*path, node]
    return "", []


class _Weights:
    """Makes each combination of weights once, for models whose layers share them."""

    def __init__(self, fuser: Fuser) -> None:
        self._editor = fuser.editor
        self._made: dict[object, ir.Value] = {}

    def joined(self, layers: list[_Layer]) -> tuple[ir.Value, ir.Value | None]:
        first, key = layers[0], tuple((each.stored, each.transposed) for each in layers)
        if key not in self._made:
            self._made[key] = self._editor.constant(_side_by_side(layers), f"{first.stored.name}_packed")
        if len(layers) == 1 or not any(each.bias for each in layers):
            return self._made[key], first.bias
        biases = [
            np.zeros(each.width, each.weight.dtype) if (bias := constant(each.bias)) is None else bias.ravel()
            for each in layers
        ]
        return self._made[key], self._editor.constant(np.concatenate(biases), f"{first.stored.name}_bias")


def _side_by_side(layers: list[_Layer]) -> Stored:
    first, turned = layers[0], [layer.transposed for layer in layers]
    if len(layers) == 1 and not first.transposed:
        return first.weight

    def join(*weights: Array) -> Array:
        rows = [weight if is_turned else weight.T for weight, is_turned in zip(weights, turned)]
        return (np.concatenate(rows) if len(rows) > 1 else rows[0]).T

    shape = (first.depth, sum(layer.width for layer in layers))
    return derived(join, [layer.weight for layer in layers], shape, first.weight.dtype)


def _fuse_one(fuser: Fuser, weights: _Weights, layer: _Layer) -> None:
    sources, matmul = [*layer.nodes, *layer.path], layer.nodes[0]
    if len(sources) == 1 and matmul.op_type == "MatMul":  # it is prepacked as it is
        return
    inputs = [operand(matmul), *weights.joined([layer])]
    made = [fuser.own("FusedMatMul", inputs, matmul, activation=layer.activation)]
    for reshape in layer.path[:-1]:
        inputs = [made[0].outputs[0], reshape.inputs[1]]
        options = attributes(reshape)
        made.append(fuser.make("Reshape", inputs, reshape.outputs, reshape, version=14, **options))
    fuser.commit("matmul and epilogue", sources, made, {sources[-1].outputs[0]: made[-1].outputs[0]})


def _pack(fuser: Fuser, weights: _Weights, layers: list[_Layer]) -> None:
    first = layers[0].nodes[0]
    matmul = fuser.own("FusedMatMul", [operand(first), *weights.joined(layers)], first, activation="")
    commit_joined(fuser, matmul, [layer.nodes for layer in layers], [layer.width for layer in layers])
