"""A residual that no norm has taken is added by the matmul, as its C operand."""

import onnx_ir as ir

from cpu_ep.domains import OWN

from ..graph.nodes import attributes, dtype, is_one_of, operand, optional_input, other_operand, rank
from ..graph.weights import stored
from .convolutions import may_be_alike
from .fuser import Fuser, is_widening_cast
from .matmul import LAYER_TYPES
from .norm_stages import is_row_norm


def fuse_residuals(fuser: Fuser, half: bool) -> None:
    for matmul in [node for node in fuser.graph if _is_linear(node)]:
        if fuser.is_live(matmul) and fuser.on_gpu(matmul) and dtype(matmul.outputs[0]) in LAYER_TYPES:
            _fuse(fuser, matmul, half)


def _is_linear(node: ir.Node) -> bool:
    if (node.domain, node.op_type) == (OWN, "FusedMatMul"):
        return not attributes(node)["activation"]
    return is_one_of(node, ["MatMul"]) and rank(operand(node, 1)) == 2 and stored(node.inputs[1]) is not None


def _fuse(fuser: Fuser, matmul: ir.Node, half: bool) -> None:
    """Under float16 the sum stands between Casts."""
    sources, kind = [matmul], matmul.outputs[0].dtype
    if (cast := fuser.only_reader(matmul.outputs[0], "Cast")) and is_widening_cast(cast):
        sources.append(cast)
    if not (add := fuser.only_reader(y := sources[-1].outputs[0], "Add")):
        return
    sources.append(add)
    if y.dtype != kind and (cast := fuser.only_reader(add.outputs[0], "Cast")):
        sources.append(cast)
    residual, result = other_operand(add, y), sources[-1].outputs[0]
    if not may_be_alike(y, residual) or result.dtype != kind or _is_in_a_chain(fuser, result):
        return
    if (source := residual.producer()) and is_widening_cast(source):
        residual = operand(source)
    elif half and kind and source and is_row_norm(source) and residual.index() == 1 and len(residual.uses()) == 1:
        _store_sum_as(fuser, source, kind)
    if residual.dtype == kind and not _is_in_a_chain(fuser, residual):
        inputs = [*matmul.inputs[:2], optional_input(matmul, 2), residual]
        fused = fuser.own("FusedMatMul", inputs, matmul, activation="")
        fuser.commit("matmul and residual", sources, [fused], {result: fused.outputs[0]})


def _store_sum_as(fuser: Fuser, norm: ir.Node, kind: ir.DataType) -> None:
    """The residual stream ends here, in float16, so its last step loses no range by starting in that."""
    if not norm.outputs[1].is_graph_output():
        norm.outputs[1].type = ir.TensorType(kind)
        fuser.reclaim(norm)


def _is_in_a_chain(fuser: Fuser, value: ir.Value) -> bool:
    """It passes between two elementwise nodes, whose kernel can add at no cost."""
    readers = fuser.readers(value)
    is_inside = len(readers) == 1 and not value.is_graph_output()
    return is_inside and bool(fuser.formula(value.producer()) and fuser.formula(readers[0]))
