"""Squeeze-and-excite: each channel's mean passes through two small layers. The product with it is left to a chain."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from cpu_ep.dtypes import FLOATS, Array

from ..graph.nodes import NHWC, attributes, constant, constant_axes, dtype, known_dims, operand, other_operand, rank
from ..graph.perms import perm_of
from ..graph.weights import Stored, derived, stored
from .epilogues import chain_of, function_of
from .fuser import Fuser
from .parallel_convolutions import constant_layer

MAX_HIDDEN = 512
_NAME = "squeeze-and-excite"
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


class _Dense(NamedTuple):
    """A layer on one vector for each image."""

    nodes: list[ir.Node]
    weight: Stored  # [inputs, outputs] if not `transposed`; it may have more axes, of size 1
    transposed: bool
    bias: Array
    axis: int  # of the channels: 1 or -1

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def depth(self) -> int:
        return self.weight.shape[self.transposed]


def fuse_squeeze_excite(fuser: Fuser) -> None:
    for pool in fuser.nodes("GlobalAveragePool", "ReduceMean"):
        if (axis := _channel_axis(pool)) is None:
            continue
        views, y = _views(fuser, pool.outputs[0])
        first = next(filter(None, (_dense(fuser, reader, y) for reader in fuser.readers(y))), None)
        if not first or not _is_a_vector_each(y, first.axis) or (known_dims(operand(pool)) or ())[axis] != first.depth:
            continue
        hidden = function_of(fuser, first.result)
        reader = fuser.only_reader(hidden[-1].outputs[0], "Conv", "Gemm", "MatMul") if hidden else None
        second = _dense(fuser, reader, hidden[-1].outputs[0]) if reader else None
        wanted = len(first.bias), first.axis, rank(y), y.dtype
        if second and (second.depth, second.axis, rank(second.result), second.result.dtype) == wanted:
            _fuse(fuser, [pool, *views], axis, first, hidden, second)


def _channel_axis(pool: ir.Node) -> int | None:
    """1 or -1, if it averages all axes but the first and that one."""
    axes = rank(operand(pool)) or 0
    if axes < 3 or dtype(operand(pool)) not in FLOATS:
        return None
    if pool.op_type == "GlobalAveragePool":
        return -1 if pool.domain == NHWC else 1
    averaged = sorted(axis + axes * (axis < 0) for axis in constant_axes(pool) or ())
    return 1 if averaged == list(range(2, axes)) else -1 if averaged == list(range(1, axes - 1)) else None


def _is_a_vector_each(value: ir.Value, axis: int) -> bool:
    dims = known_dims(value) or ()
    return len(dims) > 1 and all(dim == 1 for dim in (dims[2:] if axis == 1 else dims[1:-1]))


def _views(fuser: Fuser, y: ir.Value) -> tuple[list[ir.Node], ir.Value]:
    """Those that keep the order of the means, and their result."""
    views = []
    while view := fuser.only_reader(y, "Transpose", *_RESHAPES):
        keeps_images = (perm_of(view) or ())[:1] == (0,) and any(_is_a_vector_each(y, axis) for axis in (1, -1))
        if view.op_type == "Transpose" and not keeps_images:
            break
        views.append(view)
        y = view.outputs[0]
    return views, y


def _dense(fuser: Fuser, node: ir.Node, x: ir.Value) -> _Dense | None:
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.domain not in ("", NHWC) or node.inputs[0] is not x:
        return None
    if node.op_type == "Conv":
        layer = constant_layer(node)
        axis = -1 if node.domain == NHWC else 1
        return _Dense([node], layer.weight, True, layer.bias, axis) if layer and layer.is_pointwise else None
    weight, options, nodes = stored(node.inputs[1]), attributes(node), [node]
    if weight is None or weight.ndim != 2 or not weight.size:
        return None
    if options.get("transA") or options.get("alpha", 1) != 1 or options.get("beta", 1) != 1:
        return None
    transposed, given = bool(options.get("transB")), [*node.inputs, None][2]
    if not given and (add := fuser.only_reader(node.outputs[0], "Add")):
        nodes, given = [node, add], other_operand(add, node.outputs[0])
    width = weight.shape[not transposed]
    bias = constant(given) if given else np.zeros(width, weight.dtype)
    if bias is None or bias.shape not in ((width,), (1, width)):
        return None
    return _Dense(nodes, weight, transposed, bias.ravel(), -1)


def _fuse(
    fuser: Fuser, pooling: list[ir.Node], axis: int, first: _Dense, hidden: list[ir.Node], second: _Dense
) -> None:
    x, gate = operand(pooling[0]), function_of(fuser, second.result)
    gate = gate if gate and gate[-1].outputs[0].dtype == x.dtype else []
    sources = [*pooling, *first.nodes, *hidden, *second.nodes, *gate]
    if len(first.bias) > MAX_HIDDEN:
        return fuser.decline(_NAME, sources[-1], f"its hidden layer is wider than {MAX_HIDDEN}")
    if any(fuser.escapes(node.outputs[0], sources) for node in pooling):
        return fuser.decline(_NAME, sources[-1], "the means are read elsewhere")
    if (known_dims(pooling[-1].outputs[0]) or ())[0] not in (None, (known_dims(x) or ())[0]):
        return fuser.decline(_NAME, sources[-1], "its Reshape fits only one size of batch")
    fused = fuser.own(
        "SqueezeExcite",
        [x, *_parameters(fuser, first), *_parameters(fuser, second)],
        pooling[0],
        axis=axis,
        hidden=chain_of(fuser, first.result, hidden).steps,
        gate=chain_of(fuser, second.result, gate).steps,
        result_rank=rank(second.result),
        result_axis=second.axis,
    )
    fuser.commit(_NAME, sources, [fused], {sources[-1].outputs[0]: fused.outputs[0]})


def _parameters(fuser: Fuser, layer: _Dense) -> list[ir.Value]:
    """The weights as [inputs, outputs], and the bias."""
    name, sides, transposed = layer.nodes[0].name, layer.weight.shape[:2], layer.transposed

    def as_matrix(weight: Array) -> Array:
        return weight.reshape(sides).T if transposed else weight

    matrix = derived(as_matrix, [layer.weight], (layer.depth, len(layer.bias)), layer.weight.dtype)
    return [fuser.editor.constant(matrix, f"{name}_weights"), fuser.editor.constant(layer.bias, f"{name}_bias")]
