"""Attention: a MatMul, any elementwise work on its scores, a Softmax, and a MatMul with the result.

The work on the scores goes into the kernel as it is, so any scale, mask, bias or cap behaves as in the graph. How
heads are split is no concern here: those nodes are views, and the kernel reads through them. Nor is a Reshape of the
scores: each plan works out what it does.
"""

from collections import deque

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import FLOAT64, FLOATS
from cpu_ep.shapes.seen_keys import Bounds
from cpu_ep.traits import VIEW

from ..graph.nodes import (
    attribute,
    attributes,
    describe,
    dtype,
    has_traits,
    is_one_of,
    known_dims,
    operand,
    other_operand,
    present_inputs,
    producer,
    rank,
    static_size,
)
from .attention_masks import CHEAP, MAX_NODES, largest_product, sides, unchecked_gathers
from .attention_scores import Scores
from .fuser import Fuser, is_widening_cast, scalar

_NAME = "attention"
_MAX_TENSORS, _MAX_OPERANDS = 6, 12  # the latter with indices and single numbers


def fuse_attention(fuser: Fuser) -> None:
    position = {node: index for index, node in enumerate(fuser.graph)}
    softmaxes = [node for node in position if is_one_of(node, ["Softmax"]) or _is_own(node, "SinkSoftmax")]
    for softmax in filter(fuser.is_live, softmaxes):
        scoring, mixing = _scoring(fuser, softmax, position), _mixing(fuser, softmax)
        if not scoring or not mixing:
            continue
        if obstacle := _obstacle(fuser, scoring, softmax, mixing):
            fuser.decline(_NAME, softmax, obstacle)
        else:
            _fuse(fuser, scoring, softmax, mixing, position)


def _is_own(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and (node.domain, node.op_type) == (OWN, op_type)


def _scoring(fuser: Fuser, softmax: ir.Node, position: dict[ir.Node, int]) -> list[ir.Node]:
    """The nearest MatMul, then all nodes between it and the Softmax."""
    pending, passed = deque([operand(softmax)]), set[ir.Node]()
    matmul = None
    while pending and len(passed) < MAX_NODES:
        node = pending.popleft().producer()
        if node is None or node.domain or node in passed:
            continue
        if node.op_type == "MatMul":
            matmul = matmul or node
        elif fuser.formula(node) or node.op_type in ("Reshape", "Div", *CHEAP):
            passed.add(node)
            pending += [value for _, value in present_inputs(node)]
    nodes = [matmul] if matmul else []
    for node in sorted(passed, key=position.__getitem__):
        if any(value.producer() in nodes for _, value in present_inputs(node)):
            nodes.append(node)
    return nodes


def _is_guard(node: ir.Node) -> bool:
    return _is_own(node, "ZeroMaskedRows")


def _mixing(fuser: Fuser, softmax: ir.Node) -> list[ir.Node]:
    """The nodes after the Softmax, up to the MatMul with the values."""
    nodes, weights = list[ir.Node](), softmax.outputs[0]
    while True:
        readers = {node.op_type: node for node in fuser.readers(weights) if not node.domain}
        if (matmul := readers.get("MatMul")) and matmul.inputs[0] is weights:
            return [*nodes, matmul]
        where, test = readers.get("Where"), readers.get("IsNaN")
        if guard := next((node for node in fuser.readers(weights) if _is_guard(node)), None):
            if guard.inputs[0] is not weights:
                return []
            nodes.append(guard)
        elif (
            where and test and where.inputs[::2] == (test.outputs[0], weights) and scalar(where.inputs[1], weights) == 0
        ):
            nodes += [test, where]
        elif (step := readers.get("Cast") or readers.get("Reshape")) and dtype(step.outputs[0]) in FLOATS:
            nodes.append(step)
        else:
            return []
        weights = nodes[-1].outputs[0]


def _values(scoring: ir.Node, mixing: ir.Node) -> ir.Value:
    """A float32 mask makes an exporter widen float16 values, which the kernel can read as they are."""
    v = operand(mixing, 1)
    cast = producer(v, "Cast")
    return operand(cast) if cast and is_widening_cast(cast) and operand(cast).dtype == operand(scoring).dtype else v


def _may_keep_rows(scoring: list[ir.Node], softmax: ir.Node, mixing: list[ir.Node]) -> bool:
    """Whether a row of the product may still be a row at the Softmax, and a matrix a matrix at the last MatMul."""
    if softmax.domain or _by_position(scoring) or any(map(_is_guard, mixing)):
        return False
    product, logits, weights = (
        (None, None, *(known_dims(x) or ())) for x in (scoring[0].outputs[0], operand(softmax), operand(mixing[-1]))
    )
    same = [(product[-1], logits[-1], weights[-1]), (product[-2], weights[-2])]
    return (rank(operand(mixing[-1])) or 0) >= 2 and all(len(set(sizes) - {None}) < 2 for sizes in same)


def _obstacle(fuser: Fuser, scoring: list[ir.Node], softmax: ir.Node, mixing: list[ir.Node]) -> str:
    nodes = [*scoring, softmax, *mixing]
    q, k, v = operand(scoring[0]), operand(scoring[0], 1), _values(scoring[0], mixing[-1])
    axis = -1 if softmax.domain else attribute(softmax, "axis")
    reshape = next((node for node in nodes if node.op_type == "Reshape"), None)
    if reshape and not _may_keep_rows(scoring, softmax, mixing):
        return f"{describe(reshape)} regroups the scores"
    if any((rank(each) or 0) < 2 for each in (q, k, v)):
        return "the queries, keys and values are not known to be matrices"
    if axis not in (-1, (rank(operand(softmax)) or 0) - 1):
        return "the Softmax is not over the keys alone"
    if q.dtype != v.dtype:
        return "the queries and the values have different types"
    if dtype(q) != FLOAT64 and any(dtype(node.outputs[0]) == FLOAT64 for node in nodes):
        return "a part of it is computed in float64"
    if any(x.producer() in scoring for node in filter(_is_guard, mixing) for _, x in present_inputs(node)):
        return "the nearest matmul makes the mask, not the scores"
    for node in nodes[:-1]:
        if fuser.escapes(node.outputs[0], nodes) or node.outputs[0] is mixing[-1].inputs[1]:
            return f"the result of {describe(node)} is needed elsewhere too"
    return ""


def _scaling(fuser: Fuser, x: ir.Value, matmul: ir.Node) -> tuple[ir.Node, ir.Value] | None:
    """A Mul or Div of the queries or keys by one number, which can apply to the scores instead; and its tensor."""
    while len(fuser.readers(x)) == 1 and not x.is_graph_output() and matmul.inputs[0] is not matmul.inputs[1]:
        if (view := x.producer()) and has_traits(view, VIEW):
            x = operand(view)
            continue
        if not (node := producer(x, "Mul", "Div")) or not fuser.on_gpu(node):
            break
        for tensor in map(operand, [node] * 2, range(2 if node.op_type == "Mul" else 1)):
            factor = other_operand(node, tensor)
            adds_no_axis = (rank(factor) or 0) <= min(rank(tensor) or 0, rank(matmul.outputs[0]) or 0)
            if static_size(factor) == 1 and adds_no_axis and factor is not tensor:
                return node, tensor
        break
    return None


def _by_position(scoring: list[ir.Node]) -> tuple[ir.Node, float] | None:
    """The SeenKeys of a last step that masks by position, and the score that it gives to the other keys."""
    last = scoring[-1]
    seen = operand(last).producer() if last.op_type == "Where" else None
    if seen is None or not _is_own(seen, "SeenKeys"):
        return None
    fill = scalar(last.inputs[2], operand(last, 1))
    return None if fill is None else (seen, fill)


def _head_size(q: ir.Value, k: ir.Value, v: ir.Value) -> int | None:
    assert q.shape is not None and k.shape is not None and v.shape is not None
    head = next((size for size in (q.shape[-1], k.shape[-2]) if isinstance(size, int)), None)
    return max(head, v.shape[-1]) if head and isinstance(v.shape[-1], int) else head


def _fuse(
    fuser: Fuser, scoring: list[ir.Node], softmax: ir.Node, mixing: list[ir.Node], position: dict[ir.Node, int]
) -> None:
    (matmul, *work), root = scoring, mixing[-1]
    q, k, v = operand(matmul), operand(matmul, 1), _values(matmul, root)
    bounds, fill, lengths, first, logits = None, 0.0, None, None, operand(softmax)
    if found := _by_position(scoring):
        (seen, fill), logits, work = found, operand(work[-1], 1), work[:-1]
        bounds, (_, _, lengths, first) = Bounds(**attributes(seen)), [*seen.inputs, None][:4]
        if (zeroing := v.producer()) and _is_own(zeroing, "ZeroUnseenRows") and zeroing.inputs[1] is seen.outputs[0]:
            v = operand(zeroing)

    scalings = list(filter(None, (_scaling(fuser, operand(matmul, index), matmul) for index in (0, 1))))
    guards = list(filter(_is_guard, mixing))
    for side in sides(fuser, work, guards):
        scores = Scores(fuser, matmul, scalings, {*side, *work}, logits, mixing)
        if scores.tensors <= _MAX_TENSORS and len(scores.chain.inputs) - 1 <= _MAX_OPERANDS:
            break
    else:
        return fuser.decline(_NAME, softmax, f"the scores meet more than {_MAX_TENSORS} other tensors")
    if len(scores.product_frames) != 1:
        return fuser.decline(_NAME, softmax, "the scores are read in more than one shape")
    for gather in unchecked_gathers(fuser, [*side, *work]):
        fuser.decline("gathered bias", gather, "no Clip keeps its indices within the table")

    sinks = operand(softmax, 1) if softmax.domain else None
    fused = fuser.own(
        "Attention", [q, k, v, lengths, sinks, first, *scores.chain.inputs[1:], *scores.shapes], root,
        chain=scores.chain.steps,
        arrangement=scores.arrangement,
        zero_rows="nan" if any(node.op_type == "IsNaN" for node in mixing) else "masked" if guards else "",
        head=_head_size(q, k, v),
        bounds=bounds,
        fill=fill,
        largest_product=largest_product(matmul, work),
        in_half=False,
        dims=root.outputs[0].shape,
    )  # fmt: skip
    sources = [*(node for node, _ in scalings), *side, *scoring, softmax, *mixing]
    made = [fused]
    result = fuser.cast(fused.outputs[0], root.outputs[0].dtype or ir.DataType.UNDEFINED, root, made)
    if fuser.commit(_NAME, sources, made, {root.outputs[0]: result}):
        position.update(dict.fromkeys(made, position[root]))  # the result may be a later one's bias
        for node, tensor in scalings:
            node.outputs[0].replace_all_uses_with(tensor)
            fuser.release(node)
