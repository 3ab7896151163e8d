"""Where onnx refuses what the kernels take, or infers another shape. Rewrites trust every size that is known."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from cpu_ep import errors
from cpu_ep.shapes.axes import normal_axis, range_length, slice_ranges
from cpu_ep.shapes.einsum import parse
from cpu_ep.shapes.resizing import scaled_extent
from cpu_ep.shapes.windows import ConvOptions, PoolOptions
from cpu_ep.type_rules import broadcast_dim

from ..graph.nodes import attributes, constant, known_dims, operand, opset, optional_input, present_inputs

_STAND_IN = 1 << 40  # for an unknown size: every window fits it


def adapt_inputs(node: ir.Node, types: dict[str, onnx.TypeProto], data: dict[str, onnx.TensorProto]) -> None:
    """Changes what onnx will be told of the inputs: their types, and the contents of those that are constant."""
    names = [value.name or "" for _, value in present_inputs(node)]
    match node.op_type:
        case "STFT" if len(dims := types[names[0]].tensor_type.shape.dim) == 2:
            dims.add(dim_value=1)  # PyTorch exports a real signal without its last axis, and onnxruntime accepts that
        case "GroupNormalization" if opset(node) < 21:  # its parameters are for groups, not channels
            for name in set(names[1:]) - {names[0]}:
                types[name].tensor_type.ClearField("shape")
        case "BlackmanWindow" | "HammingWindow" | "HannWindow" | "TopK":  # a count of 0 gives an empty result
            if (count := constant(node.inputs[-1])) is not None and count.size == 1 and count.item() == 0:
                data.clear()
        case "Range":  # a vector of one counts as a scalar
            for tensor in (tensor for tensor in data.values() if tensor.dims == [1]):
                tensor.ClearField("dims")
        case "Pad" if (axes := optional_input(node, 3)) and axes.dtype == ir.DataType.INT32:
            data.pop(axes.name or "", None)


def correct_shape(node: ir.Node) -> None:
    if not node.domain and (correct := _CORRECTIONS.get(node.op_type)) and (shape := node.outputs[0].shape) is not None:
        try:
            correct(node, shape)
        except errors.OPERAND_ERRORS:
            return  # a run reports it


def _resize(node: ir.Node, shape: ir.Shape) -> None:
    """onnx scales in float64, which can give one less than the kernels' float32."""
    options, dims = attributes(node), known_dims(node.inputs[0])
    scales = options.get("scales", constant(node.inputs[:3][-1]))  # in every opset, the last of the first three
    if scales is None or dims is None:
        return
    for axis, scale in zip(options.get("axes") or range(len(dims)), np.ravel(scales).tolist()):
        if (extent := dims[axis]) is not None and 0 < scale * extent < 2**62:
            shape[axis] = scaled_extent(extent, scale)


def _range(node: ir.Node, shape: ir.Shape) -> None:
    """onnx subtracts in the operands' own type, and may count one more or less."""
    operands = [array for array in map(constant, node.inputs) if array is not None]
    if len(operands) == 3:
        shape[0] = range_length(*operands)


def _slice(node: ir.Node, shape: ir.Shape) -> None:
    """For onnx, one that runs backwards to the largest integer is empty."""
    if (steps := constant(optional_input(node, 4))) is None or not (steps < 0).any():
        return
    (starts, ends, axes), dims = map(constant, node.inputs[1:4]), known_dims(node.inputs[0])
    if starts is None or ends is None or dims is None or (axes is None and node.inputs[3]):
        return
    for axis, taken in slice_ranges(tuple(size or 0 for size in dims), starts, ends, axes, steps).items():
        if dims[axis] is not None:
            shape[axis] = taken.length


def _squeeze(node: ir.Node, shape: ir.Shape) -> None:
    """onnx takes an empty list of axes to drop none, and not all of size 1."""
    axes = constant(given) if (given := optional_input(node, 1)) else node.attributes.get_ints("axes")
    if axes is not None and not np.size(axes):
        dims = known_dims(node.inputs[0])
        node.outputs[0].shape = None if dims is None or None in dims else ir.Shape([n for n in dims if n != 1])


def _concat(node: ir.Node, shape: ir.Shape) -> None:
    """An empty input has no say in the other sizes. One that may be empty is not trusted for a size of 1."""
    for axis, is_told in doubtful_axes(node, shape).items():
        if shape[axis] == 1 or not is_told:
            shape[axis] = None


def doubtful_axes(concat: ir.Node, shape: ir.Shape) -> dict[int, bool]:
    """Those whose known size no input vouches for that surely has elements; and whether one that may have does."""
    along, found = normal_axis(concat.attributes.get_int("axis", 1), len(shape)), {}
    parts = [dims for dims in map(known_dims, concat.inputs) if dims and dims[along] != 0]
    for axis in range(len(shape)):
        telling = [dims for dims in parts if dims[axis] is not None]
        is_sure = len(telling) == len(parts) or any(dims[along] for dims in telling)
        if axis != along and not is_sure and isinstance(shape[axis], int):
            found[axis] = bool(telling)
    return found


def _einsum(node: ir.Node, shape: ir.Shape) -> None:
    """onnx gives a label the size that it has first, even a 1 that is broadcast."""
    shapes = [operand(node, index).shape or ir.Shape([]) for index in range(len(node.inputs))]
    inputs, output = parse(node.attributes.get_string("equation", ""), tuple(map(len, shapes)))
    sizes = [dict(zip(labels, each)) for labels, each in zip(inputs, shapes)]
    for axis, label in enumerate(output):
        if shape[axis] == 1:
            shape[axis] = broadcast_dim(each.get(label, 1) for each in sizes)


def _prelu(node: ir.Node, shape: ir.Shape) -> None:
    """As in onnxruntime, the slope may widen the input."""
    if (slope := known_dims(node.inputs[1])) is not None:
        rank = max(len(slope), len(shape))
        own, other = ([*[1] * (rank - len(each)), *each] for each in (shape, slope))
        node.outputs[0].shape = ir.Shape([b if a == 1 else a for a, b in zip(own, other)])


def _windowed(node: ir.Node, inferred: ir.Shape) -> None:
    """Before opset 22 onnx counts a last window that starts in the padding. For a ConvTranspose it adds
    `output_padding` to a SAME size, and drops the spatial axes if `output_shape` is smaller than the input.
    """
    if (dims := known_dims(node.inputs[0])) is None or len(inferred) < 2:
        return
    try:
        sizes = _windowed_sizes(node, [_STAND_IN if size is None else size for size in dims[2:]])
    except ValueError:  # a run reports what is wrong
        sizes = None
    spatial = [
        sizes[axis] if sizes and (size is not None or "output_shape" in node.attributes) else None
        for axis, size in enumerate(dims[2:])
    ]
    for output in node.outputs:
        output.shape = ir.Shape([inferred[0], inferred[1], *spatial])


def _windowed_sizes(node: ir.Node, extents: Sequence[int]) -> list[int] | None:
    options = attributes(node)
    if node.op_type != "ConvTranspose":
        pooling = PoolOptions(**{name: options[name] for name in PoolOptions._fields if name in options})
        return [each.outputs for each in pooling.window((1, 1, *extents))]
    kernel = options.get("kernel_shape") or (known_dims(node.inputs[1]) or ())[2:]
    if None in kernel:
        return None
    geometry = ConvOptions(**{name: options[name] for name in ConvOptions._fields if name in options})._replace(group=1)
    return [each.extent for each in geometry.transposed_window((1, 1, *extents), (1, 1, *kernel), None)]


_CORRECTIONS: dict[str, Callable[[ir.Node, ir.Shape], None]] = {
    **dict.fromkeys(("AveragePool", "ConvTranspose", "LpPool", "MaxPool"), _windowed),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Concat": _concat,
    "Einsum": _einsum,
    "PRelu": _prelu,
    "Range": _range,
    "Slice": _slice,
    "Squeeze": _squeeze,
}
