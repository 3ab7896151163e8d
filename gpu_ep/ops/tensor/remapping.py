"""Launches of remap.cu, which serves Pad and nearest Resize."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from cpu_ep.dtypes import FLOAT32, DType
from cpu_ep.shapes.images import PAD_MODES
from cpu_ep.shapes.resizing import Line
from cpu_ep.shapes.size import ceil_div, derived, gcd

from ...lowering.recorder import Recorder
from ...lowering.registry import NodeInfo
from ...lowering.steps import Launch, Output, by_unit
from ...lowering.strides import BLOCK, MAX_RANK
from ...lowering.structs import Bits, Padded, real, real_bits, struct
from ...lowering.tensor import VECTOR_BYTES, Tensor
from ..common.sampler import empty_in_order, image_order

_RULES = (*PAD_MODES, "nearest", "nearest inside")
_NARROW_UNITS_PER_THREAD = 4


@struct("line.cuh", "Line")
class LineBits:
    shift: Bits
    numerator: Bits
    denominator: Bits
    offset: Bits

    @classmethod
    def of(cls, bits: Sequence[int], dtype: DType) -> Self:
        """From those of a Line's fields."""
        return cls(**{name: Bits(each, dtype.itemsize) for name, each in zip(Line._fields, bits)})


def line_bits(line: Line, dtype: DType) -> tuple[int, ...]:
    return tuple([real_bits(each, dtype) for each in line])


@struct("remap.cu", "Axis")
class _EncodedAxis:
    outputs: int
    extent: int
    stride: int
    rule: int
    before: int
    line: LineBits
    threshold: Bits
    unused: Bits


@struct("remap.cu")
class _Walk:
    threads: int
    threads_per_row: int
    row_stride: int
    rank: int
    axes: Padded


class Rule(NamedTuple):
    """How the coordinates along an axis of the result name those of the input."""

    outputs: int
    name: str = "constant"
    before: int = 0
    line: Sequence[int] = line_bits(Line(), FLOAT32)
    threshold: float = 0.0


class _Axis(NamedTuple):
    extent: int
    stride: int
    rule: Rule | None  # None: it does not change

    @property
    def outputs(self) -> int:
        return self.rule.outputs if self.rule else self.extent

    def encode(self) -> _EncodedAxis:
        outputs, name, before, line, threshold = self.rule or Rule(self.extent)
        return _EncodedAxis(
            outputs=outputs,
            extent=self.extent,
            stride=self.stride,
            rule=_RULES.index(name),
            before=before,
            line=LineBits.of(line, FLOAT32),
            threshold=real(threshold, FLOAT32),
            unused=real(0, FLOAT32),
        )


class Remap:
    def __init__(self, node: NodeInfo) -> None:
        self._module = node.module("remap.cu")

    def __call__(self, recorder: Recorder, x: Tensor, rules: Mapping[int, Rule], filling: Tensor | None) -> Tensor:
        """`rules` are by axis. The filling is zero by default."""
        if not rules:
            return x
        order, itemsize = image_order(x), x.dtype.itemsize
        shape = tuple(rules[axis].outputs if axis in rules else extent for axis, extent in enumerate(x.shape))
        y = empty_in_order(recorder, shape, x, order)
        if not y.size:
            return y

        axes, unit = _merged([_Axis(x.shape[axis], x.strides[axis], rules.get(axis)) for axis in order]), itemsize
        if axes[0].rule is None and axes[0].stride == 1:
            unit = gcd(x.alignment, itemsize * gcd(axes[0].extent, *(axis.stride for axis in axes[1:])))
            outer = [axis._replace(stride=axis.stride * itemsize // unit) for axis in axes[1:]]
            axes = [_Axis(axes[0].extent * itemsize // unit, 1, None), *outer]
        if len(axes) > MAX_RANK:  # one rule leaves a dense tensor few
            for axis, rule in rules.items():
                x = self(recorder, recorder.dense(x), {axis: rule}, filling)
            return x
        per_row = ceil_div(axes[0].outputs, _units_per_thread(unit))
        rows = y.nbytes // unit // axes[0].outputs
        encoded = Padded([axis.encode() for axis in axes], MAX_RANK)
        bits = filling.buffer.scalar if filling else 0
        value = (filling, 0) if bits is None else (None, bits)

        def launch(to: Tensor, stride: int) -> Launch:
            walk = _Walk(
                threads=rows * per_row, threads_per_row=per_row, row_stride=stride, rank=len(axes), axes=encoded
            )
            operands = (to, x if x.size else None, walk, *value, itemsize)
            return Launch(self._module, by_unit("remap", unit), operands, (ceil_div(rows * per_row, BLOCK),), (BLOCK,))

        def write_to(to: Tensor) -> Launch | None:
            matrix = to.try_reshape((rows, axes[0].outputs * unit // itemsize))
            if not matrix or matrix.strides[1] != 1 or gcd(to.offset, matrix.strides[0] * itemsize) % unit:
                return None
            return launch(to, matrix.strides[0] * itemsize // unit)

        recorder.add(step := launch(y, axes[0].outputs))
        step.output = Output(y.permute(order), write_to)
        return y


@derived
def _units_per_thread(unit: int) -> int:
    return 1 if unit == VECTOR_BYTES else _NARROW_UNITS_PER_THREAD


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """The fewest axes, innermost first."""
    merged: list[_Axis] = []
    for axis in reversed(axes):
        if axis.rule is None and axis.extent == 1:
            continue
        if merged and not axis.rule and not merged[-1].rule and axis.stride == merged[-1].extent * merged[-1].stride:
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * axis.extent)
        else:
            merged.append(axis)
    return merged
