"""Finds what is done to queries, keys or values before attention: an RMS norm, a rotation, and a Concat to a past."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import FLOAT64, FLOATS
from cpu_ep.shapes.rope import ELEMENTS, Heads, read_heads

from ..graph.nodes import attributes, dtype, known_dims, operand, optional_input, producer, rank
from ..inference.known_values import Evaluator
from ..inference.shape_values import Extent, ShapeValues
from .fuser import Fuser

Perm = tuple[int, ...]
_SAME: Perm = (0, 1, 2, 3)


class _Columns(NamedTuple):
    """A slice of the last axis."""

    whole: ir.Value
    which: range
    node: ir.Node


@dataclass
class Match:
    """`heads` stands for `nodes`, which end in `result`."""

    result: ir.Value
    heads: Heads[ir.Value]
    nodes: list[ir.Node] = field(default_factory=list)
    views: list[ir.Node] = field(default_factory=list)  # that `heads.x` must first pass through, in this order
    angle_perm: Perm = _SAME  # that the cosines and sines must
    launches: int = 0  # that it saves


def is_own(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and (node.domain, node.op_type) == (OWN, op_type)


def _is_last_axis(axis: int | None, x: ir.Value) -> bool:
    return axis is not None and axis in (-1, (rank(x) or 0) - 1)


def _head_size(x: ir.Value) -> int | None:
    return (known_dims(x) or (None,))[-1]


def _is_real(x: ir.Value | None) -> bool:
    return dtype(x) in FLOATS and dtype(x) != FLOAT64


def _uncast(x: ir.Value, nodes: list[ir.Node]) -> ir.Value:
    """The kernel computes in float32, and converts as it reads and writes."""
    while (cast := producer(x, "Cast")) and _is_real(operand(cast)):
        nodes.append(cast)
        x = operand(cast)
    return x


class Matcher:
    def __init__(self, fuser: Fuser) -> None:
        self._fuser = fuser

    def match(self, result: ir.Value) -> Match | None:
        """Takes in as many stages as it can, from the last to the first."""
        if rank(result) != 4 or not _is_real(result):
            return None
        match = Match(result, Heads(result))
        for stage in (self._append, self._rotation, self._norm):
            stage(match)
        return match if match.launches else None

    def _take(self, match: Match, nodes: list[ir.Node], heads: Heads[ir.Value]) -> bool:
        """Unless something else needs what lies between them, or they run on the CPU."""
        fuser, group = self._fuser, [*match.nodes, *nodes]
        inside = (x for node in nodes if node.op_type != "Split" for x in node.outputs if x is not match.result)
        if not all(map(fuser.on_gpu, nodes)) or any(fuser.escapes(x, group) for x in inside):
            return False
        match.nodes, match.heads = group, heads
        match.launches += 1
        return True

    def _append(self, match: Match) -> None:
        concat = producer(match.result, "Concat")
        if not concat or len(concat.inputs) != 2 or concat.attributes.get_int("axis") not in (2, -2):
            return
        if (past := operand(concat)).is_graph_input() and rank(new := operand(concat, 1)) == 4:
            self._take(match, [concat], Heads(new, past=past))

    def _rotation(self, match: Match) -> None:
        nodes = list[ir.Node]()
        views, y = self._transposes(_uncast(match.heads.x, nodes))
        y, perm = _uncast(y, nodes), _SAME
        for view in views:
            perm = tuple(perm[axis] for axis in view.attributes.get_ints("perm") or ())
        found = self._expanded(y, nodes) if not views else None
        found = found or self._partial(y, nodes) or self._spelt_out(y, nodes)
        if found is None or (views and any(rank(x) != 4 for x in (found.cos, found.sin) if x)):
            return
        if self._take(match, [*views, *nodes], found._replace(past=match.heads.past)):
            match.views, match.angle_perm = views, perm

    def _transposes(self, y: ir.Value) -> tuple[list[ir.Node], ir.Value]:
        """Those before `y` that leave the last axis where it is, in the graph's order; and their input."""
        views = list[ir.Node]()
        while (
            (view := producer(y, "Transpose")) and (perm := view.attributes.get_ints("perm")) and list(perm[3:]) == [3]
        ):
            views.insert(0, view)
            y = operand(view)
        return views, y

    def _expanded(self, y: ir.Value, nodes: list[ir.Node]) -> Heads[ir.Value] | None:
        """What a RotaryEmbedding operator has become."""
        if (node := y.producer()) is None or not is_own(node, "RopeAppend"):
            return None
        tensors, last, _ = read_heads(node.inputs, **attributes(node))
        if len(tensors) > 1 or last or tensors[0].past or tensors[0].scale:
            return None
        nodes.append(node)
        return tensors[0]

    def _partial(self, y: ir.Value, nodes: list[ir.Node]) -> Heads[ir.Value] | None:
        """Concat(rotated x[:width], x[width:])."""
        concat, found = producer(y, "Concat"), list[ir.Node]()
        if not concat or len(concat.inputs) != 2 or not _is_last_axis(concat.attributes.get_int("axis"), y):
            return None
        rotated, rest = self._spelt_out(_uncast(operand(concat), found), found), self._columns(operand(concat, 1))
        front = rotated and self._columns(_uncast(rotated.x, found))
        if not (rotated and rest and front) or front.whole is not rest.whole:
            return None
        if (front.which, rest.which) != (range(rotated.width), range(rotated.width, _head_size(rest.whole) or 0)):
            return None
        nodes += [concat, *found, front.node, rest.node]
        return rotated._replace(x=rest.whole)

    def _spelt_out(self, y: ir.Value, nodes: list[ir.Node]) -> Heads[ir.Value] | None:
        """x * cos + turned(x) * sin."""
        if (add := producer(y, "Add")) is None:
            return None
        products = [producer(each, "Mul") for each in add.inputs]
        for plain, turning in itertools.permutations(filter(None, products), 2):
            for side, index in itertools.product(range(2), repeat=2):
                found = [add, plain, turning]
                turned = self._turned(_uncast(operand(turning, index), found), found)
                x, cos, sin = operand(plain, side), operand(plain, 1 - side), operand(turning, 1 - index)
                if turned is None or not (turned.x is x or turned.x is _uncast(x, found)):
                    continue
                if all(_is_real(each) and 0 < (rank(each) or 0) <= 4 for each in (cos, sin)) and cos.dtype == sin.dtype:
                    nodes += found
                    return turned._replace(cos=cos, sin=sin, angles=ELEMENTS)
        return None

    def _turned(self, y: ir.Value, nodes: list[ir.Node]) -> Heads[ir.Value] | None:
        """Concat(-second, first) of x's halves; or of its odd and even elements, on a new axis that is merged again."""
        merge = producer(y, "Reshape")
        concat = producer(operand(merge) if merge else y, "Concat")
        if not concat or len(concat.inputs) != 2:
            return None
        if not _is_last_axis(concat.attributes.get_int("axis"), concat.outputs[0]):
            return None
        found, parts = [concat], [operand(concat), operand(concat, 1)]
        if merge:
            lifts = [producer(each, "Unsqueeze") for each in parts]
            if not all(lift and self._is_new_last_axis(lift) for lift in lifts) or not self.merges_last_two(merge):
                return None
            found += [merge, *filter(None, lifts)]
            parts = [operand(lift) for lift in lifts if lift]
        negation = producer(parts[0], "Neg")
        second, first = negation and self._columns(operand(negation)), self._columns(parts[1])
        if not (negation and first and second) or first.whole is not second.whole or rank(first.whole) != 4:
            return None
        width = self._width(first.whole) or 0
        wanted = (range(0, width, 2), range(1, width, 2)) if merge else (range(width // 2), range(width // 2, width))
        if not width or width % 2 or (first.which, second.which) != wanted:
            return None
        nodes += [*found, negation, first.node, second.node]
        return Heads(first.whole, width=width, interleaved=int(merge is not None))

    def _is_new_last_axis(self, unsqueeze: ir.Node) -> bool:
        axes = unsqueeze.attributes.get_ints("axes") or self._integers(optional_input(unsqueeze, 1))
        return axes is not None and list(axes) in ([-1], [4])

    def merges_last_two(self, reshape: ir.Node) -> bool:
        """If the other sizes changed too, the rows would be those of other heads or tokens."""
        x, y = operand(reshape), reshape.outputs[0]
        if x.shape is None or y.shape is None or (last := len(y.shape) - 1) != len(x.shape) - 2:
            return False
        target = self._shapes.elements(optional_input(reshape, 1))
        kept = [
            (a == b and (isinstance(a, int) or a.value is not None))
            or (target is not None and target[axis] == Extent(x, axis))
            for axis, (a, b) in enumerate(zip(x.shape[:last], y.shape[:last]))
        ]
        pairs = x.shape[last]
        return sum(kept) + (isinstance(pairs, int) and y.shape[last] == 2 * pairs) >= last  # one follows from the rest

    def _width(self, x: ir.Value) -> int | None:
        columns = None if _head_size(x) else self._columns(x)
        return len(columns.which) if columns else _head_size(x)

    def _columns(self, y: ir.Value) -> _Columns | None:
        if (node := producer(y, "Slice", "Split")) is None or (width := self._width(x := operand(node))) is None:
            return None
        if node.op_type == "Split":
            sizes = [_head_size(each) for each in node.outputs]
            if None in sizes or not _is_last_axis(node.attributes.get_int("axis", 0), x):
                return None
            ends = [0, *itertools.accumulate(filter(None, sizes))]
            return _Columns(x, range(*ends[(index := y.index() or 0) : index + 2]), node) if all(sizes) else None
        starts, stops, axes, steps = (self._integers(optional_input(node, index)) for index in range(1, 5))
        steps = steps if optional_input(node, 4) else [1]
        if not (starts and stops and axes and steps) or len(axes) != 1 or not _is_last_axis(axes[0], x) or steps[0] < 1:
            return None
        return _Columns(x, range(width)[starts[0] : stops[0] : steps[0]], node)

    def _integers(self, value: ir.Value | None) -> list[int] | None:
        if value is None:
            return None
        array = value.const_value.numpy() if value.const_value is not None else Evaluator(self._shapes).value(value)
        return None if array is None else array.reshape(-1).tolist()

    @functools.cached_property
    def _shapes(self) -> ShapeValues:
        """Older exporters compute half a head's size from its shape."""
        shapes = ShapeValues()
        for node in self._fuser.graph:
            shapes.visit(node)
        return shapes

    def _norm(self, match: Match) -> None:
        """The views between keep each row whole, so they may as well come before the norm."""
        nodes, heads = list[ir.Node](), match.heads
        views, y = self._transposes(_uncast(heads.x, nodes))
        size = _head_size(y)
        while reshape := producer(y, "Reshape"):
            views.insert(0, reshape)
            y = operand(reshape)
        y = _uncast(y, nodes)
        if heads.scale or (norm := y.producer()) is None or not is_own(norm, "RMSNormalization"):
            return
        x, _, scale, bias = [*norm.inputs, None, None][:4]
        options = attributes(norm)
        if x is None or bias or not (_is_real(x) and _is_real(scale) and _is_last_axis(options["axis"], x)):
            return
        is_over_heads = size is not None and known_dims(scale) == (size,) and _head_size(x) == size
        with_norm = heads._replace(x=x, scale=scale, epsilon=options["epsilon"])
        if is_over_heads and self._take(match, [*views, *nodes, norm], with_norm):
            match.views = [*views, *match.views]

    def with_norm(self, match: Match) -> Match:
        self._norm(match)
        return match
