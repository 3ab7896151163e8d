"""The layout transformation: for a provider that prefers it, layout-sensitive nodes work channels-last."""

from collections.abc import Callable

import onnx_ir as ir

from ..graph.nodes import GROUP_NORMS, LAYOUT_SENSITIVE, NHWC, operand, rank
from ..graph.perms import channels_first, channels_last, perm_of
from .rewriter import Rewriter


def wrap_in_transposes(graph: ir.Graph, is_claimed: Callable[[ir.Node], bool]) -> bool:
    """Changes only the nodes that the provider claims. Returns whether there were any."""
    nodes = [node for node in graph if _is_layout_sensitive(node) and is_claimed(node)]
    # A group norm takes either order, and is wrapped only to let other Transposes through.
    if not nodes or (all(node.op_type in GROUP_NORMS for node in nodes) and not any(map(perm_of, graph))):
        return False
    rewriter = Rewriter(graph)
    for node in nodes:
        _wrap(rewriter, node)
    return True


def _is_layout_sensitive(node: ir.Node) -> bool:
    """A second output, such as MaxPool's indices, would depend on the layout."""
    sensitive = not node.domain and node.op_type in LAYOUT_SENSITIVE and len(node.outputs) == 1
    return sensitive and (rank(operand(node)) or 0) > 2


def _wrap(rewriter: Rewriter, node: ir.Node) -> None:
    axes = rank(operand(node)) or 0
    x = rewriter.transpose(operand(node), channels_last(axes), node)
    wrapped = rewriter.copy(node, [x, *node.inputs[1:]], [channels_last(axes)], node)
    wrapped.domain = NHWC
    rewriter.replace(node.outputs[0], rewriter.transpose(wrapped.outputs[0], channels_first(axes), node), node)
    rewriter.graph.remove(node, safe=True)
