"""Inserts one MemcpyFromHost or MemcpyToHost for each value that is made on one side and read on the other.

Constants need none, since each side that reads one gets its own at load. Feeds and fetches are moved by the run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from ..nodes import LOOP_END, describe, is_choice, is_loop, reads_only_shapes
from ..placement import Placement, Role
from ..report import Argument, Copy, Direction
from ..sizes import describe_size, known_bytes
from .phases import order_steps

Use = tuple[ir.Node, int]  # a reader, and which of its inputs
Placements = dict[ir.Node, Placement]
_GREEDY_REMEDY = "the default placement, cpu-preferred, keeps shape arithmetic on the CPU"


def reads_on_device(placement: Placement, index: int) -> bool:
    return placement.claim is not None and index not in placement.claim.host_inputs


def reads_on_host(use: Use, placements: Placements) -> bool:
    reader, index = use
    return not reads_on_device(placements[reader], index) and not reads_only_shapes(reader)


def is_made_on_device(value: ir.Value, placements: Mapping[ir.Node, Placement]) -> bool:
    claim = placements[node].claim if (node := value.producer()) else None
    return claim is not None and (not claim.host_outputs or value.index() not in claim.host_outputs)


def insert_copies(
    graph: ir.Graph, placements: Placements, *, greedy: bool, fetches_outputs: bool
) -> tuple[list[Copy], list[Argument]]:
    """Adds the nodes to the graph and to `placements`. Greedy placement passes nothing as an argument."""
    copies, arguments = dict[ir.Node, Copy](), []
    for node in list(graph):
        origin = placements[node]
        for value in node.outputs:
            if is_made_on_device(value, placements):
                if uses := [use for use in value.uses() if reads_on_host(use, placements)]:
                    decides = not greedy and all(placements[use.node].role is not Role.CPU for use in uses)
                    copy = _explain_download(value, uses, placements, greedy)
                    copies[memcpy := _insert(graph, node, value, uses, "MemcpyToHost", "cpu")] = copy
                    placements[memcpy] = Placement(Role.DOWNLOAD, copy.reason, read_back=decides)
                    if fetches_outputs:  # the caller gets the same download
                        for position in [at for at, output in enumerate(graph.outputs) if output is value]:
                            graph.outputs[position] = memcpy.outputs[0]
            elif uses := [use for use in value.uses() if reads_on_device(placements[use.node], use.idx)]:
                if origin.small and not greedy:
                    arguments.append(Argument(value.name or "", f"a shape value that {_readers(uses)} reads as data"))
                else:
                    copy = _explain_upload(node, value, uses, origin)
                    copies[memcpy := _insert(graph, node, value, uses, "MemcpyFromHost", "gpu")] = copy
                    placements[memcpy] = Placement(Role.UPLOAD, copy.reason)
    return _share_read_backs(graph, placements, copies), arguments


def _insert(graph: ir.Graph, producer: ir.Node, value: ir.Value, uses: Sequence[Use], op: str, side: str) -> ir.Node:
    twin = ir.Value(name=f"{value.name}@{side}", type=value.type, shape=value.shape)
    node = ir.Node("", op, [value], outputs=[twin], name=f"{op}_{value.name}")
    graph.insert_after(producer, node)
    for reader, index in uses:
        reader.replace_input_with(index, twin)
    return node


def _share_read_backs(graph: ir.Graph, placements: Placements, copies: dict[ir.Node, Copy]) -> list[Copy]:
    """One entry for each transfer."""
    if sum(placements[node].read_back for node in copies) > 1:
        first: dict[int, ir.Node] = {}
        for node, _, phase in order_steps(graph, placements):
            if placements[node].read_back and (host := first.setdefault(phase, node)) is not node:
                copies[host] = replace(copies[host], shared_with=(*copies[host].shared_with, copies.pop(node).value))
    return list(copies.values())


def _readers(uses: Sequence[Use]) -> str:
    others = len({reader for reader, _ in uses}) - 1
    return describe(uses[0][0]) + (f" (and {others} more)" if others else "")


def describe_copy(value: ir.Value, uses: Sequence[Use], direction: Direction, reason: str, remedy: str) -> Copy:
    readers = list(dict.fromkeys(reader.name or "" for reader, _ in uses))
    return Copy(value.name or "", direction, reason, remedy, describe_size(value), known_bytes(value), readers)


def _explain_upload(producer: ir.Node, value: ir.Value, uses: Sequence[Use], origin: Placement) -> Copy:
    reason = f"{describe(producer)} runs on the CPU ({origin.reason}), and {_readers(uses)} reads it on the GPU"
    if is_loop(producer):
        reason = f"{describe(producer)} carries it on the host, and {_readers(uses)} reads it on the GPU"
        return describe_copy(value, uses, "to_gpu", reason, "use it for neither the loop's condition nor a size")
    return describe_copy(value, uses, "to_gpu", reason, _GREEDY_REMEDY if origin.small else origin.remedy)


def _explain_download(value: ir.Value, uses: Sequence[Use], placements: Placements, greedy: bool) -> Copy:
    reader = placements[uses[0][0]]
    if reader.role is not Role.CPU and (is_choice(uses[0][0]) or is_loop(uses[0][0]) or uses[0][0].meta.get(LOOP_END)):
        reason = f"it is computed on the GPU, and {_readers(uses)} needs it on the host to decide what runs"
        remedy = "compute conditions and trip counts from shapes, small constants and small inputs alone"
    elif reader.role is Role.GPU:
        reason = f"it is computed on the GPU, and {_readers(uses)} needs it on the host to decide a size"
        remedy = _GREEDY_REMEDY if greedy else "compute the size from shapes, small constants and small inputs alone"
    else:
        reason = f"it is computed on the GPU, and {_readers(uses)} runs on the CPU ({reader.reason})"
        remedy = reader.remedy
    return describe_copy(value, uses, "to_cpu", reason, remedy)
