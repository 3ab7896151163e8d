"""Inserts one MemcpyFromHost or MemcpyToHost for each value that is made on one side and read on the other.

Constants need none, since each side that reads one gets its own at load. Feeds and fetches are moved by the run.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from .nodes import describe, reads_only_shapes
from .placement import Placement, Role
from .report import Argument, Copy

Use = tuple[ir.Node, int]  # a reader, and which of its inputs
Placements = dict[ir.Node, Placement]
_GREEDY_REMEDY = "the default placement, cpu-preferred, keeps shape arithmetic on the CPU"


def reads_on_device(placement: Placement, index: int) -> bool:
    return placement.claim is not None and index not in placement.claim.host_inputs


def insert_copies(graph: ir.Graph, placements: Placements, *, greedy: bool) -> tuple[list[Copy], list[Argument]]:
    """Adds the nodes to the graph and to `placements`. Greedy placement passes nothing as an argument."""
    copies, arguments = [], []
    for node in list(graph):
        origin = placements[node]
        for value in node.outputs:
            if origin.role is Role.GPU:
                if uses := [use for use in value.uses() if _reads_on_host(use, placements)]:
                    copies.append(_explain_download(value, uses, placements, greedy))
                    _insert(graph, placements, node, value, uses, copies[-1])
            elif uses := [use for use in value.uses() if reads_on_device(placements[use.node], use.idx)]:
                if origin.small and not greedy:
                    arguments.append(Argument(value.name or "", f"a shape value that {_readers(uses)} reads as data"))
                else:
                    copies.append(_explain_upload(node, value, uses, origin))
                    _insert(graph, placements, node, value, uses, copies[-1])
    return copies, arguments


def _reads_on_host(use: Use, placements: Placements) -> bool:
    reader, index = use
    return not reads_on_device(placements[reader], index) and not reads_only_shapes(reader)


def _insert(
    graph: ir.Graph, placements: Placements, producer: ir.Node, value: ir.Value, uses: Sequence[Use], copy: Copy
) -> None:
    up = copy.direction == "to_gpu"
    twin = ir.Value(name=f"{value.name}@{'gpu' if up else 'cpu'}", type=value.type, shape=value.shape)
    op_type = "MemcpyFromHost" if up else "MemcpyToHost"
    node = ir.Node("", op_type, [value], outputs=[twin], name=f"{op_type}_{value.name}")
    graph.insert_after(producer, node)
    placements[node] = Placement(Role.UPLOAD if up else Role.DOWNLOAD, copy.reason)
    for reader, index in uses:
        reader.replace_input_with(index, twin)
    if not up and value.is_graph_output():  # the caller gets the same download
        for position, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[position] = twin


def _readers(uses: Sequence[Use]) -> str:
    others = len({reader for reader, _ in uses}) - 1
    return describe(uses[0][0]) + (f" (and {others} more)" if others else "")


def _explain_upload(producer: ir.Node, value: ir.Value, uses: Sequence[Use], origin: Placement) -> Copy:
    reason = f"{describe(producer)} runs on the CPU ({origin.reason}), and {_readers(uses)} reads it on the GPU"
    return Copy(value.name or "", "to_gpu", reason, _GREEDY_REMEDY if origin.small else origin.remedy)


def _explain_download(value: ir.Value, uses: Sequence[Use], placements: Placements, greedy: bool) -> Copy:
    reader = placements[uses[0][0]]
    if reader.role is Role.GPU:
        reason = f"it is computed on the GPU, and {_readers(uses)} needs it on the host to decide a size"
        remedy = _GREEDY_REMEDY if greedy else "compute the size from shapes, small constants and small inputs alone"
    else:
        reason = f"it is computed on the GPU, and {_readers(uses)} runs on the CPU ({reader.reason})"
        remedy = reader.remedy
    return Copy(value.name or "", "to_cpu", reason, remedy)
