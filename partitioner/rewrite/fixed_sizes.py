"""Sizes that the model or an override fixes, for constant folding. What is folded may fix further sizes in turn."""

import numpy as np
import onnx_ir as ir

from cpu_ep import errors
from cpu_ep.dtypes import INT64, Array

from ..graph.nodes import is_one_of, operand, reads_only_shapes, static_size, subgraphs
from ..graph.types import is_tensor
from ..inference.corrections import doubtful_axes
from ..inference.infer import Inference


class FixedSizes:
    """Is shown the nodes in order."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._better_known = set[ir.Value | None]()  # than when the shapes were inferred
        self._doubtful = set[ir.Value | None]()  # whose known sizes a run may contradict

    def note_folded(self, constant: ir.Value) -> None:
        self._better_known.add(constant)

    def refine(self, node: ir.Node) -> None:
        """Infers its shapes again, if its inputs now tell more. Nothing that was known is lost."""
        if node.domain or self._better_known.isdisjoint(node.inputs) or subgraphs(node):
            return
        if all(static_size(y) is not None for y in node.outputs) or not all(map(is_tensor, node.outputs)):
            return
        before = [(y.type, y.shape) for y in node.outputs]
        try:
            self._inference.visit(node)
        except errors.Error:  # it may lie in a branch that never runs, and a run reports it
            for y, (_, shape) in zip(node.outputs, before):
                y.shape = shape
        for y, (kind, shape) in zip(node.outputs, before):
            y.type, y.shape = kind, _merged(shape, y.shape)
            if y.shape is not shape:
                self._better_known.add(y)

    def value(self, node: ir.Node) -> Array | None:
        """The result of a Shape or a Size, or of what picks from those, if it is the same in every run."""
        if self._is_doubtful(node):
            self._doubtful.update(node.outputs)
            return None
        values = self._inference.shape_values
        if reads_only_shapes(node) and node.op_type == "Size":
            return None if (size := static_size(operand(node))) is None else np.array(size, INT64)
        if node.op_type != "Shape" and not any(map(values.follows, node.inputs)):
            return None
        values.visit(node)
        if not values.follows(y := node.outputs[0]) or len(node.outputs) > 1:
            return None
        if not self._better_known.isdisjoint(node.inputs):
            self._better_known.add(y)
        return values.fixed(y)

    def _is_doubtful(self, node: ir.Node) -> bool:
        """As in onnxruntime, an empty part of a Concat may have other sizes than the rest."""
        if not self._doubtful.isdisjoint(node.inputs):
            return True
        if not is_one_of(node, ["Concat"]) or (shape := node.outputs[0].shape) is None or len(shape) < 2:
            return False
        try:
            return bool(doubtful_axes(node, shape))
        except errors.OPERAND_ERRORS:  # a run reports it
            return True


def _merged(old: ir.Shape | None, new: ir.Shape | None) -> ir.Shape | None:
    """`old` itself, unless `new` tells more."""
    if old is None or new is None or len(old) != len(new):
        return new if old is None else old
    dims = [a if isinstance(a, int) or not isinstance(b, int) else b for a, b in zip(old, new)]
    return old if all(isinstance(a, int) == isinstance(b, int) for a, b in zip(old, dims)) else ir.Shape(dims)
