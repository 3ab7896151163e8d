"""RopeAppend: the norms and rotations of Q and K and the new rows of the cache, in one launch (rope_append.cu)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cpu_ep.domains import OWN
from cpu_ep.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, Shape
from cpu_ep.registry import attributes_of
from cpu_ep.shapes import rope as rules
from cpu_ep.shapes.rope import Heads
from cpu_ep.shapes.size import ceil_div, largest, power_of_two_above, smallest

from ...device.module import c_type
from ...lowering import faults
from ...lowering.caches import SHARE, Present, present_of
from ...lowering.formula import lanes_for
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, Unsupported, Update, lowering
from ...lowering.steps import by_lanes
from ...lowering.strides import BLOCK
from ...lowering.structs import struct
from ...lowering.tensor import Tensor
from ..common.rows import WARP
from ..index.indexing import pass_indices

REALS = frozenset({FLOAT32, FLOAT16, BFLOAT16})
_ANY_POSITION = 1 << 62


@struct("rope_append.cu")
class _Strides:
    sample: int
    head: int
    row: int

    @classmethod
    def of(cls, x: Tensor | None) -> _Strides:
        sample, head, row = x.strides[:3] if x else (0, 0, 0)
        return cls(sample=sample, head=head, row=row)


@struct("rope_append.cu")
class _Heads:
    y: Tensor
    x: Tensor | None
    scale: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    positions: Tensor | None
    past: Tensor | None
    y_strides: _Strides
    x_strides: _Strides
    cos_strides: _Strides
    sin_strides: _Strides
    position_strides: _Strides
    past_strides: _Strides
    end_block: int
    samples: int
    heads: int
    head: int
    added: int
    held: int
    written: int
    width: int
    table_rows: int
    position_bytes: int
    counts_on: int
    epsilon: float


@struct("rope_append.cu")
class _Lengths:
    last: Tensor | None
    samples: int
    queries: int
    most: int
    most_rotated: int
    required: int
    updates_past: int
    fault: Tensor | None
    bad_length: int
    bad_position: int
    overwrites: int


@lowering("RopeAppend", since=1, domain=OWN, dtypes=REALS, host=(rules.TOTAL,))
@attributes_of(rules.ATTRIBUTES)
def rope_append(node: NodeInfo, **attributes: Any) -> Lower:
    typed, last_type, _ = rules.read_heads(node.input_types, **attributes)
    results = [dtype or node.dtype for dtype in node.output_types]
    floats = [x for each in typed for x in (each.x, each.scale, each.cos, each.sin, each.past) if x is not None]
    if not REALS.issuperset(floats) or any(each.cos != each.sin for each in typed):
        raise Unsupported("takes floats of up to 32 bits, with cosines and sines of one type")
    most_lanes = lanes_for([*floats, *results])
    listed = " ".join(_listed(n, each, result) for n, (each, result) in enumerate(zip(typed, results)))
    module = node.module("rope_append.cu", f"#define TENSORS(X) {listed}\nconstexpr int MAX_LANES = {most_lanes};\n")
    node.updates += [
        Update(input=n * rules.FIELDS + rules.PAST, output=n, axis=2, may_overwrite=last_type is not None)
        for n, each in enumerate(typed)
        if each.past is not None
    ]

    def lower(recorder: Recorder, *inputs: Any) -> list[Tensor]:
        tensors, last, total = rules.read_heads(inputs, **attributes)
        shared = _Shared(recorder, tensors[0].x.shape, last, None if total is None else rules.total_length(total))
        described = [shared.describe(each, result) for each, result in zip(tensors, results)]
        lanes = (
            most_lanes
            if all(_fits_vectors(each, heads.interleaved, most_lanes) for each, heads in zip(described, tensors))
            else 1
        )
        threads = smallest(power_of_two_above(largest(1, *[each.head for each in described]) // lanes), WARP)
        blocks = 0
        for each in described:
            blocks = each.end_block = blocks + ceil_div(each.samples * each.heads * each.written, BLOCK // threads)
        outputs, operands = [each.y for each in described], (shared.lengths(), *described)
        recorder.launch(module, by_lanes("rope_append", lanes), operands, (blocks,), (threads, BLOCK // threads))
        return outputs

    return lower


def _listed(number: int, heads: Heads[DType], result: DType) -> str:
    types = [c_type(x) for x in (heads.x, heads.scale or heads.x, heads.cos or heads.x, result)]
    angles = ("", rules.TABLE, rules.PAIRS, rules.ELEMENTS).index(
        rules.PAIRS if heads.angles == rules.SHARED else heads.angles
    )
    forms = f"{heads.scale is not None:d}, Angles({angles}), {heads.interleaved == 1:d}, {heads.past is not None:d}"
    return f"X({number}, {', '.join(types)}, {forms})"


class _Shared:
    """What the tensors of one launch have in common: the samples' lengths, and the limits that each sets on them."""

    def __init__(self, recorder: Recorder, queries: Shape, last: Tensor | None, total: int | None) -> None:
        self._recorder, self._last, self._total = recorder, last, total
        self._samples, self._queries = queries[0], queries[2]
        self._most, self._most_rotated, self._required = list[int](), list[int](), -1
        self._updates_past = self._looks_up = False
        if last is not None:
            rules.check_lengths(last.shape, self._samples)

    def describe(self, heads: Heads[Any], result: DType) -> _Heads:
        recorder, past = self._recorder, heads.past
        shape, width = rules.fitted(heads)
        if self._last is not None and shape[2] != self._queries and shape[2]:
            raise ValueError(f"there are {shape[2]} new keys for {self._queries} queries")
        x = self._in_rows(heads.x).broadcast_to(shape)
        if past is None:
            order = x.memory_order(last=3)
            y = recorder.empty(tuple([shape[axis] for axis in order]), result).unpermute(order)
            written = shape[2]
        else:
            y, holds_past, _ = self._present(past, shape)
            written = shape[2] if holds_past else y.shape[2]
            past = None if holds_past else self._in_rows(past)
        cos, sin = (self._angles(each, heads.angles, shape, width) for each in (heads.cos, heads.sin))
        positions, position_bytes, counts_on = self._positions(heads, shape)
        passed = pass_indices(positions)[0] if positions else None
        return _Heads(
            y=y, x=x if x.size else None, scale=heads.scale and recorder.dense(heads.scale), cos=cos, sin=sin,
            positions=passed,  # type: ignore[arg-type]
            past=past if past is None or past.size else y,
            y_strides=_Strides.of(y), x_strides=_Strides.of(x), past_strides=_Strides.of(past),
            cos_strides=_Strides.of(cos), sin_strides=_Strides.of(sin), position_strides=_Strides.of(positions),
            end_block=0, samples=shape[0], heads=shape[1], head=shape[3],
            added=shape[2], held=heads.past.shape[2] if heads.past else 0, written=written if shape[3] else 0,
            width=width, table_rows=cos.shape[2] if cos else 0,
            position_bytes=position_bytes, counts_on=counts_on, epsilon=float(heads.epsilon),
        )  # fmt: skip

    def _in_rows(self, x: Tensor) -> Tensor:
        return x if x.strides[-1] == 1 else self._recorder.dense(x)

    def _present(self, past: Tensor, new: Shape) -> Present:
        recorder, held, added = self._recorder, past.shape[2], new[2]
        length = rules.present_length(past.shape, new, self._total)
        self._most.append(smallest(length, held + added))
        is_shared = recorder.pasts.get(past, (None,))[0] == SHARE
        if not added and length == held and not is_shared:
            return Present(past, holds_past=True)
        present = present_of(recorder, past, 2, length, appends=self._total is None or length == held + added)
        self._updates_past |= is_shared
        if present.is_appended and self._last is not None:
            self._required = held
        return present

    def _angles(self, x: Tensor | None, angles: str, shape: Shape, width: int) -> Tensor | None:
        """With four axes. A table's third is the position."""
        if x is None:
            return None
        if angles == rules.TABLE:
            if not x.shape[0] and shape[2]:
                raise ValueError(rules.BAD_POSITION.format(value=0, limit=0))
            return self._in_rows(x).broadcast_to((*shape[:2], *x.shape))
        size = width if angles == rules.ELEMENTS else width // 2
        return self._in_rows(x.broadcast_to((*x.shape[:-1], size))).broadcast_to((*shape[:3], size))

    def _positions(self, heads: Heads[Any], shape: Shape) -> tuple[Tensor | None, int, bool]:
        """As [batch, 1, length]; the size of one, which is 0 if there are none and -1 for a Range; `counts_on`."""
        if heads.angles != rules.TABLE or heads.cos is None:
            return None, 0, False
        self._looks_up = True
        if (given := heads.positions) is None:
            self._most_rotated.append(heads.cos.shape[0])
            return None, 0, False
        counts_on = given.ndim < 2 or (self._total is not None and self._total == self._queries)
        strides = (0, 0) if counts_on else given.broadcast_strides((shape[0], shape[2]))
        view = given.view((shape[0], 1, shape[2]), (strides[0], 0, strides[1]))
        return view, pass_indices(view)[1] or -1, counts_on

    def lengths(self) -> _Lengths:
        recorder, last = self._recorder, self._last
        checks = [
            recorder.check(complaint)[1] if applies else 0
            for complaint, applies in (
                (rules.BAD_LENGTH, last is not None),
                (rules.BAD_POSITION, self._looks_up),
                (faults.OVERWRITES, last is not None),
            )
        ]
        return _Lengths(
            last=last and recorder.dense(last),
            samples=self._samples,
            queries=self._queries,
            most=smallest(_ANY_POSITION, *(self._most or [self._total or 0])),
            most_rotated=smallest(_ANY_POSITION, _ANY_POSITION, *self._most_rotated),
            required=self._required,
            updates_past=self._updates_past,
            fault=faults.RECORD if any(checks) else None,
            bad_length=checks[0],
            bad_position=checks[1],
            overwrites=checks[2],
        )


def _fits_vectors(heads: _Heads, interleaved: int, lanes: int) -> bool:
    tensors: Sequence[Tensor | None] = (heads.y, heads.x, heads.scale, heads.cos, heads.sin, heads.past)
    rotated = heads.width if interleaved else heads.width // 2
    return heads.head % lanes == 0 and rotated % lanes == 0 and all(x.has_aligned_rows for x in tensors if x)
