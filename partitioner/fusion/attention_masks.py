"""How much of the making of a mask goes into the fused attention, and what the kernel may assume about masks."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from cpu_ep.dtypes import FLOAT16, FLOATS
from cpu_ep.traits import MOVEMENT

from ..graph.nodes import (
    attribute,
    constant,
    data_inputs,
    dtype,
    has_traits,
    known_dims,
    operand,
    optional_input,
    present_inputs,
    producer,
    rank,
    static_size,
)
from .chain import is_number
from .fuser import Fuser
from .rope_patterns import is_own

MAX_NODES = 32
_MOST_CACHED_BYTES = 16 << 10
# Cheap enough to compute again for each score, rather than store.
CHEAP: tuple[str, ...] = ("Abs", "Add", "Cast", "Mul", "Sub", "Where", "And", "Not", "Or")
CHEAP += ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# With the inputs in which they are, while the others stay fixed.
_MONOTONIC: dict[str, tuple[int, ...]] = dict.fromkeys(
    ("Add", "Sub", "Mul", "Max", "Min", "Sum", "Neg", "Cast", "Tanh"), (0, 1)
)
_MONOTONIC |= {"Div": (0,), "Reshape": (0,), "Where": (1, 2)}

BY_ROW, BY_KEY, BY_SCORE = "BY_ROW", "BY_KEY", "BY_SCORE"
BY_GRID = "BY_GRID"  # by score, but with its queries and its keys each along two axes, as an image's are
TABLE = "TABLE"  # each score picks one element of a row of it


def kind_of(dims: Sequence[int | None] | None) -> str:
    """What an operand varies with. One by key is the same for all heads, so that a group of them can share it."""
    if dims is None:
        return BY_SCORE
    heads, queries, keys = (1, 1, 1, *dims)[-3:]
    return BY_ROW if keys == 1 else BY_KEY if heads == queries == 1 else BY_SCORE


def _by_score(value: ir.Value) -> bool:
    return kind_of(known_dims(value)) == BY_SCORE


def merges_keys(reshape: ir.Node) -> bool:
    """Whether it seems to make one axis of keys out of two. A plan is right even if it does not."""
    before, after = known_dims(operand(reshape)), known_dims(reshape.outputs[0])
    if not before or not after:
        return False
    if before[-1] is not None and after[-1] is not None:
        return before[-1] != after[-1]
    return len(before) >= len(after) + 2 or _is_outer_sum(operand(reshape).producer())


def _is_outer_sum(node: ir.Node | None) -> bool:
    """Of a term for each row of a grid, and one for each column."""
    if node is None or (node.domain, node.op_type) != ("", "Add"):
        return False
    ends = {tuple(size == 1 for size in (known_dims(x) or ())[-2:]) for x in node.inputs}
    return ends == {(False, True), (True, False)}


def _moves(x: ir.Value) -> list[ir.Node]:
    """The nodes that only pick and arrange its elements, the last first."""
    nodes = []
    while (node := x.producer()) and has_traits(node, MOVEMENT) and len(data_inputs(node)) == 1:
        nodes.append(node)
        x = operand(node)
    return nodes


def _behind_moves(x: ir.Value) -> ir.Value:
    return operand(nodes[-1]) if (nodes := _moves(x)) else x


def highest_index(indices: ir.Value) -> int | None:
    """If they are known to be at least 0, their upper limit. Such indices need no check in the kernel."""
    source = _behind_moves(indices)
    if clip := producer(source, "Clip"):
        limits = [constant(optional_input(clip, n)) for n in (1, 2)]
    else:
        limits = [constant(source)]
    if any(each is None or not each.size for each in limits):
        return None
    arrays = [each for each in limits if each is not None]
    return max(int(each.max()) for each in arrays) if all(each.min() >= 0 for each in arrays) else None


def gathering(fuser: Fuser, value: ir.Value) -> list[ir.Node]:
    """The GatherElements along a last axis that makes it, after any Transpose of the last two axes that does."""
    nodes, axes = list[ir.Node](), rank(value) or 0
    if (turn := producer(value, "Transpose")) and list(attribute(turn, "perm") or ()) == [
        *range(axes - 2),
        axes - 1,
        axes - 2,
    ]:
        nodes, value = [turn], operand(turn)
    gather = producer(value, "GatherElements")
    if not gather or axes < 2 or attribute(gather, "axis") not in (-1, axes - 1):
        return []
    return [*nodes, gather] if all(map(fuser.on_gpu, [*nodes, gather])) else []


def sides(fuser: Fuser, work: list[ir.Node], guards: list[ir.Node]) -> list[list[ir.Node]]:
    """The nodes that make masks and biases, and may join the work on the scores. The best choice comes first."""

    def is_private(node: ir.Node, group: list[ir.Node]) -> bool:
        if node.op_type == "Expand":
            return False
        if fuser.formula(node) and len(_tensors(node)) == 1 and not _by_score(node.outputs[0]):
            return True  # the kernel computes it once for each row or key
        widens_a_mask = node.op_type == "Where" and all(is_number(operand(node, n), node) for n in (1, 2))
        return widens_a_mask or not fuser.escapes(node.outputs[0], group + guards)

    def saves_storing(node: ir.Node, group: list[ir.Node]) -> bool:
        """Exporters build one mask for all layers from positions and padding, which are far smaller."""
        return is_private(node, group) or (node.op_type in ("Expand", *CHEAP) and _by_score(node.outputs[0]))

    private, deep = _grow(fuser, work, is_private), _grow(fuser, work, saves_storing)
    reads_less = _bytes_a_score([*deep, *work]) < _bytes_a_score([*private, *work])
    return [*[deep] * reads_less, private, []]


def _tensors(node: ir.Node) -> set[ir.Value]:
    return {x for _, x in present_inputs(node) if not is_number(x, node)}


def _bytes_a_score(nodes: list[ir.Node]) -> int:
    """Of the inputs that vary with both the query and the key. The product itself is one, whatever the side."""
    inputs = {x for node in nodes for x in _data(node) if x.producer() not in nodes and _by_score(x)}
    return sum(x.dtype.bitwidth // 8 for x in inputs if x.dtype and not _stays_in_cache(x))


def _stays_in_cache(x: ir.Value) -> bool:
    """It is a small constant, as a short causal mask is once folded, or a view of one element for each distance."""
    if x.const_value is not None:
        return x.const_value.nbytes <= _MOST_CACHED_BYTES
    places = [operand(node, 1) for node in _moves(x) if is_own(node, "StridedGather")]
    return any(is_own(_behind_moves(each).producer(), "Distances") for each in places)


def _data(node: ir.Node) -> list[ir.Value]:
    """The inputs that are read element for element."""
    if node.op_type in ("GatherElements", "Transpose"):
        return []
    return [operand(node)] if node.op_type in ("Expand", "Reshape") else [x for _, x in present_inputs(node)]


def _candidates(fuser: Fuser, value: ir.Value) -> list[ir.Node]:
    """The nodes that make it, if the kernel can do their work; the last first."""
    if nodes := gathering(fuser, value):
        return [] if highest_index(operand(nodes[-1], 1)) is None else nodes
    if (node := producer(value, "Expand", "Reshape", "Div", *CHEAP)) is None or not fuser.on_gpu(node):
        return []
    if node.op_type == "Reshape":
        source = operand(node).producer()
        is_bias = 1 not in (known_dims(value) or (1,))[-2:] and _is_outer_sum(source) and merges_keys(node)
        return [node, source] if source and is_bias and fuser.formula(source) else []
    if node.op_type == "Div" and (dtype(value) not in FLOATS or static_size(operand(node, 1)) != 1):
        return []
    return [node] if node.op_type == "Expand" or fuser.formula(node) else []


def _grow(fuser: Fuser, work: list[ir.Node], takes: Callable[[ir.Node, list[ir.Node]], bool]) -> list[ir.Node]:
    group = list(work)
    for reader in group:
        for value in _data(reader):
            nodes = [node for node in _candidates(fuser, value) if node not in group]
            if len(group) + len(nodes) <= MAX_NODES and all(takes(x, group + nodes[:n]) for n, x in enumerate(nodes)):
                group += nodes
    return group[len(work) :]


def unchecked_gathers(fuser: Fuser, nodes: list[ir.Node]) -> list[ir.Node]:
    """Those that the nodes read, and whose indices may be out of range."""
    found = [each[-1] for node in nodes for x in _data(node) if (each := gathering(fuser, x))]
    return [gather for gather in found if highest_index(operand(gather, 1)) is None]


def largest_product(matmul: ir.Node, work: list[ir.Node]) -> float:
    """If the score is monotonic in the product, the largest that the kernel need consider for a hidden key; else 0."""
    for node in work:
        places = [index for index, value in present_inputs(node) if value.producer() in (matmul, *work)]
        if (
            len(places) != 1
            or places[0] not in _MONOTONIC.get(node.op_type, ())
            or dtype(node.outputs[0]) not in FLOATS
        ):
            return 0
    return 1e5 if dtype(matmul.outputs[0]) == FLOAT16 else 1e30
