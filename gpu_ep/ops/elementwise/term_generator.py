"""The generator of kernels that read a tree of terms (terms.cuh)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from cpu_ep.dtypes import DType
from cpu_ep.shapes import axes as rules
from cpu_ep.shapes.axes import OUT_OF_RANGE, Span
from cpu_ep.shapes.images import check_pad_value, margins
from cpu_ep.shapes.scatter import assigned
from partitioner.fusion.chain import Input
from partitioner.fusion.terms import CHAIN, SELECT, VIEW, Term

from ...device.module import c_type
from ...lowering import faults
from ...lowering.formula import Link, generate, lanes_for
from ...lowering.recorder import Recorder, ShapesOnly
from ...lowering.registry import GpuClaim, NodeInfo
from ...lowering.steps import Operand
from ...lowering.tensor import Tensor
from ..common.sampler import image_order
from .elementwise import links
from .readings import Picks, Reading, computed, picked, placed, stand_in

Inputs = Sequence[Any]  # of the fused node


class Part(NamedTuple):
    """A term, or a stored input."""

    c_type: str
    dtype: DType
    read: Callable[[Recorder, Inputs], Reading]


class Formulas:
    """The code of a kernel's formulas, each in a namespace of its own."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    @property
    def code(self) -> str:
        spaces = (f"namespace {name} {{\n{code}}}\n" for code, name in self._names.items())
        return f'#include "formulas.cuh"\n#include "terms.cuh"\n{"".join(spaces)}'

    def add(
        self, chain: Sequence[Link], inputs: Sequence[DType], label: str = "", results: Sequence[int] = ()
    ) -> tuple[str, Callable[[Recorder], Operand]]:
        """The name of its struct, and what fills that in."""
        code, numbers = generate(chain, inputs, results=results)
        code += f"FORMULA_OF_TYPE({'Results' if results else c_type(chain[-1].dtype if chain else inputs[0])})\n"
        name = self._names.setdefault(code, f"formula{len(self._names)}")
        complaint = next((link.formula.complaint for link in chain if link.formula.complaint), "")
        return f"{name}::Formula", lambda recorder: (recorder.check(complaint, label)[1] if complaint else 0, numbers)


def other_operands(term: Term, inputs: Inputs, first: int, count: int | None = None) -> list[Any]:
    """The operands from `first` on, none of which is a term. Those that are left out are None, up to `count`."""
    values = [inputs[x.index] if isinstance(x, Input) else None for x in term.operands[first:]]
    return values if count is None else [*values, *[None] * count][:count]


class Tree:
    """A term's C++ type, with the formulas that it needs. `read` gives its arguments for a plan."""

    def __init__(self, node: NodeInfo, root: Term | Input) -> None:
        self._node, self._stored, self.formulas = node, list[DType](), Formulas()
        self.fault: Tensor | None = None  # the record, if a term checks its data
        self.c_type, self.dtype, self.read = self._part(root)
        self.lanes = lanes_for([self.dtype, *self._stored])

    def _part(self, term: Term | Input | None) -> Part:
        assert term is not None
        if isinstance(term, Term):
            return _BUILDERS[term.kind](self, term)
        dtype = cast(DType, self._node.input_types[term.index])
        self._stored.append(dtype)
        return Part(f"Stored<{c_type(dtype)}>", dtype, lambda recorder, inputs: Reading(inputs[term.index]))

    def _chain(self, term: Term) -> Part:
        parts, rank = list(map(self._part, term.operands)), max(term.rank, 1)
        if any(step.formula.complaint for step in term.attributes["chain"]):
            self.fault = faults.RECORD
        name, formula = self.formulas.add(links(term.attributes["chain"]), [x.dtype for x in parts], term.label)

        def read(recorder: Recorder, inputs: Inputs) -> Reading:
            operands = [part.read(recorder, inputs) for part in parts]
            return computed(operands, formula(recorder), term.dtype, rank, self.lanes)

        return Part(f"Computed<{rank}, {name}, {', '.join(x.c_type for x in parts)}>", term.dtype, read)

    def _view(self, term: Term) -> Part:
        part = self._part(term.operands[0])

        def read(recorder: Recorder, inputs: Inputs) -> Reading:
            x = part.read(recorder, inputs)
            return x.seen_as(_viewed(term, x.tensor, inputs))

        return part._replace(read=read)

    def _select(self, term: Term) -> Part:
        part = self._part(term.operands[0])

        def read(recorder: Recorder, inputs: Inputs) -> Reading:
            x, index = part.read(recorder, inputs), other_operands(term, inputs, 1)[0].item()
            axis = rules.normal_axis(term.attributes["axis"], x.tensor.ndim)
            if not -(extent := x.tensor.shape[axis]) <= index < extent:
                raise ValueError(OUT_OF_RANGE.format(value=index, limit=extent))
            y = x.tensor.take(axis, Span(index + extent if index < 0 else index, 1))
            return x.seen_as(y.view(y.shape[:axis] + y.shape[axis + 1 :], y.strides[:axis] + y.strides[axis + 1 :]))

        return part._replace(read=read)

    def _reshape(self, term: Term) -> Part:
        """Where strides cannot give the new shape, a row-major stand-in takes the place of the copy."""
        source = cast(Term, term.operands[0])
        part, rank = self._part(source), max(term.rank, source.rank, 1)
        name, formula = self.formulas.add([], [term.dtype])

        def read(recorder: Recorder, inputs: Inputs) -> Reading:
            x = part.read(recorder, inputs)
            shape = _viewed(term, stand_in(x.tensor.shape, term.dtype, range(x.tensor.ndim)), inputs).shape
            if view := x.tensor.try_reshape(shape):
                return computed([x.seen_as(view)], formula(recorder), term.dtype, rank, self.lanes)
            y = computed([x], formula(recorder), term.dtype, rank, self.lanes, row_major=True)
            return y.seen_as(y.tensor.view(shape))

        return Part(f"Computed<{rank}, {name}, {part.c_type}>", term.dtype, read)

    def _gather(self, term: Term) -> Part:
        data, so_far = self._part(term.operands[0]), len(self._stored)
        indices = self._part(term.operands[1])
        del self._stored[so_far:]  # one index serves a whole vector
        self.fault = faults.RECORD
        rank, depth = max(term.rank, 1), term.attributes["depth"]
        axis = term.attributes["batch_dims" if term.kind == "GatherND" else "axis"]

        def read(recorder: Recorder, inputs: Inputs) -> Reading:
            x, chosen = data.read(recorder, inputs), indices.read(recorder, inputs)
            picks = _PICKS[term.kind](x.tensor, chosen.tensor, axis)
            if len(picks.indexed) != depth:
                raise ValueError(f"indices of shape {list(chosen.tensor.shape)} do not name {depth} axes")
            return picked(x, chosen, picks, recorder.check(OUT_OF_RANGE, term.label)[1], rank, self.lanes)

        return Part(f"Picked<{rank}, {depth}, {indices.c_type}, {data.c_type}>", term.dtype, read)

    def _pad(self, term: Term) -> Part:
        part, rank = self._part(term.operands[0]), max(term.rank, 1)
        default = np.array(term.attributes.get("value", 0)).astype(term.dtype)
        is_fixed = all(self._node.constant(x.index) is not None for x in term.operands[1:2] if isinstance(x, Input))

        def read(recorder: Recorder, inputs: Inputs) -> Reading:
            x, (pads, value, axes) = part.read(recorder, inputs), other_operands(term, inputs, 1, 3)
            kept, found = x.tensor, margins(x.tensor.shape, term.attributes.get("pads", pads), axes, "constant")
            for axis, margin in enumerate(found):
                kept = kept.take(axis, margin.kept)
            value = value if value is not None and value.size else recorder.literal(default)
            check_pad_value(value.shape)
            filling = Reading(value.view(()).broadcast_to(tuple(margin.outputs for margin in found)))
            spans = [Span(margin.before, margin.kept.length) for margin in found]
            return placed(x.seen_as(kept), spans, filling, image_order(kept), rank, self.lanes, is_fixed)

        return Part(f"Placed<{rank}, false, {part.c_type}, Stored<{c_type(term.dtype)}>>", term.dtype, read)

    def _assign(self, term: Term) -> Part:
        data, updates = map(self._part, term.operands[:2])

        def read(recorder: Recorder, inputs: Inputs) -> Reading:
            x, new = data.read(recorder, inputs), updates.read(recorder, inputs)
            spans, rising = assigned(x.tensor.shape, new.tensor.shape, other_operands(term, inputs, 2)), new.tensor
            for axis, (start, length, step) in enumerate(spans):
                if step < 0:
                    rising = rising.take(axis, Span(length - 1, length, -1))
                    spans[axis] = Span(start + (length - 1) * step, length, -step if length > 1 else 1)
            return placed(new.seen_as(rising), spans, x, x.tensor.memory_order(), term.rank, self.lanes)

        return Part(f"Placed<{term.rank}, true, {updates.c_type}, {data.c_type}>", term.dtype, read)


_BUILDERS: dict[str, Callable[[Tree, Term], Part]] = {
    CHAIN: Tree._chain,
    VIEW: Tree._view,
    SELECT: Tree._select,
    "Assign": Tree._assign,
    "Pad": Tree._pad,
    **dict.fromkeys(("Flatten", "Reshape"), Tree._reshape),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), Tree._gather),
}


def _viewed(term: Term, x: Tensor, inputs: Inputs) -> Tensor:
    results = cast(GpuClaim, term.claim).lower(ShapesOnly(), x, *other_operands(term, inputs, 1))
    view = results if isinstance(results, Tensor) else results[term.output]
    assert view.buffer is x.buffer, f"{term.label} is not a view"
    return view


def _slices(data: Tensor, indices: Tensor, axis: int) -> Picks:
    axis = rules.normal_axis(axis, data.ndim)
    before, after = slice(axis), slice(axis + 1, None)
    shape = data.shape[before] + indices.shape + data.shape[after]
    index_strides = (0,) * axis + indices.strides + (0,) * len(data.shape[after])
    data_strides = data.strides[before] + (0,) * indices.ndim + data.strides[after]
    return Picks(shape, index_strides, data_strides, range(axis, axis + 1))


def _elements(data: Tensor, indices: Tensor, axis: int) -> Picks:
    axis = rules.normal_axis(axis, data.ndim)
    rules.check_gather_elements(data.shape, indices.shape, axis)
    others = tuple(0 if each == axis else stride for each, stride in enumerate(data.strides))
    return Picks(indices.shape, indices.strides, others, range(axis, axis + 1))


def _points(data: Tensor, indices: Tensor, batch_dims: int) -> Picks:
    shape = rules.gathered_nd(data.shape, indices.shape, batch_dims)
    indexed = range(batch_dims, batch_dims + indices.shape[-1])
    after = data.strides[indexed.stop :]
    data_strides = data.strides[:batch_dims] + (0,) * (indices.ndim - 1 - batch_dims) + after
    return Picks(shape, indices.strides[:-1] + (0,) * len(after), data_strides, indexed, indices.strides[-1])


_PICKS = {"Gather": _slices, "GatherElements": _elements, "GatherND": _points}
