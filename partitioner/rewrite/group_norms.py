"""PyTorch exports a group norm as an instance norm of [images, groups, rest]. This gives it back its image."""

import numpy as np
import onnx_ir as ir

from cpu_ep.dtypes import Array

from ..graph.builder import NodeBuilder
from ..graph.editing import Editor, release, set_type
from ..graph.nodes import attribute, constant, is_one_of, known_dims, operand, other_operand, producer
from ..inference.targets import is_shape_of, is_size_of, target_sizes


def restore_group_norms(graph: ir.Graph) -> None:
    editor = Editor(graph)
    for norm in [node for node in graph if is_one_of(node, ["InstanceNormalization"])]:
        merge, split = producer(norm.inputs[0], "Reshape"), _only_reader(norm.outputs[0], "Reshape")
        if not merge or not split or len(split.inputs) < 2 or not (groups := _groups(merge)):
            continue
        x, y, parameters = operand(merge), split.outputs[0], norm.inputs[1:]
        if not is_shape_of(split.inputs[1], x) or any(known_dims(each) != (groups,) for each in parameters):
            continue
        y, *folded = _with_affine(y, x, *map(constant, parameters))
        last = y.producer()
        assert last is not None
        op = NodeBuilder(editor, norm, insert=last.prepend)
        options = {"num_groups": groups, "epsilon": float(attribute(norm, "epsilon"))}
        (result,) = op.add("GroupNormalization", [x, *(folded or parameters)], options, name=norm.name)
        editor.replace(y, set_type(result, x.dtype, x.shape))
        release([y])


def _only_reader(value: ir.Value, op_type: str) -> ir.Node | None:
    readers = [node for node, _ in value.uses()]
    return (
        readers[0] if len(readers) == 1 and not value.is_graph_output() and is_one_of(readers[0], [op_type]) else None
    )


def _groups(merge: ir.Node) -> int | None:
    """Their number, if the Reshape keeps the images apart and gives each group whole channels."""
    x, sizes = operand(merge), target_sizes(merge.inputs[1]) if len(merge.inputs) > 1 else None
    dims = known_dims(x)
    if not sizes or len(sizes) < 3 or not dims or len(dims) < 2 or not dims[1]:
        return None
    images, groups = sizes[:2]
    keeps_images = is_size_of(images, x, 0) or (images == 0 and not merge.attributes.get_int("allowzero"))
    return groups if keeps_images and isinstance(groups, int) and groups > 0 and not dims[1] % groups else None


def _with_affine(
    y: ir.Value, x: ir.Value, scale: Array | None, bias: Array | None
) -> tuple[ir.Value] | tuple[ir.Value, Array, Array]:
    """If the norm's own scale and bias do nothing, a Mul and an Add for each channel take their place."""
    dims = known_dims(x)
    if scale is None or bias is None or (scale != 1).any() or bias.any() or not dims:
        return (y,)
    parameters = [np.ones(dims[1] or 0, scale.dtype), np.zeros(dims[1] or 0, bias.dtype)]
    by_channel = (1, dims[1], *[1] * (len(dims) - 2))
    for index, op_type in enumerate(("Mul", "Add")):
        node = _only_reader(y, op_type)
        array = constant(other_operand(node, y)) if node else None
        if node and array is not None and (1,) * (len(dims) - array.ndim) + array.shape == by_channel:
            y, parameters[index] = node.outputs[0], array.ravel()
    return y, parameters[0], parameters[1]
