"""Turns nodes that only rearrange a tensor's rows, as a roll and a window partition do, into one Gather.

The same nodes, applied to the rows' numbers, give its indices. Those depend only on shapes, so they are folded or kept
between runs. A norm that adds the result reads the rows where they are.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from cpu_ep.dtypes import FLOATS, Array

from ..graph.builder import NodeBuilder
from ..graph.editing import Editor
from ..graph.nodes import (
    attribute,
    attributes,
    constant,
    data_readers,
    dtype,
    is_one_of,
    known_dims,
    operand,
    opset,
    optional_input,
    origin,
    rank,
)
from ..graph.report import Declined
from ..inference.infer import Inference

_MOVERS = ("Concat", "Pad", "Reshape", "Slice", "Split", "Transpose")
_NORMS = ("LayerNormalization", "RMSNormalization", "ReduceMean", "Pow")  # or the first node of their spellings
_SHORTEST_ROW = 16  # elements; beside shorter ones, the indices are too much to read
_LONGEST = 32  # nodes
_FILLING = -1  # the number of a row of padding


def gather_rows(graph: ir.Graph, declined: list[Declined]) -> list[ir.Node]:
    """Returns the last node of each chain that it has replaced."""
    editor, replaced = Editor(graph), []
    for chain in _chains(graph):
        if _copies(chain) < (1 if _is_added_before_a_norm(chain[-1].outputs[0]) else 2):
            continue
        if reason := _objection(chain):
            declined.append(Declined("one pass over moved rows", origin(chain[-1])[0], reason))
        else:
            _replace(editor, chain)
            replaced.append(chain[-1])
    return replaced


def _data(node: ir.Node) -> Sequence[ir.Value | None]:
    return node.inputs if node.op_type == "Concat" else node.inputs[:1]


def _chains(graph: ir.Graph) -> list[list[ir.Node]]:
    """Each leads from one tensor to one result, and nothing else reads what lies between."""
    movers = {node: None for node in graph if is_one_of(node, _MOVERS) and _keeps_rows(node)}
    sources, behind = dict[ir.Value | None, ir.Value | None](), dict[ir.Node | None, set[ir.Node]]()
    for node in list(movers):
        found = {sources.get(x, x) for x in _data(node)}
        if len(found) > 1:
            del movers[node]
            continue
        behind[node] = {node}.union(*(behind[x.producer()] for x in _data(node) if x and x in sources))
        for y in node.outputs:
            if len(behind[node]) < _LONGEST and not _is_end(y, movers):
                sources[y] = next(iter(found))
    position = {node: index for index, node in enumerate(movers)}
    ends = [node for node in movers if len(node.outputs) == 1 and _is_end(node.outputs[0], movers)]
    chains = [sorted(behind[end], key=position.__getitem__) for end in ends]
    return [chain for chain in chains if _is_private(chain)]


def _is_end(value: ir.Value, movers: dict[ir.Node, None]) -> bool:
    return value.is_graph_output() or any(reader not in movers for reader in data_readers(value))


def _is_private(chain: list[ir.Node]) -> bool:
    return all(reader in chain for node in chain[:-1] for y in node.outputs for reader in data_readers(y))


def _keeps_rows(node: ir.Node) -> bool:
    """Whether it moves floats, and leaves the last axis alone."""
    dims = [known_dims(x) for x in (*_data(node), *node.outputs)]
    first = dims[0] if dtype(node.inputs[0]) in FLOATS else None
    if not first or not first[-1] or any(not each or len(each) < 2 or each[-1] != first[-1] for each in dims):
        return False
    last = len(first) - 1
    match node.op_type:
        case "Transpose":
            return (attribute(node, "perm") or [0])[-1] == last
        case "Concat" | "Split":
            return attribute(node, "axis") not in (-1, last)
        case "Slice":
            axes = constant(optional_input(node, 3))
            return axes is not None and {-1, last}.isdisjoint(axes.flat)
        case "Pad":
            pads = constant(optional_input(node, 1))
            is_whole = not optional_input(node, 3)
            return is_whole and pads is not None and pads.shape == (2 * len(first),) and not pads[[last, -1]].any()
    return True


def _padding(node: ir.Node) -> Array:
    """For each axis, the most that it adds at either end."""
    pads = constant(node.inputs[1]) if node.op_type == "Pad" else None
    return np.zeros(1) if pads is None else pads.reshape(2, -1).max(0, initial=0)


def _fills(node: ir.Node) -> bool:
    return bool(_padding(node).any()) and attribute(node, "mode") == "constant"


def _copies(chain: Sequence[ir.Node]) -> int:
    """The passes over the data that it takes as it is. A view needs one when axes are merged."""
    count, is_view = 0, False
    for node in chain:
        merges = node.op_type == "Reshape" and (rank(node.outputs[0]) or 0) < (rank(operand(node)) or 0)
        if node.op_type == "Concat" or _padding(node).any() or (merges and is_view):
            count, is_view = count + 1, False
        is_view |= node.op_type in ("Slice", "Split", "Transpose")
    return count


def _is_added_before_a_norm(value: ir.Value) -> bool:
    readers = data_readers(value)
    if len(readers) != 1 or not is_one_of(readers[0], ["Add"]):
        return False
    return any(is_one_of(reader, _NORMS) for reader in readers[0].outputs[0].consumers())


def _objection(chain: Sequence[ir.Node]) -> str:
    if ((known_dims(chain[-1].outputs[0]) or ())[-1] or 0) < _SHORTEST_ROW:
        return f"its rows have fewer than {_SHORTEST_ROW} elements"
    if len(fills := list(filter(_fills, chain))) > 1:
        return "it pads with a constant more than once"
    for pad in fills:
        if not all(size or not added for size, added in zip(known_dims(pad.inputs[0]) or (), _padding(pad))):
            return "it pads an axis that may be empty"
        if (value := optional_input(pad, 2)) and rank(value) != 0:
            return "its padding is no scalar"
    return ""


def _replace(editor: Editor, chain: Sequence[ir.Node]) -> None:
    """The chain stays for as long as its shapes are read, and then launches nothing."""
    x, y = operand(chain[0]), chain[-1].outputs[0]
    op = NodeBuilder(editor, chain[-1], infer=Inference().visit)

    def like(value: ir.Value, numbers: ir.Value) -> ir.Value:
        """With one number in place of each of its rows."""
        numbers = op.Reshape(numbers, op.Concat(op.Shape(value, end=-1), [1], axis=0), allowzero=1)
        numbers.shape = ir.Shape([*list(value.shape or ())[:-1], 1])
        return numbers

    width = (known_dims(x) or ())[-1]
    rows = op.Reshape(x, [-1, width])
    twins = {x: like(x, op.Range(0, op.Gather(op.Shape(rows), 0), 1))}
    for node in chain:
        data = [twins[operand(node, index)] for index in range(len(_data(node)))]
        if node.op_type == "Reshape":
            results = [like(node.outputs[0], *data)]
        else:
            others = [node.inputs[1], _FILLING] if node.op_type == "Pad" else node.inputs[len(data) :]
            results = op.add(node.op_type, [*data, *others], attributes(node), len(node.outputs), opset(node))
        twins |= zip(node.outputs, results)
    result = op.Gather(rows, op.Squeeze(twins[y], [-1]))
    for pad in filter(_fills, chain):
        result = op.Where(op.Equal(twins[y], _FILLING), optional_input(pad, 2) or op.number(0, x), result)
    result.shape = y.shape
    chain[-1].append(op.made)
    editor.replace(y, result)
    for node in op.made:  # some read the chain's own shape
        if result in node.inputs:
            node.replace_input_with(0, y)
