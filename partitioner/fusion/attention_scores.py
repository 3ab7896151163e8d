"""The work on an attention's scores as one chain, and how each of its operands lines up with the scores."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ..graph.nodes import known_dims, operand, present_inputs, producer, static_size
from .attention_masks import BY_GRID, BY_ROW, BY_SCORE, TABLE, highest_index, kind_of, merges_keys
from .chain import Chain, Input, Operand, is_number
from .fuser import Fuser


class Frame(NamedTuple):
    """Values that are broadcast together. Frame 0 enters the last MatMul, and each other a Reshape."""

    parent: int  # the frame that the Reshape's result enters, which comes earlier
    target: int  # among the shapes that are read on the host
    allowzero: int
    expansions: list[int]  # those of the Expands in it


class Reading(NamedTuple):
    """Of an operand. A TABLE is followed by its indices, which pick along its last axis."""

    frame: int
    kind: str
    turned: bool = False  # what is picked is then transposed
    highest: int = 0  # of a TABLE's indices, none of which is negative


class Arrangement(NamedTuple):
    frames: list[Frame]
    operands: list[Reading]
    product: int  # the frame of the first MatMul's result
    softmax: int

    def path(self, frame: int) -> list[int]:
        """From that frame to frame 0."""
        return [frame, *self.path(self.frames[frame].parent)] if frame else [0]


class Scores:
    """Works from the last MatMul back. A value that is met in two frames is two operands."""

    def __init__(
        self,
        fuser: Fuser,
        matmul: ir.Node,
        scalings: Sequence[tuple[ir.Node, ir.Value]],
        nodes: Collection[ir.Node],
        logits: ir.Value,
        mixing: Sequence[ir.Node],
    ) -> None:
        """`nodes` lead to `logits`, and `mixing` from the Softmax on."""
        self._matmul, self._scalings, self._nodes = matmul, scalings, nodes
        self.chain, self.shapes = Chain(fuser, matmul.outputs), list[ir.Value]()
        self.product_frames = list[int]()
        self._frames, self._grids, self._readings = [Frame(0, 0, 0, [])], set[int](), list[Reading]()
        self._known: dict[tuple[ir.Value, int], Operand] = {}
        self._softmax = 0
        for reshape in (node for node in reversed(mixing) if node.op_type == "Reshape"):
            self._softmax = self._frame_before(reshape, self._softmax)
        self._operand(logits, self._softmax)

    @property
    def arrangement(self) -> Arrangement:
        return Arrangement(self._frames, self._readings, self.product_frames[0], self._softmax)

    @property
    def tensors(self) -> int:
        """How many the scores meet, not counting indices and single numbers."""
        tables = sum(each.kind == TABLE for each in self._readings)
        return sum(static_size(x) != 1 for x in self.chain.inputs[1:]) - tables

    def _frame_before(self, reshape: ir.Node, parent: int) -> int:
        self._frames.append(Frame(parent, self._shape(reshape), reshape.attributes.get_int("allowzero", 0), []))
        if merges_keys(reshape):
            self._grids.add(len(self._frames) - 1)
        return len(self._frames) - 1

    def _shape(self, node: ir.Node) -> int:
        self.shapes.append(operand(node, 1))
        return len(self.shapes) - 1

    def _operand(self, value: ir.Value, frame: int) -> Operand:
        if (value, frame) not in self._known:
            self._known[value, frame] = self._new_operand(value, frame)
        return self._known[value, frame]

    def _new_operand(self, value: ir.Value, frame: int) -> Operand:
        node = value.producer()
        if node is self._matmul:
            self.product_frames.append(frame)
            scores: Operand = Input(0)
            for scaling, tensor in self._scalings:
                scores = self._step(scaling, frame, {tensor: scores})
            return scores
        if node is None or node not in self._nodes:
            kind = BY_GRID if frame in self._grids else kind_of(known_dims(value))
            return self._input(value, Reading(frame, BY_ROW if static_size(value) == 1 else kind))
        if node.op_type == "Expand":
            self._frames[frame].expansions.append(self._shape(node))
            return self._operand(operand(node), frame)
        if node.op_type == "Reshape":
            return self._operand(operand(node), self._frame_before(node, frame))
        if node.op_type in ("GatherElements", "Transpose"):
            gather = producer(operand(node), "GatherElements") if node.op_type == "Transpose" else node
            assert gather is not None
            indices, turned = operand(gather, 1), gather is not node
            table = self._input(operand(gather), Reading(frame, TABLE, turned, highest_index(indices) or 0))
            self._input(indices, Reading(frame, BY_SCORE, turned))
            return table
        return self._step(node, frame, {})

    def _input(self, value: ir.Value, reading: Reading) -> Input:
        self.chain.inputs.append(value)
        self._readings.append(reading)
        return Input(len(self._readings))

    def _is_small_input(self, x: ir.Value) -> bool:
        return x.producer() not in (self._matmul, *self._nodes) and kind_of(known_dims(x)) != BY_SCORE

    def _step(self, node: ir.Node, frame: int, given: dict[ir.Value, Operand]) -> Operand:
        others = [x for _, x in present_inputs(node) if x not in given and not is_number(x, node)]
        if not given and len(set(others)) == 1 and self._is_small_input(others[0]):
            given, others = {others[0]: self._new_operand(others[0], frame)}, []  # the kernel applies it as it reads
        return self.chain.add(node, given | {x: self._operand(x, frame) for x in others})
