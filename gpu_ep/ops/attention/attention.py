"""Fused attention, on attention.cu."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64, DType
from cpu_ep.registry import Operator
from cpu_ep.shapes.axes import Span, ints
from cpu_ep.shapes.seen_keys import FIRST, KEY_COUNT, LAST_KEY, Bounds, check_lengths
from cpu_ep.shapes.size import aligned, ceil_div, derived, largest, power_of_two_above, smallest
from cpu_ep.traits import MATMUL
from cpu_ep.type_rules import Dims, Typed
from partitioner.fusion.attention_masks import BY_GRID, BY_KEY, BY_ROW
from partitioner.fusion.attention_scores import Arrangement
from partitioner.fusion.chain import Step

from ...lowering import copying
from ...lowering.formula import Numbers, pass_inputs
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, Unsupported, lowering
from ...lowering.steps import Variant
from ...lowering.strides import Axis, Layout, collapse, count, pieces
from ...lowering.structs import struct
from ...lowering.tensor import VECTOR_BYTES, Tensor
from ..elementwise.elementwise import links
from .frames import Frames, with_one_batch
from .score_formula import score_formula
from .score_operands import LONGEST_STEP, NO_GRID, Grid, Tables, as_matrices
from .unfused import Unfused

_REALS = frozenset({FLOAT32, FLOAT16, BFLOAT16})
_Y, _Q, _K, _V, _LENGTHS, _SINKS, _OPERANDS = range(7)  # the kernel's tensors
_FIRST, _FIRST_OPERAND = 5, 6  # of the node's inputs. The shapes of Expands and Reshapes come last.
_WIDEST_HEAD = 256  # that gets a tile of its own size
_WIDEST_TILE = 512  # a wider head takes several passes
_LIKELY_HEADS = (128, _WIDEST_TILE)  # compiled when the size is not known at load
_MOST_POSITIONS = 1 << 30  # rows and keys are counted in 32 bits
_FEW_ROWS, _SLICE_BYTES = 16, 256
_FEW_BLOCKS = 64  # half a card's multiprocessors
_COUNTERS = 256  # for the blocks whose keys are split, or for heads; as many flags follow
_MOST_SPLITS, _MOST_ROWS_TO_SPLIT, _LEAST_KEYS_OF_A_SPLIT = 64, 64, 64
_KEYS_WORTH_SKIPPING = 128
# As in attention_scores.cuh.
_ZERO_ROWS = ("", "nan", "masked")
_ORIGINS = ("", FIRST, LAST_KEY, KEY_COUNT)


@struct("attention_scores.cuh")
class _Problem:
    walk: Layout
    group: int
    queries: int
    keys: int
    head: int
    value_head: int
    first: int
    before: int
    after: int
    last_sees_all: int
    fill: float
    zero_rows: int
    skips: int
    masks_by_member: int
    least_keys: int
    parts: Tensor
    counters: Tensor
    sources: int
    tensors: Sequence[Any]
    member_strides: Sequence[int]
    row_strides: Sequence[int]
    column_strides: Sequence[int]
    numbers: Numbers
    own_numbers: Numbers
    grids: Sequence[Grid]


def _attention_type(q: ir.Value, *others: ir.Value | None, dims: Dims) -> Typed:
    return q.dtype, dims


@lowering(
    "Attention",
    since=1,
    domain=OWN,
    dtypes=_REALS,
    operator=Operator(traits=MATMUL, data=slice(3), infer=_attention_type),
)
def attention(
    node: NodeInfo, *, chain: Sequence[Step], arrangement: Arrangement, zero_rows: str, head: int | None,
    bounds: Bounds | None, fill: float, largest_product: float, in_half: bool, dims: Dims,
) -> Lower:  # fmt: skip
    """softmax(chain(q k, operands)) v, with everything broadcast and reshaped as the `arrangement` says.

    `bounds`, with `lengths` or `first`, give the score `fill` to the keys that SeenKeys would hide. Up to
    `largest_product` the chain is monotonic. `in_half`: multiply in float16, whatever is stored.
    """
    if head is not None and head > _WIDEST_TILE:
        raise Unsupported(f"takes heads of at most {_WIDEST_TILE} elements, not {head}")
    readings, kinds = arrangement.operands, [each.kind for each in arrangement.operands]
    end = _FIRST_OPERAND + len(readings)
    node.host_inputs = frozenset({_FIRST, *range(end, len(node.input_types))})
    formulas, operand_types = links(chain), list(filter(None, node.input_types[_FIRST_OPERAND:end]))
    if any(link.formula.complaint for link in formulas):
        raise Unsupported("cannot report an integer division by zero")
    scans = largest_product > 0 and any(_varies_with_query(node.dims(n)) for n in range(_FIRST_OPERAND, end))
    code, numbers, own_numbers = score_formula(formulas, operand_types, kinds)
    code += (
        f"constexpr int ORIGIN_NUMBER = {_ORIGINS.index(bounds.origin if bounds else '')};\n"
        f"constexpr float PROBE = {float(largest_product * scans)};\n"
        f"constexpr bool HAS_SINKS = {node.has_input(4):d}, ALLOWS_TF32 = {node.multiplies_in_tf32:d};\n"
    )
    tables = Tables(node, readings, operand_types)
    unfused = Unfused(node, formulas, operand_types, bool(zero_rows)) if len(arrangement.frames) > 1 else None
    types = _types(node, in_half)
    sizes = [_Tiles.of(size, types) for size in ([head] if head else _LIKELY_HEADS)]
    modules = {tiles: node.module("attention.cu", code + tiles.code, **types) for tiles in sizes}
    before, after = bounds.reach if bounds else (_MOST_POSITIONS, _MOST_POSITIONS)
    node.state = np.zeros(2 * _COUNTERS, np.uint32)

    def lower(
        recorder: Recorder, counters: Tensor, q: Tensor, turned_k: Tensor, v: Tensor, lengths: Tensor | None = None,
        sinks: Tensor | None = None, first: Any = None, *others: Any,
    ) -> Tensor:  # fmt: skip
        if lengths is not None:
            check_lengths(lengths.shape, q.shape)
            lengths = lengths.view((lengths.shape[0], 1, 1, 1), (lengths.strides[0], 0, 0, 0))
        by_row = [x or recorder.literal(np.zeros((), INT64)) for x in (lengths, sinks)]
        operands = others[: len(readings)]
        frames = Frames(arrangement, q, turned_k, v, by_row, tables.shapes(operands), others[len(readings) :])
        shape, (queries, keys) = frames.result, frames.matrix
        if bounds and (queries, keys) != (q.shape[-2], turned_k.shape[-1]):
            raise ValueError(f"a mask of shape {list(frames.shapes[0])} has more queries or keys than the attention")
        if not keys or 0 in shape:
            return recorder.literal(np.zeros((), node.result_type)).broadcast_to(shape)
        if unfused and not frames.keep_matrices(operands):
            return unfused(recorder, frames, q, turned_k, v, tables.gathered(recorder, operands))

        k = turned_k.permute([*range(turned_k.ndim - 2), -1, -2])
        stacks = [frames.stack(recorder, x, arrangement.product) for x in (q, k)]
        stacks += [frames.stack(recorder, x, 0) for x in (v, *by_row)]
        stacks += [
            frames.stack(recorder, x, each.frame, each.kind == BY_GRID)
            for x, each in zip(tables.checked(recorder, operands), readings)
        ]
        q, k, v, *operands = with_one_batch(recorder, stacks)  # type: ignore[assignment]
        batch = q.shape[:-2]
        q, k = q.broadcast_to((*batch, queries, q.shape[-1])), k.broadcast_to((*batch, keys, k.shape[-1]))
        y = _laid_out_like(recorder, q, aligned(shape[-1], VECTOR_BYTES // node.result_type.itemsize), node.result_type)
        zeros = {x.dtype: recorder.literal(np.zeros((), x.dtype)) for x in (q, k, v)}
        tensors = [y, *[_whole_vectors(recorder, x, zeros[x.dtype]) for x in (q, k, v)]]
        tensors += [x.broadcast_to((*batch, queries, keys)) for x in operands[:2]]
        matrices, grids = as_matrices(recorder, operands[2:], readings, (*batch, queries, keys))
        tensors += matrices
        width, value_width = (smallest(tensors[a].shape[-1], tensors[b].shape[-1]) for a, b in ((_Q, _K), (_Y, _V)))
        tiles = next((each for each in sizes[:-1] if each.head >= largest(width, value_width)), sizes[-1])
        shared = [_K, _V, _LENGTHS, *[n for n, kind in enumerate(kinds, _OPERANDS) if kind == BY_KEY]]
        (group, *members), walk = _split_off_group(
            collapse(tensors[_Y].shape[:-2], *[x.strides[:-2] for x in tensors]), shared
        )
        if largest(group * queries, keys) > _MOST_POSITIONS:
            raise ValueError(f"attention takes at most {_MOST_POSITIONS:,} queries and keys")
        for axes, parts in pieces(walk, tensors):
            heads = count(axes) * ceil_div(value_width, tiles.head)
            grid = _grid(tiles, heads, group * queries, smallest(keys, before + after + queries))
            sources, passed = _pass(parts[_LENGTHS:], [BY_ROW, BY_ROW, *kinds])
            problem = _Problem(
                walk=Layout.of(axes),
                group=group, queries=queries, keys=keys, head=width, value_head=value_width,
                first=0 if first is None else ints(first)[0], before=before, after=after,
                last_sees_all=bounds.last_sees_all if bounds else 0, fill=fill,
                zero_rows=_ZERO_ROWS.index(zero_rows),
                skips=_skips(group * queries, grid.rows, grid.splits, keys) if bounds or scans else 0,
                masks_by_member=any(members[_OPERANDS:]),
                least_keys=grid.least_keys,
                parts=recorder.empty((grid.parts, _FEW_ROWS, tiles.head + 4), FLOAT32),
                counters=counters,
                sources=sources,
                tensors=[*parts[:_LENGTHS], *passed],
                member_strides=members,
                row_strides=[x.strides[-2] for x in tensors],
                column_strides=[x.strides[-1] for x in tensors],
                numbers=numbers, own_numbers=own_numbers,
                grids=[NO_GRID, *grids] if BY_GRID in kinds else [NO_GRID],
            )  # fmt: skip
            kernel = Variant("attention", int, grid.rows)
            recorder.launch(modules[tiles], kernel, (problem,), (grid.blocks, grid.splits), (tiles.threads,))
        return recorder.reshape(y.view((*batch, *shape[-2:]), y.strides), shape)

    return lower


def _types(node: NodeInfo, in_half: bool) -> dict[str, DType]:
    names = {"Query": FLOAT32, "Key": FLOAT32, "Value": FLOAT32, "Length": INT64, "Sink": FLOAT32}
    given = {name: dtype for name, dtype in zip(names, node.input_types) if dtype is not None}
    return names | given | {"T": FLOAT16 if in_half else node.dtype, "Out": node.result_type}


def _varies_with_query(dims: Sequence[int | None] | None) -> bool:
    return dims is None or (len(dims) > 1 and dims[-2] != 1)


class _Tiles(NamedTuple):
    """A module's. A warp keeps the sums of 16 rows, for a slice of the head."""

    head: int
    rows: int  # of a block, at most
    threads: int

    @classmethod
    def of(cls, head: int, types: Mapping[str, DType]) -> "_Tiles":
        if head > _WIDEST_HEAD:
            return cls(_WIDEST_TILE, _FEW_ROWS, 256)
        slices = power_of_two_above(ceil_div(head * types["T"].itemsize, _SLICE_BYTES))
        most_slices = power_of_two_above(
            ceil_div(head * max(types[x].itemsize for x in ("Key", "Value")), _SLICE_BYTES)
        )
        return cls(aligned(head, 16 * most_slices), 64 // slices, 128)

    @property
    def code(self) -> str:
        return (
            f"#define MOST_ROWS {self.rows}\nconstexpr int HEAD = {self.head}, THREADS = {self.threads};\n"
            f"constexpr bool ANY_WIDTH = {self.head == _WIDEST_TILE:d};\n"
        )


def _split_off_group(axes: Sequence[Axis], shared: Sequence[int]) -> tuple[Axis, Sequence[Axis]]:
    """An axis along which the `shared` tensors repeat, so that a block can read them once for all; and the others."""
    single = (1, *[0] * (len(axes[0]) - 1))
    for index, axis in enumerate(axes):
        if not any(axis[1 + n] for n in shared):
            return axis, [*axes[:index], *axes[index + 1 :]] or [single]
    return single, axes


def _pass(tensors: Sequence[Tensor], kinds: Sequence[str]) -> tuple[int, list[Any]]:
    """What is read for each score always comes from memory."""
    sources, passed = pass_inputs(tensors)
    return sources, [word if kind in (BY_ROW, BY_KEY) else x for x, word, kind in zip(tensors, passed, kinds)]


class _Grid(NamedTuple):
    rows: int  # of a block
    blocks: int
    splits: int  # of the keys, at most: the kernel knows how many are live
    least_keys: int  # of a split
    parts: int  # that need room


def _grid(tiles: _Tiles, heads: int, rows: int, keys: int) -> _Grid:
    each = _rows_of_a_block(tiles.rows, heads, rows)
    blocks = heads * ceil_div(rows, each)
    least_keys = aligned(16 * smallest(rows, _FEW_ROWS), _LEAST_KEYS_OF_A_SPLIT)  # which outweigh a part's sums
    splits = _splits(blocks, each, rows, ceil_div(keys, least_keys))
    return _Grid(each, blocks, splits, least_keys, _parts(blocks, splits))


@derived
def _rows_of_a_block(most: int, heads: int, rows: int) -> int:
    return _FEW_ROWS if rows <= _FEW_ROWS or heads * ceil_div(rows, most) < _FEW_BLOCKS else most


@derived
def _splits(blocks: int, rows_of_a_block: int, rows: int, most: int) -> int:
    if rows_of_a_block > _FEW_ROWS or rows > _MOST_ROWS_TO_SPLIT:
        return 1
    return max(min(2 * _COUNTERS // blocks, most, _MOST_SPLITS), 1)


@derived
def _parts(blocks: int, splits: int) -> int:
    return blocks * splits if splits > 1 else 0


@derived
def _skips(rows: int, rows_of_a_block: int, splits: int, keys: int) -> int:
    """Whether blocks leave out the keys that their own rows do not see."""
    return int(rows > rows_of_a_block and splits == 1 and keys > _KEYS_WORTH_SKIPPING)


def _laid_out_like(recorder: Recorder, q: Tensor, width: int, dtype: DType) -> Tensor:
    """In the queries' memory order, joining the heads again is only a view."""
    order = q.memory_order(last=q.ndim - 1)
    return recorder.empty((*[q.shape[axis] for axis in order[:-1]], width), dtype).unpermute(order)


def _whole_vectors(recorder: Recorder, x: Tensor, zero: Tensor) -> Tensor:
    """x with contiguous, aligned rows, padded with zeros if their length is odd."""
    width, lanes = x.shape[-1], VECTOR_BYTES // x.dtype.itemsize
    if width % lanes == 0 and x.strides[-1] == 1 and x.has_aligned_rows and abs(x.strides[-2]) <= LONGEST_STEP:
        return x
    padded = recorder.empty((*x.shape[:-1], lanes * ceil_div(largest(width, 1), lanes)), x.dtype)
    filled, rest = (padded.take(-1, part) for part in (Span(0, width), Span(width, padded.shape[-1] - width)))
    if rest.size:
        recorder.extend(copying.copy_together([(filled, x), (rest, zero.broadcast_to(rest.shape))]))
    else:
        recorder.copy(padded, x)
    return padded
