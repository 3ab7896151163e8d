"""Work that depends only on the distance from a query to a key is done once for each distance.

Relative position biases are such: `table[bucket(keys - queries)]`. The matrix is then a view of one line.
"""

import heapq

import onnx_ir as ir

from cpu_ep.dtypes import FLOATS

from ..graph.nodes import (
    attribute,
    attributes,
    constant,
    dtype,
    is_one_of,
    known_dims,
    operand,
    present_inputs,
    producer,
    rank,
    reads_only_shapes,
)
from .chain import is_number
from .fuser import Fuser
from .ranges import is_range, strided_gather, through

_VIEWS = ("Slice", "Squeeze", "Transpose", "Unsqueeze")
_WORTH_IT = ("Clip", "Gather", "Log")  # attention computes cheaper work itself, from the positions


def fuse_distances(fuser: Fuser) -> None:
    for sub in fuser.nodes("Sub"):
        if fuser.on_gpu(sub) and all(is_range(fuser, x) for _, x in present_inputs(sub)) and _is_outer(sub):
            _Region(fuser, sub).fuse()


def _is_outer(sub: ir.Node) -> bool:
    a, b = map(known_dims, sub.inputs)
    return a is not None and b is not None and all(1 in pair for pair in zip(a[::-1], b[::-1]))


class _Region:
    """The values that follow from a difference of two Ranges alone."""

    def __init__(self, fuser: Fuser, sub: ir.Node) -> None:
        self._fuser, self._sub = fuser, sub
        self._layouts = {sub.outputs[0]: sub.outputs[0]}  # for each, the first value that is laid out like it
        self._partial, self._costly = set[ir.Value](), set[ir.Value]()  # behind a Slice; behind work that is worth it
        self._nodes, self._made = [sub], list[ir.Node]()
        self._lines, self._places = dict[ir.Value, ir.Value](), dict[ir.Value, ir.Value]()
        position = {node: index for index, node in enumerate(fuser.graph)}
        pending, seen = [(position[sub], sub)], {sub}
        while pending:
            node = heapq.heappop(pending)[1]
            if node is sub or (self._take(node) and node.op_type != "Gather"):
                for reader in set(fuser.readers(node.outputs[0])) - seen:
                    seen.add(reader)
                    heapq.heappush(pending, (position[reader], reader))

    def _take(self, node: ir.Node) -> bool:
        inputs, y = [x for _, x in present_inputs(node)], node.outputs[0]
        inside = [x for x in inputs if x in self._layouts]
        if not self._fuser.on_gpu(node) or any(producer(x, "Gather") for x in inside):
            return False
        layout, is_partial = self._layouts[inside[0]], not self._partial.isdisjoint(inside)
        if is_one_of(node, _VIEWS):
            fits, layout = inside == inputs[:1], y
        elif is_one_of(node, ["Gather"]):  # a distance that is sliced away must cause no error
            fits = inside == inputs[1:] and attribute(node, "axis") == 0 and not is_partial and bool(rank(inputs[0]))
        else:
            may_fail = is_partial and node.op_type in ("Div", "Mod") and dtype(y) not in FLOATS
            are_alike = (self._layouts.get(x) is layout or self._number(x, node, layout) is not None for x in inputs)
            fits = bool(self._fuser.formula(node)) and not may_fail and all(are_alike)
        if fits:
            self._nodes.append(node)
            self._layouts[y] = layout
            if is_partial or node.op_type == "Slice":
                self._partial.add(y)
            if node.op_type in _WORTH_IT or not self._costly.isdisjoint(inside):
                self._costly.add(y)
        return fits

    def _number(self, x: ir.Value, reader: ir.Node, layout: ir.Value) -> ir.Value | None:
        """The constant, if x is a single number, or one that fills the layout."""
        if (fill := producer(x, "Expand")) and (shape := producer(fill.inputs[1], "Shape")):
            is_alike = attributes(shape) in ({}, {"start": 0}) and self._layouts.get(operand(shape)) is layout
            is_alike &= not producer(operand(shape), "Gather")
            array = constant(operand(fill))
            return operand(fill) if is_alike and array is not None and not array.ndim else None
        return x if is_number(x, reader) else None

    def fuse(self) -> None:
        fuser = self._fuser
        exits = [x for x in self._layouts if x in self._costly and fuser.escapes(x, self._nodes)]
        if not exits:
            return
        distances = fuser.own("Distances", self._sub.inputs, self._sub, outputs=2)
        line, places = distances.outputs
        self._made.append(distances)
        self._lines[self._sub.outputs[0]], self._places[self._sub.outputs[0]] = line, places
        results = {}
        for x in exits:
            inputs = [self._line(x), self._place(self._layouts[x])]
            self._made.append(gather := strided_gather(fuser, inputs, x, self._sub))
            results[x] = gather.outputs[0]
        if fuser.commit("work by distance", self._nodes, self._made, results):
            self._reroute_shapes()
            fuser.graph.sort()

    def _reroute_shapes(self) -> None:
        """So that the old nodes need not stay for their shapes."""
        for x, layout in self._layouts.items():
            if layout in self._places and not producer(x, "Gather"):
                for reader, index in x.uses():
                    if reads_only_shapes(reader):
                        reader.replace_input_with(index, self._places[layout])
        self._fuser.release(*[node for node in self._nodes if node.graph is not None])

    def _place(self, layout: ir.Value) -> ir.Value:
        """For each element, its index in the line."""
        if layout not in self._places:
            view = layout.producer()
            assert view is not None
            self._places[layout] = through(self._fuser, self._place(self._layouts[operand(view)]), [view], self._made)
        return self._places[layout]

    def _line(self, x: ir.Value) -> ir.Value:
        if x not in self._lines:
            node = x.producer()
            assert node is not None
            self._lines[x] = self._line(operand(node)) if node.op_type in _VIEWS else self._along_line(node)
        return self._lines[x]

    def _along_line(self, node: ir.Node) -> ir.Value:
        def converted(x: ir.Value) -> ir.Value:
            if x in self._layouts:
                return self._line(x)
            if node.op_type == "Gather":
                return x
            number = constant(self._number(x, node, self._layouts[node.outputs[0]]))
            assert number is not None
            return self._fuser.editor.constant(number.reshape(()))

        self._made.append(again := self._fuser.remake(node, [x and converted(x) for x in node.inputs], node.outputs))
        rows = (known_dims(node.inputs[0]) or ())[1:] if node.op_type == "Gather" else ()
        again.outputs[0].shape = ir.Shape([None, *rows])
        return again.outputs[0]
