"""What follows a convolution: a residual and a ReLU go to the library, and other work is left ready to join a chain."""

from collections.abc import Sequence
from math import prod

import numpy as np
import onnx_ir as ir

from cpu_ep.dtypes import FLOAT32, FLOAT64
from cpu_ep.shapes.windows import ConvOptions

from ..graph.nodes import (
    NHWC,
    attribute,
    attributes,
    constant,
    dtype,
    known_dims,
    operand,
    optional_input,
    other_operand,
    producer,
    rank,
)
from ..graph.perms import invert, source_of
from ..rewrite.fold_into_conv import batch_norm_terms
from .chain import Step
from .epilogues import chain_of, function_of
from .fuser import Fuser

_NAME = "convolution and epilogue"
_MOST_REPEATS = 2.25  # of an activation that is computed at each load: a 3x3 kernel at stride 2


def fuse_convolutions(fuser: Fuser) -> None:
    for node in filter(fuser.on_gpu, fuser.nodes("BatchNormalization")):
        _open_batch_norm(fuser, node)
    for node in filter(fuser.on_gpu, fuser.nodes("ConvTranspose")):
        _detach_bias(fuser, node)
    for node in filter(fuser.on_gpu, fuser.nodes("Conv")):
        _skip_zeros(fuser, node)
        dims = known_dims(operand(node, 1))
        if dims and len(dims) > 2 and dims[0] and dims[1] and (bias := _bias(fuser, node, dims[0])):
            depthwise = attribute(node, "group") > 1 and dims[1] == 1
            (_fuse_depthwise if depthwise else _fuse_epilogue)(fuser, node, bias)


def along_channels(node: ir.Node, axes: int) -> tuple[int, ...]:
    """The shape in which a vector broadcasts along the channels of the node's result, which has that many axes."""
    return (-1,) if node.domain == NHWC else (-1, *[1] * (axes - 2))


def _is_read_by_a_formula(fuser: Fuser, node: ir.Node) -> bool:
    return any(map(fuser.formula, fuser.readers(node.outputs[0])))


def _open_batch_norm(fuser: Fuser, node: ir.Node) -> None:
    x, terms = operand(node), batch_norm_terms(node)
    if terms and (rank(x) or 0) >= 2 and (fuser.formula(x.producer()) or _is_read_by_a_formula(fuser, node)):
        op = fuser.builder(node)
        real = FLOAT64 if dtype(x) == FLOAT64 else FLOAT32
        mean, factor, addend = (each.astype(real).reshape(along_channels(node, rank(x) or 0)) for each in terms)
        y = op.Add(op.Mul(op.Sub(op.cast(x, ir.DataType.from_numpy(real)), mean), factor), addend)
        y = op.cast(y, x.dtype)
        fuser.commit("batch norm as arithmetic", [node], op.made, {node.outputs[0]: y})


def _detach_bias(fuser: Fuser, node: ir.Node) -> None:
    """The library has no epilogue for a transposed convolution, so its bias costs a kernel, which can be the next."""
    bias, dims = constant(optional_input(node, 2)), known_dims(operand(node, 1))
    if bias is None or not dims or len(dims) < 3 or not _is_read_by_a_formula(fuser, node):
        return
    if bias.shape == ((dims[1] or 0) * attribute(node, "group"),):
        op = fuser.builder(node)
        plain = fuser.remake(node, node.inputs[:2], node.outputs)
        y = op.Add(plain.outputs[0], bias.reshape(along_channels(node, len(dims))))
        fuser.commit("bias left to the next kernel", [node], [plain, *op.made], {node.outputs[0]: y})


def _skip_zeros(fuser: Fuser, conv: ir.Node) -> None:
    """To add zeros, as a WaveNet with no speaker does, is only to broadcast."""
    y = conv.outputs[0]
    if (add := fuser.only_reader(y, "Add")) is None:
        return
    zeros, perm = source_of(other_operand(add, y))
    filled = producer(zeros, "ConstantOfShape")
    if filled and not np.any(attributes(filled).get("value", 0)) and len(perm) in (0, rank(y)):
        op = fuser.builder(add)
        result = op.Expand(op.Transpose(y, perm=invert(perm)) if perm else y, operand(filled))
        result = op.Transpose(result, perm=perm) if perm else result
        fuser.commit("sum with zeros", [add], op.made, {add.outputs[0]: result})


def _bias(fuser: Fuser, conv: ir.Node, filters: int) -> ir.Value:
    """cuDNN fuses nothing without one."""
    return optional_input(conv, 2) or fuser.editor.constant(np.zeros(filters, dtype(operand(conv))))


def fused_conv(
    fuser: Fuser,
    conv: ir.Node,
    inputs: list[ir.Value],
    relu: bool = False,
    chain: Sequence[Step] = (),
    before: Sequence[Step] = (),
) -> ir.Node:
    options, nhwc = ConvOptions(**attributes(conv)), conv.domain == NHWC
    return fuser.own("FusedConv", inputs, conv, options=options, nhwc=nhwc, relu=relu, chain=chain, before=before)


def _fuse_epilogue(fuser: Fuser, conv: ir.Node, bias: ir.Value) -> None:
    sources, inputs, y = [conv], [operand(conv), operand(conv, 1), bias], conv.outputs[0]
    add = fuser.only_reader(y, "Add", "Sum")
    if add and len(add.inputs) == 2 and may_be_alike(y, residual := other_operand(add, y)):
        sources.append(add)
        inputs[2:] = _addends(fuser, conv, bias, residual)
    if relu := fuser.only_reader(sources[-1].outputs[0], "Relu"):
        sources.append(relu)
    if len(sources) > 1:
        fused = fused_conv(fuser, conv, inputs, relu=relu is not None)
        fuser.commit(_NAME, sources, [fused], {sources[-1].outputs[0]: fused.outputs[0]})


def _addends(fuser: Fuser, conv: ir.Node, bias: ir.Value, residual: ir.Value) -> list[ir.Value]:
    """A transposed convolution's bias joins this one's, so that its sum need not be stored for the residual's sake."""
    add = producer(residual, "Add")
    if add and producer(operand(add), "ConvTranspose") and _is_by_channel(operand(add, 1), conv):
        own, other = constant(bias), constant(add.inputs[1])
        if own is not None and other is not None and own.shape == (other.size,):
            with np.errstate(all="ignore"):
                both = own + other.ravel()
            if np.isfinite(both).all() and may_be_alike(conv.outputs[0], operand(add)):
                return [fuser.editor.constant(both, f"{conv.name}_bias"), operand(add)]
    return [bias, residual]


def may_be_alike(y: ir.Value, residual: ir.Value) -> bool:
    ours, theirs = known_dims(y), known_dims(residual)
    if residual is y or ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(a == b or (None in (a, b) and 1 not in (a, b)) for a, b in zip(ours, theirs))


def _fuse_depthwise(fuser: Fuser, conv: ir.Node, bias: ir.Value) -> None:
    """Its kernel is our own, so it takes any function of the result, also one that quantises."""
    views, before = _views(fuser, conv), _activation_before(fuser, conv)
    y = [conv, *views][-1].outputs[0]
    after = function_of(fuser, y, lambda x: not views and _is_by_channel(x, conv))
    if views and not (after and after[-1].outputs[0].dtype == y.dtype):
        views, after, y = [], [], conv.outputs[0]
    if not before and not after:
        return
    x, chain = operand([*before, conv][0]), chain_of(fuser, y, after)
    inputs = [x, operand(conv, 1), bias]
    if vectors := [each.ravel() for each in map(constant, chain.inputs[1:]) if each is not None]:
        inputs.append(fuser.editor.constant(np.stack(vectors), f"{conv.name}_vectors"))
    made = [fused_conv(fuser, conv, inputs, chain=chain.steps, before=chain_of(fuser, x, before).steps)]
    for view in views:
        made.append(fuser.remake(view, [made[-1].outputs[0], *view.inputs[1:]], view.outputs))
    sources = [*before, conv, *views, *after]
    fuser.commit(_NAME, sources, made, {sources[-1].outputs[0]: made[-1].outputs[0]})


def _views(fuser: Fuser, conv: ir.Node) -> list[ir.Node]:
    """Those that follow it, such as the Slice of a causal convolution. An activation may as well come before them."""
    nodes = [conv]
    while view := fuser.only_reader(nodes[-1].outputs[0], "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"):
        nodes.append(view)
    return nodes[1:]


def _is_by_channel(x: ir.Value, conv: ir.Node) -> bool:
    """Whether it is a constant with one number for each filter, such as a PReLU's slopes."""
    filters, *others = known_dims(operand(conv, 1)) or ()
    dims, axes = known_dims(x) or (), 1 + len(others)
    wanted = tuple(filters if dim < 0 else dim for dim in along_channels(conv, axes))
    fits = (1,) * (axes - len(dims)) + dims == (1,) * (axes - len(wanted)) + wanted
    return fits and x.const_value is not None and x.dtype == conv.outputs[0].dtype


def _activation_before(fuser: Fuser, conv: ir.Node) -> list[ir.Node]:
    """One that would be a pass of its own after a library's convolution, if few windows read each element."""
    x, taps = operand(conv), prod(dim or 0 for dim in (known_dims(operand(conv, 1)) or ())[2:])
    node = x.producer()
    if not node or not 0 < taps <= _MOST_REPEATS * prod(attribute(conv, "strides") or ()) or fuser.escapes(x, [conv]):
        return []
    source = node.inputs[0] if node.inputs and fuser.formula(node) else None
    if not source or not producer(source, "Conv") or source.dtype != x.dtype or x in conv.inputs[1:]:
        return []
    return [node] if function_of(fuser, source) == [node] else []
