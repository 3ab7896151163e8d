"""One kernel for a norm and the sum before it: residuals, biases and embedding look-ups, in any mix of types."""

from collections.abc import Sequence

import onnx_ir as ir

from ..graph.nodes import attribute, describe, is_one_of, operand, producer, rank
from ..placement.provider import Refusal
from .fuser import Fuser
from .norm_patterns import Norm, find_norms, take_sum

NORM_NAMES = (
    "LayerNormalization",
    "RMSNormalization",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
    "EmbedLayerNormalization",
)


def fuse_norms(fuser: Fuser) -> None:
    for norm in find_norms(fuser):
        take_sum(fuser, norm)
        gathers = [_lookup(fuser, norm, term) for term in norm.terms]
        inputs = [x for term, gather in zip(norm.terms, gathers) for x in (gather.inputs if gather else (term, None))]
        name = "EmbedLayerNormalization" if any(gathers) else NORM_NAMES[2 * (len(norm.terms) > 1) + (not norm.centred)]
        results = list(filter(None, [norm.y, norm.reused_sum]))
        fused = fuser.own(
            name, [*inputs, norm.scale, norm.bias], norm.nodes[-1], len(results),
            centred=norm.centred, axis=norm.axis, epsilon=norm.epsilon, to=[each.dtype for each in results],
            lookups=[describe(gather) if gather else "" for gather in gathers],
        )  # fmt: skip
        made, outputs = [fused], fused.outputs
        if isinstance(fuser.provider.claim(fused), Refusal):  # it may take one type only
            made, outputs = with_one_type(fuser, fused)
        sources = [*filter(None, gathers), *norm.nodes]
        fuser.commit(norm.name, sources, made, dict(zip(results, outputs)), norm.position)


def _lookup(fuser: Fuser, norm: Norm, term: ir.Value) -> ir.Node | None:
    gather = producer(term, "Gather")
    fits = gather and norm.over_last_axis and looks_up_rows(fuser, gather) and not fuser.escapes(term, norm.nodes)
    return gather if fits else None


def looks_up_rows(fuser: Fuser, node: ir.Node) -> bool:
    is_gather = is_one_of(node, ["Gather"]) and fuser.on_gpu(node)
    return is_gather and rank(operand(node)) == 2 and attribute(node, "axis") in (0, -2)


def with_one_type(fuser: Fuser, node: ir.Node) -> tuple[list[ir.Node], Sequence[ir.Value]]:
    """Makes the node work in the widest of its inputs' float types. Returns it among its Casts, and their results."""
    floats = [(index, x) for index, x in enumerate(node.inputs) if x and x.dtype and x.dtype.is_floating_point()]
    widest = max((x.dtype for _, x in floats if x.dtype), key=lambda dtype: dtype.itemsize)
    made: list[ir.Node] = []
    for index, x in floats:
        node.replace_input_with(index, fuser.cast(x, widest, node, made))
    made.append(node)
    results = []
    for output in node.outputs:
        wanted, output.dtype = output.dtype or widest, widest
        results.append(fuser.cast(output, wanted, node, made))
    return made, results
