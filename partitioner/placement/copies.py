"""Inserts one MemcpyFromHost or MemcpyToHost for each value that is made on one side and read on the other.

Constants need none, since each side that reads one gets its own at load. Feeds and fetches are moved by the run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from ..graph.nodes import LOOP_END, describe, is_loop
from ..graph.report import Argument, Copy, Direction
from ..graph.sizes import describe_size, known_bytes
from .causes import NEEDS, SIZE_REMEDY, Use, host_needs, name_readers, reads_on_host, remedy_for, tell
from .causes import reads_on_device as reads_on_device
from .phases import order_steps
from .roles import Placement, Role

Placements = dict[ir.Node, Placement]
_GREEDY_REMEDY = "the default placement, cpu-preferred, keeps shape arithmetic on the CPU"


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
                copies[host] = _joined(copies[host], copies.pop(node))
    return list(copies.values())


def _joined(copy: Copy, other: Copy) -> Copy:
    """The transfer stays until neither needs it."""
    copy = replace(copy, shared_with=(*copy.shared_with, other.value), sharers=(*copy.sharers, other))
    if other.remedy in copy.remedy:
        return copy
    reason = f"{copy.reason}; as for '{other.value}', {other.reason}"
    return replace(copy, reason=reason, remedy=f"{copy.remedy}, and {other.remedy}")


def _readers(uses: Sequence[Use]) -> str:
    return name_readers([reader for reader, _ in uses])


def describe_copy(value: ir.Value, uses: Sequence[Use], direction: Direction, reason: str, remedy: str) -> Copy:
    readers = list(dict.fromkeys(reader.name or "" for reader, _ in uses))
    return Copy(value.name or "", direction, reason, remedy, describe_size(value), known_bytes(value), readers)


def why_made_on_host(producer: ir.Node, value: ir.Value, origin: Placement) -> tuple[str, str]:
    """A clause, and its remedy."""
    if is_loop(producer) and origin.role is Role.GPU:
        needs = producer.meta[NEEDS].get((value.index() or 0) + 2, [])
        return f"{describe(producer)} carries it on the host, since {tell(needs)}", remedy_for(needs)
    return f"{describe(producer)} runs on the CPU ({origin.reason})", origin.remedy


def _explain_upload(producer: ir.Node, value: ir.Value, uses: Sequence[Use], origin: Placement) -> Copy:
    cause, remedy = why_made_on_host(producer, value, origin)
    reason = f"{cause}, and {_readers(uses)} reads it on the GPU"
    return describe_copy(value, uses, "to_gpu", reason, _GREEDY_REMEDY if origin.small else remedy)


def _explain_download(value: ir.Value, uses: Sequence[Use], placements: Placements, greedy: bool) -> Copy:
    needs, cause = host_needs(uses, placements), "it is computed on the GPU, and "
    readers = {need.reader for need in needs}
    if loop := next((x for x, _ in uses if x not in readers and (is_loop(x) or LOOP_END in x.meta)), None):
        cause += f"{describe(loop)} keeps it on the host, since "
    if greedy:
        needs = [need._replace(remedy=_GREEDY_REMEDY) if need.remedy == SIZE_REMEDY else need for need in needs]
    return describe_copy(value, uses, "to_cpu", cause + tell(needs), remedy_for(needs))
