"""One launch for all that comes between the projections and an attention: norms, rotations and the cache's new rows."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from cpu_ep.shapes.rope import Heads, read_heads, write_heads
from cpu_ep.traits import MOVEMENT

from ..graph.nodes import attributes, data_inputs, has_traits, operand, producer
from ..placement.predicates import node_predicates
from .fuser import Fuser
from .ranges import through
from .rope_angles import halve_angles
from .rope_patterns import Match, Matcher, is_own

_NAME = "rotary embedding and cache"
_MOST_VIEWS = 12  # between a cache and its attention, which repeat and turn the heads


def fuse_rope(fuser: Fuser) -> None:
    matcher, has_changed = Matcher(fuser), False
    for node in [node for node in fuser.graph if is_own(node, "RopeAppend") and len(node.outputs) > 1]:
        _take_in_norms(fuser, matcher, node)
    attentions = [node for node in fuser.graph if is_own(node, "Attention")]
    predicates = node_predicates(fuser.graph) if attentions else {}
    position = {node: index for index, node in enumerate(fuser.graph)} if attentions else {}
    for attention in attentions:
        found = (_before_views(matcher, operand(attention, index)) for index in range(3))
        matches = list({match.result: match for match in found if match}.values())
        # What only one branch needs must not run outside it.
        matches = [x for x in matches if all(predicates.get(node) == predicates[attention] for node in x.nodes)]
        if sum(match.launches for match in matches) > 1 and _are_independent(matches, position, position[attention]):
            has_changed |= _fuse(fuser, matches)
    if has_changed:
        fuser.graph.sort()
        halve_angles(fuser, matcher)


def _before_views(matcher: Matcher, x: ir.Value) -> Match | None:
    """The match that ends earliest, which leaves the views after it as they are."""
    for _ in range(_MOST_VIEWS):
        node = x.producer()
        if node is None or not has_traits(node, MOVEMENT) or len(data_inputs(node)) != 1 or producer(x, "Gather"):
            return matcher.match(x)
        x = operand(node)
    return None


def _are_independent(matches: Sequence[Match], position: Mapping[ir.Node, int], end: int) -> bool:
    """None may need another's result, or even its shape. They all come before `end`."""
    results, inside = {match.result for match in matches}, {node for match in matches for node in match.nodes}
    seen, pending = set[ir.Node](), [reader for result in results for reader in result.consumers()]
    while pending:
        if (node := pending.pop()) in inside:
            return False
        if node not in seen and position.get(node, 0) < end:
            seen.add(node)
            pending += [reader for output in node.outputs for reader in output.consumers()]
    return True


def _viewed(fuser: Fuser, match: Match, made: list[ir.Node]) -> Heads[ir.Value]:
    heads = match.heads
    x = through(fuser, heads.x, match.views, made)
    if match.angle_perm == tuple(range(4)):
        return heads._replace(x=x)
    op = fuser.builder(match.nodes[0])
    cos, sin = (op.Transpose(each, perm=list(match.angle_perm)) for each in (heads.cos, heads.sin))
    made += op.made
    return heads._replace(x=x, cos=cos, sin=sin)


def _fuse(fuser: Fuser, matches: Sequence[Match], last: ir.Value | None = None, total: ir.Value | None = None) -> bool:
    made = list[ir.Node]()
    inputs, options = write_heads([_viewed(fuser, match, made) for match in matches], last, total)
    sources = list(dict.fromkeys(node for match in matches for node in reversed(match.nodes)))
    fused = fuser.own("RopeAppend", inputs, sources[-1], len(matches), **options)
    for output, match in zip(fused.outputs, matches):
        output.dtype = match.result.dtype or ir.DataType.UNDEFINED
    results = {match.result: output for match, output in zip(matches, fused.outputs)}
    return fuser.commit(_NAME, sources, [*made, fused], results, before=matches[0].nodes[0])


def _take_in_norms(fuser: Fuser, matcher: Matcher, node: ir.Node) -> None:
    """Those before a GroupQueryAttention, which a model builder leaves outside it for some providers."""
    tensors, last, total = read_heads(node.inputs, **attributes(node))
    matches = [matcher.with_norm(Match(result, heads, [node])) for heads, result in zip(tensors, node.outputs)]
    if any(match.launches for match in matches):
        _fuse(fuser, matches, last, total)
