"""The generator of layer norm, RMS norm and L2 norm kernels (norm.cu)."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

from cpu_ep.dtypes import FLOAT32, DType, Shape
from cpu_ep.shapes.axes import OUT_OF_RANGE, broadcast, normal_axis
from cpu_ep.shapes.size import smallest
from partitioner.fusion.norm_stages import Measure, Stage

from ...device.module import c_type
from ...lowering import faults
from ...lowering.formula import lanes_for, pass_inputs
from ...lowering.recorder import Recorder
from ...lowering.registry import NodeInfo
from ...lowering.steps import by_lanes
from ...lowering.strides import MAX_RANK, Layout, collapse
from ...lowering.structs import struct
from ...lowering.tensor import Tensor
from ..common.rows import row_geometry
from ..index.indexing import pass_indices
from .stages import Stages, narrowed, stand_in

Term = tuple[Tensor, Tensor | None]  # a tensor; or a table, and the indices of its rows


@struct("norm.cu", "Tables.of")
class _Table:
    index_bytes: int
    rows: int
    check: int


@struct("norm.cu")
class _Tables:
    of: Sequence[_Table]


class Norm:
    """Runs stages over rows in one launch. Each operand may have a type of its own."""

    def __init__(
        self,
        node: NodeInfo,
        stages: Sequence[Stage],
        operands: Sequence[DType],
        lookups: Sequence[str],
        *,
        singles: Collection[int] = (),
        axis: int = -1,
        statistics: int = 0,
        reports: bool = False,
    ) -> None:
        """`lookups` names the Gather behind each operand that is looked up. `singles` have one element for each row."""
        self._stages, self._lookups, self._singles = Stages(stages, operands), lookups, singles
        self._axis, self._statistics, self._reports = axis, statistics, reports
        rows = {n: dtype for n, dtype in enumerate(operands) if n not in singles}
        self._lanes = lanes_for([*rows.values(), *self._stages.stored, self._stages.real])
        readers, listed = self._stages.first_readers(), []
        for n, dtype in enumerate(operands):
            kind = "LOOKED_UP" if lookups[n] else "ROW" if n in rows else "SINGLE"
            held = sum(each.itemsize for other, each in rows.items() if readers[other] <= readers[n])
            listed.append(f"X({n}, {c_type(dtype)}, {kind}, {held})")
        code = (
            f"{self._stages.code}#define OPERANDS(X) {' '.join(listed)}\n#define RESULTS before{len(stages)}\n"
            f"constexpr int OPERAND_COUNT = {len(operands)}, MAX_LANES = {self._lanes}, REPORTS = {int(reports)};\n"
        )
        self._module = node.module("norm.cu", code, Real=self._stages.real)

    def __call__(self, recorder: Recorder, operands: Sequence[Term]) -> list[Tensor]:
        """Returns the stages that are stored, then the statistics or the ranges that were asked for."""
        stages, shapes = self._stages.stages, self._stages.shapes(list(map(shape_of, operands)))
        row_axes = len(shapes[0]) - normal_axis(self._axis, len(shapes[0])) if self._axis != -1 else 1
        measured = next(shape for shape, stage in zip(shapes, stages) if stage.measure is not Measure.NOTHING)
        normal_axis(-row_axes, len(measured))
        shape = shapes[-1]
        if 0 in shape and 0 not in shapes[0]:
            operands = [_unless_empty(recorder, each) for each in operands]
            shape = broadcast(*map(shape_of, operands))
        lead, width = shape[:-row_axes], prod(shape[-row_axes:])
        results = [recorder.empty(shape, stage.stored) if stage.stored else None for stage in stages]
        statistics = [recorder.empty(lead + (1,) * row_axes, FLOAT32) for _ in range(self._statistics)]

        walked = [self._walked(recorder, n, each, shape, len(lead)) for n, each in enumerate(operands)]
        axes = collapse(lead, *[x.strides[: len(lead)] for x in walked])
        if len(axes) > MAX_RANK:
            walked = [recorder.dense(x) for x in walked]
            axes = collapse(lead, *[x.strides[: len(lead)] for x in walked])

        sources, rows, tables, pointers = 0, [], [], list[Any]()
        for n, ((x, ids), view, source) in enumerate(zip(operands, walked, self._lookups)):
            indices, lookup = None, _Table(index_bytes=0, rows=0, check=0)
            if ids is not None:
                indices, index_bytes = pass_indices(view)
                lookup = _Table(index_bytes=index_bytes, rows=x.shape[0], check=recorder.check(OUT_OF_RANGE, source)[1])
                view = recorder.dense(x.broadcast_to((x.shape[0], width)))
            if n in self._singles:
                kind, (view,) = pass_inputs([view])
                sources |= kind << 2 * n
            else:
                rows.append(view)
            pointers += [view, indices]
            tables.append(lookup)

        lanes = self._lanes if width % self._lanes == 0 and all(x.has_aligned_rows for x in rows) else 1
        grid, block = row_geometry(prod(lead), width, lanes)
        ranges = recorder.empty((*grid, 2), FLOAT32) if self._reports else None
        arguments = (
            Layout.of(axes),
            _Tables(of=tables),
            width,
            width if measured[-1] == 1 else 1,
            sources,
            faults.RECORD if any(self._lookups) else None,
            *[*statistics, None, None][:2],
            ranges,
            *self._stages.arguments(results),
            *pointers,
        )
        recorder.launch(self._module, by_lanes("norm", lanes), arguments, grid, block)
        stored = [narrowed(recorder, y, own) for y, own in zip(results, shapes) if y]
        return [*stored, *statistics, *filter(None, [ranges])]

    def _walked(self, recorder: Recorder, number: int, operand: Term, shape: Shape, first: int) -> Tensor:
        x, ids = operand
        if ids is not None:
            return ids.broadcast_to(shape[:first])
        return x.broadcast_to((*shape[:first], 1)) if number in self._singles else _as_rows(recorder, x, shape, first)


def shape_of(operand: Term) -> Shape:
    x, ids = operand
    return x.shape if ids is None else (*ids.shape, x.shape[1])


def _unless_empty(recorder: Recorder, operand: Term) -> Term:
    x, ids = operand
    return (stand_in(recorder, x), ids and stand_in(recorder, ids)) if 0 in shape_of(operand) else operand


def _as_rows(recorder: Recorder, x: Tensor, shape: Shape, first: int) -> Tensor:
    """x, broadcast, with the axes from `first` on as one contiguous row. Rows that repeat are not copied twice."""
    x = x.broadcast_to(shape)
    if first + 1 == len(shape) and x.strides[-1] == 1:
        return x
    distinct = tuple(extent if stride else smallest(extent, 1) for extent, stride in zip(shape[:first], x.strides))
    width = prod(shape[first:])
    rows = recorder.dense(x.view(distinct + shape[first:], x.strides)).view((*distinct, width))
    return rows.broadcast_to((*shape[:first], width))
