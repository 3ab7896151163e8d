"""Turns each scatter that spells `x[a:b, i] = v` into an Assign, which needs no tensor of indices.

Exporters make a line of indices for each axis, broadcast the lines to a grid, and join them along a last axis.
PyTorch's newer one spells a single index as a ScatterElements whose indices are all the same.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import INT64, Array
from cpu_ep.shapes.scatter import MOST_ASSIGNED_AXES

from ..graph.builder import NodeBuilder
from ..graph.editing import Editor, release
from ..graph.nodes import (
    attribute,
    attributes,
    constant,
    dtype,
    is_one_of,
    known_dims,
    operand,
    optional_input,
    present_inputs,
    producer,
    rank,
    reads_only_shapes,
    shape_source,
    static_size,
)
from ..inference.infer import Inference
from ..inference.targets import is_shape_of

Bounds = Sequence[Any]  # of one axis, as Assign takes them: values, or numbers that become constants
_DEEPEST = 12  # nodes between a shape and an index
_ARITHMETIC = ("Add", "Cast", "Div", "Gather", "Mod", "Mul", "Neg", "Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze")


def find_assignments(graph: ir.Graph) -> None:
    editor, inference = Editor(graph), Inference()
    for node in [node for node in graph if is_one_of(node, ["ScatterElements", "ScatterND"])]:
        data, indices, updates = (operand(node, index) for index in range(3))
        if attribute(node, "reduction") != "none" or not 0 < (rank(data) or 0) <= MOST_ASSIGNED_AXES:
            continue
        if rank(updates) not in (None, rank(data)):
            continue
        op = NodeBuilder(editor, node, node.prepend, inference.visit)
        if (axes := _grid(indices) if node.op_type == "ScatterND" else _plane(op, node)) is None:
            continue
        (result,) = op.add(
            "Assign", [data, updates, *(bound for bounds in axes for bound in bounds)], {}, domain=OWN, name=node.name
        )
        editor.replace_node(node, [result])
        release([indices])


def _plane(op: NodeBuilder, scatter: ir.Node) -> list[Bounds] | None:
    """Of a ScatterElements that writes at one index of its axis."""
    updates, axis = operand(scatter, 2), attribute(scatter, "axis")
    dims = known_dims(updates) or ()
    if not -len(dims) <= axis < len(dims) or dims[axis] != 1:
        return None
    if (index := _only_index(operand(scatter, 1), updates)) is None:
        return None
    shape = op.Shape(updates)
    return [
        (None, index, None, None) if each == axis % len(dims) else (op.Gather(shape, each), None, None, None)
        for each in range(len(dims))
    ]


def _only_index(indices: ir.Value, updates: ir.Value) -> ir.Value | int | None:
    if (array := constant(indices)) is not None:
        is_uniform = array.size and array.shape == known_dims(updates) and array.min() == array.max()
        return int(array.min()) if is_uniform else None
    spread = producer(indices, "Expand")
    if spread is None or rank(indices) != rank(updates) or not is_shape_of(spread.inputs[1], updates):
        return None
    index = operand(spread)
    return index if static_size(index) == 1 and _follows_from_shapes(index) else None


def _grid(indices: ir.Value) -> list[Bounds] | None:
    depth = (rank(indices) or 0) - 1
    if not 0 < depth <= MOST_ASSIGNED_AXES or dtype(indices) != INT64:
        return None
    if (array := constant(indices)) is not None:
        return _constant_grid(list(np.moveaxis(array, -1, 0)), array.shape[:-1]) if array.shape[-1] == depth else None
    if depth == 1:
        return [bounds] if (bounds := _line(indices, 0, 2)) else None
    joined = producer(indices, "Concat")
    if joined is None or len(joined.inputs) != depth or attribute(joined, "axis") not in (-1, depth):
        return None
    spreads = [_spread(operand(joined, axis), depth) for axis in range(depth)]
    lines, targets = [x for x, _ in filter(None, spreads)], [target for _, target in filter(None, spreads)]
    if len(lines) < depth:
        return None
    if all(x.const_value is not None for x in (*lines, *targets)):  # a grid too large to have been folded
        arrays, shapes = [np.asarray(constant(x)) for x in lines], [np.asarray(constant(x)).tolist() for x in targets]
        return _constant_grid(arrays, tuple(shapes[0])) if shapes == shapes[:1] * depth else None
    if not all(_is_shape_of_sum(target, lines) for target in set(targets)):
        return None
    axes = [bounds for axis, x in enumerate(lines) if (bounds := _line(x, axis, depth))]
    return axes if len(axes) == depth else None


def _spread(column: ir.Value, depth: int) -> tuple[ir.Value, ir.Value] | None:
    """The line that a column of the indices repeats, and the shape to which it is broadcast."""
    lifted = producer(column, "Unsqueeze")
    if lifted is None or (spread := producer(lifted.inputs[0], "Expand")) is None:
        return None
    axes = attributes(lifted).get("axes", constant(optional_input(lifted, 1)))
    if axes is None or np.ravel(axes).tolist() not in ([-1], [depth]) or known_dims(spread.inputs[1]) != (depth,):
        return None
    target = operand(spread, 1)
    # PyTorch lets -1 stand for 1 here, which no size is.
    choice = producer(target, "Where")
    test = producer(choice.inputs[0], "Equal") if choice else None
    if choice and test and _is_minus_one(operand(test, 1)) and _is_same_shape(operand(test), operand(choice, 2)):
        target = operand(choice, 2)
    return operand(spread), target


def _is_same_shape(a: ir.Value, b: ir.Value) -> bool:
    if (array := constant(a)) is None:
        return a is b and producer(a, "Shape") is not None
    return np.array_equal(array, np.asarray(constant(b))) and bool((array >= 0).all())


def _is_minus_one(value: ir.Value) -> bool:
    def is_all(x: ir.Value, number: int) -> bool:
        fill = producer(x, "ConstantOfShape")
        array = attributes(fill).get("value") if fill else constant(x)
        return array is not None and bool((array == number).all())

    product = producer(value, "Mul")
    return is_all(operand(product), 1) and is_all(operand(product, 1), -1) if product else is_all(value, -1)


def _is_shape_of_sum(target: ir.Value, lines: Sequence[ir.Value]) -> bool:
    """Adding the lines is how PyTorch finds the shape that they have together."""
    total, left = shape_source(target), list(lines)
    if total is None:
        return False
    while len(left) > 1 and (step := producer(total, "Add")) and _is_same(operand(step, 1), left[-1]):
        total, left = operand(step), left[:-1]
    if (folded := constant(total)) is not None and all(x.const_value is not None for x in left):
        return _fits([np.asarray(constant(x)).shape for x in left], folded.shape)
    return len(left) == 1 and total is left[0]


def _is_same(a: ir.Value, b: ir.Value) -> bool:
    """For the purpose of a sum's shape."""
    return a is b or (static_size(a) is not None and known_dims(a) == known_dims(b))


def _fits(shapes: Sequence[tuple[int, ...]], together: tuple[int, ...]) -> bool:
    try:
        return np.broadcast_shapes(*shapes) == together
    except ValueError:
        return False


def _constant_grid(columns: Sequence[Array], shape: tuple[int, ...]) -> list[Bounds] | None:
    if not _fits([column.shape for column in columns], shape) or 0 in shape:
        return None
    axes = []
    for axis, column in enumerate(columns):
        line = np.broadcast_to(column, shape)[tuple(slice(None if each == axis else 1) for each in range(len(shape)))]
        if (bounds := _progression(line.ravel())) is None or (column != line).any():
            return None
        axes.append(bounds)
    return axes


def _progression(line: Array) -> Bounds | None:
    if line.size == 1:
        return None, line.item(), None, None
    if not line.size or line.min() < 0 or line.max() >= 2**62:
        return None
    first, step, last = int(line[0]), int(line[1] - line[0]), int(line[-1])
    return (last + 1, [first], [last + 1], [step]) if step > 0 and (np.diff(line) == step).all() else None


def _line(value: ir.Value, axis: int, depth: int) -> Bounds | None:
    """The value must lie along that one of `depth` axes."""
    dims = known_dims(value)
    if dims is None or len(dims) > depth:
        return None
    if any(size != 1 for each, size in enumerate(dims, depth - len(dims)) if each != axis):
        return None
    while (view := producer(value, "Reshape", "Unsqueeze")) and _cannot_fail(view):
        value = operand(view)
    if (array := constant(value)) is not None:
        return _progression(array.ravel())
    if static_size(value) == 1 and _follows_from_shapes(value):
        return None, value, None, None
    if (part := producer(value, "Slice")) and len(part.inputs) > 2:
        limit, axes = _limit(operand(part)), optional_input(part, 3)
        if limit is None or (axes and np.ravel(np.asarray(constant(axes))).tolist() not in ([0], [-1])):
            return None
        return limit, part.inputs[1], part.inputs[2], optional_input(part, 4)
    return None if (limit := _limit(value)) is None else (limit, None, None, None)


def _cannot_fail(view: ir.Node) -> bool:
    target = constant(optional_input(view, 1))
    return view.op_type == "Unsqueeze" or (
        target is not None and sorted(target.ravel()) == [-1, *[1] * (target.size - 1)]
    )


def _limit(value: ir.Value) -> ir.Value | int | None:
    """The n of `arange(n)`."""
    if (array := constant(value)) is not None:
        return array.size if np.array_equal(array, np.arange(array.size)) else None
    counting = producer(value, "Range")
    if counting is None or not all(static_size(x) == 1 for _, x in present_inputs(counting)):
        return None
    return operand(counting, 1) if constant(counting.inputs[0]) == 0 and constant(counting.inputs[2]) == 1 else None


def _follows_from_shapes(value: ir.Value) -> bool:
    """Any other index would have to be read back."""

    def sources(values: set[ir.Value]) -> Iterator[ir.Value]:
        for x in values:
            if (node := x.producer()) is None:
                yield from [x] * (x.const_value is None or x.const_value.size > MOST_ASSIGNED_AXES)
            elif not reads_only_shapes(node):
                yield from (each for _, each in present_inputs(node)) if node.op_type in _ARITHMETIC else [x]

    pending = {value}
    for _ in range(_DEEPEST):
        pending = set(sources(pending))
    return not pending
