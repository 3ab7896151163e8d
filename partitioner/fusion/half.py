"""`precision=float16`: matmuls run in float16, and the values that flow into them are stored so.

Everything else computes in float32 and converts as it reads and writes. A mask never flows into a matmul, so its
constants keep their values.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import Array
from cpu_ep.shapes.rope import read_heads
from cpu_ep.traits import HALF_SAFE, MATMUL

from ..graph.nodes import attributes, data_inputs, has_traits, is_loop, is_one_of, present_inputs, reads_only_shapes
from ..graph.weights import apply, stored
from .fuser import Fuser
from .norms import NORM_NAMES

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_PACKED = ("MatMulNBits", "MatMulBnb4")  # whose third input holds scales
_REASON = "converts for precision float16"


def convert_to_half(fuser: Fuser) -> None:
    _Conversion(fuser).run()


class _Conversion:
    def __init__(self, fuser: Fuser) -> None:
        self._fuser = fuser
        self._nodes = [node for node in fuser.graph if fuser.is_live(node) and not reads_only_shapes(node)]
        self._reached: dict[ir.Node, set[str]] = {}  # the operators that meet its results, through moves and formulas
        for node in reversed(self._nodes):
            readers = [reader for output in node.outputs for reader in fuser.readers(output) if fuser.is_live(reader)]
            passed = [self._reached[x] for x in readers if fuser.formula(x) or self._is_move(x)]
            self._reached[node] = {reader.op_type for reader in readers}.union(*passed)
        self._inexact: set[ir.Value] = set()  # computed from a float16 value
        self._matmuls = set(filter(self._is_convertible_matmul, self._nodes))
        self._narrowed: set[ir.Value] = set()  # float32 in the model, float16 now
        self._converted: dict[ir.Value, ir.Value] = {}
        self._wanted: set[ir.Value] = set()  # by a matmul, maybe through moves
        for node in reversed(self._nodes):
            if node in self._matmuls or (self._is_move(node) and not self._wanted.isdisjoint(node.outputs)):
                self._wanted.update(x for x in data_inputs(node).values() if not self._reads_cache(node, x))

    def _is_move(self, node: ir.Node) -> bool:
        return has_traits(node, HALF_SAFE) and self._is_float_on_gpu(node)

    def _is_float_on_gpu(self, node: ir.Node) -> bool:
        return self._fuser.on_gpu(node) and node.outputs[0].dtype == FLOAT

    def _is_convertible_matmul(self, node: ir.Node) -> bool:
        if not has_traits(node, MATMUL) or not self._is_float_on_gpu(node):
            return False
        if obstacle := self._obstacle(node):
            self._fuser.decline("float16", node, obstacle)
        return not obstacle

    def _obstacle(self, matmul: ir.Node) -> str:
        if not _weights_fit(matmul):
            return "a weight is too large for float16"
        if matmul.op_type not in ("Attention", *_PACKED) and any(map(_vanishes, matmul.inputs[:2])):
            return "its weights are too small for float16"
        reached = self._reached[matmul]
        if not reached.isdisjoint(("Cos", "Sin")):
            return "it computes angles, such as a position's, which float16 cannot hold"
        if "Softmax" in reached and matmul.op_type == "MatMul" and stored(matmul.inputs[1]) is None:
            return "it computes attention scores, which may overflow"
        return ""

    def _reads_cache(self, node: ir.Node, value: ir.Value | None) -> bool:
        """Attention converts such keys and values as it loads them."""
        return node.op_type == "Attention" and value in node.inputs[1:3] and self._is_cached(value)

    def _is_cached(self, value: ir.Value | None) -> bool:
        while (source := value and value.producer()) and self._is_move(source):
            if source.op_type == "Concat":
                return any(x.is_graph_input() for _, x in present_inputs(source))
            value = source.inputs[0]
        if value and source and (source.domain, source.op_type) == (OWN, "RopeAppend"):
            return read_heads(source.inputs, **attributes(source))[0][value.index() or 0].past is not None
        return isinstance(source, ir.Node) and source.op_type == "SlideCache"

    def run(self) -> None:
        for node in self._nodes:
            self._convert(node)
        graph = self._fuser.graph
        for position, value in enumerate(graph.outputs):
            if value in self._narrowed and (source := value.producer()):
                graph.outputs[position] = self._as(FLOAT, value, source)

    def _convert(self, node: ir.Node) -> None:
        floats = {index: x for index, x in present_inputs(node) if x.dtype == FLOAT or x in self._narrowed}
        data = {index: x for index, x in data_inputs(node).items() if index in floats}
        narrow = [x in self._narrowed for x in data.values()]
        result = node.outputs[0]
        if node in self._matmuls or any(x in self._narrowed or x in self._inexact for x in floats.values()):
            self._inexact.update(node.outputs)
        feeds_a_matmul = result in self._wanted and result.dtype == FLOAT and not result.is_graph_output()
        moves_halves = (
            self._is_move(node) and any(narrow) and (all(narrow) or (feeds_a_matmul and all(map(_fits, data.values()))))
        )
        if node in self._matmuls and any(self._reads_cache(node, x) for x in data.values()):
            node.attributes["in_half"] = ir.Attr("in_half", ir.AttributeType.UNDEFINED, True)
            self._retype(node, {}, [result] * feeds_a_matmul)
        elif node in self._matmuls or moves_halves:
            others = {} if node.op_type == "Attention" else dict.fromkeys(floats, FLOAT)  # it takes any mask
            self._retype(node, others | dict.fromkeys(data, HALF), [y for y in node.outputs if y.dtype == FLOAT])
        elif (node.domain, node.op_type) == (OWN, "RopeAppend"):  # it takes any mix, and a cache keeps its type
            tensors, _, _ = read_heads(node.inputs, **attributes(node))
            wanted = [y for y, each in zip(node.outputs, tensors) if y in self._wanted and not each.past]
            angles = {at: FLOAT for at, x in floats.items() if any(x in (each.cos, each.sin) for each in tensors)}
            self._retype(node, angles, [y for y in wanted if y.dtype == FLOAT and not y.is_graph_output()])
        elif node.domain == OWN and node.op_type in (*NORM_NAMES, "RotaryEmbedding"):  # these take any mix
            parts = {} if node.op_type in NORM_NAMES or len(set(narrow[2:4])) < 2 else {2: FLOAT, 3: FLOAT}
            self._retype(node, parts, [result] * feeds_a_matmul)
        elif is_one_of(node, ["Softmax"]) and self._fuser.on_gpu(node):  # as does this
            self._retype(node, {}, [result] * (feeds_a_matmul and result in self._inexact))
        else:
            self._retype(node, dict.fromkeys(floats, FLOAT), [])
            # An activation is stored once, in float16, for all its readers. An exact value, such as an index, is not.
            if feeds_a_matmul and result in self._inexact and self._fuser.formula(node):
                uses = result.uses()
                self._narrowed.add(half := self._as(HALF, result, node))
                self._wanted.add(half)
                for reader, index in uses:
                    reader.replace_input_with(index, half)

    def _retype(self, node: ir.Node, inputs: dict[int, ir.DataType], narrowed: Collection[ir.Value]) -> None:
        for index, value in present_inputs(node):
            if index in inputs:
                node.replace_input_with(index, self._as(inputs[index], value, node))
        for value in narrowed:
            value.type = ir.TensorType(HALF)
        self._narrowed.update(narrowed)
        if self._fuser.on_gpu(node) and not is_loop(node):
            self._fuser.reclaim(node)

    def _as(self, to: ir.DataType, value: ir.Value, near: ir.Node) -> ir.Value:
        if value.dtype != to and value not in self._converted:
            made: list[ir.Node] = []
            self._converted[value] = self._fuser.cast(value, to, near, made)
            if made:
                self._fuser.insert(made, near, _REASON)
                if source := value.producer():  # before all its readers
                    self._fuser.graph.remove(made)
                    source.append(made)
        return value if value.dtype == to else self._converted[value]


def _weights_fit(matmul: ir.Node) -> bool:
    if matmul.op_type in _PACKED:
        return _fits(matmul.inputs[2], times=1 << matmul.attributes.get_int("bits", 4))
    return all(map(_fits, data_inputs(matmul).values()))


def _fits(value: ir.Value | None, times: int = 1) -> bool:
    weight, limit = stored(value), float(np.finfo(np.float16).max) / times
    return weight is None or apply(_magnitude, [weight]) <= limit


def _vanishes(value: ir.Value | None) -> bool:
    """Such as after a tiny scale was folded into it."""
    return (weight := stored(value)) is not None and 0 < apply(_magnitude, [weight]) < float(np.finfo(np.float16).tiny)


def _magnitude(x: Array) -> float:
    return float(max(x.max(initial=0), -x.min(initial=0)))
