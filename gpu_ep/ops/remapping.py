"""Launches of kernels/remap.cu, which serves Pad and nearest Resize."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from math import gcd
from typing import NamedTuple

from cpu_ep.shapes.images import PAD_MODES
from cpu_ep.shapes.resizing import Line

from ..lowering.recorder import Recorder
from ..lowering.strides import MAX_RANK, ceil_div, words
from ..lowering.tensor import PACK_BYTES, Tensor
from .registry import Site
from .sampler import empty_in_order, image_order

_RULES = (*PAD_MODES, "nearest", "nearest inside")
_AXIS = struct.Struct("5q5f4x")
_NARROW_UNITS_PER_THREAD = 4


class Rule(NamedTuple):
    """How the coordinates along an axis of the result name those of the input."""

    outputs: int
    name: str = "constant"
    before: int = 0
    line: Line = Line()
    threshold: float = 0.0


class _Axis(NamedTuple):
    extent: int
    stride: int
    rule: Rule | None  # None: it does not change

    @property
    def outputs(self) -> int:
        return self.rule.outputs if self.rule else self.extent

    def encode(self) -> bytes:
        outputs, name, before, line, threshold = self.rule or Rule(self.extent)
        return _AXIS.pack(outputs, self.extent, self.stride, _RULES.index(name), before, *line, threshold)


class Remap:
    def __init__(self, site: Site) -> None:
        self._module = site.module("remap.cu")

    def __call__(self, plan: Recorder, x: Tensor, rules: Mapping[int, Rule], filling: Tensor | None) -> Tensor:
        """`rules` are by axis. The filling is zero by default."""
        if not rules:
            return x
        order, itemsize = image_order(x), x.dtype.itemsize
        shape = tuple(rules[axis].outputs if axis in rules else extent for axis, extent in enumerate(x.shape))
        y = empty_in_order(plan, shape, x, order)
        if not y.size:
            return y

        axes, unit = _merged([_Axis(x.shape[axis], x.strides[axis], rules.get(axis)) for axis in order]), itemsize
        if axes[0].rule is None and axes[0].stride == 1:
            unit = gcd(x.alignment, itemsize * gcd(axes[0].extent, *(axis.stride for axis in axes[1:])))
            outer = [axis._replace(stride=axis.stride * itemsize // unit) for axis in axes[1:]]
            axes = [_Axis(axes[0].extent * itemsize // unit, 1, None), *outer]
        if len(axes) > MAX_RANK:  # one rule leaves a dense tensor few
            for axis, rule in rules.items():
                x = self(plan, plan.dense(x), {axis: rule}, filling)
            return x
        per_row = ceil_div(axes[0].outputs, 1 if unit == PACK_BYTES else _NARROW_UNITS_PER_THREAD)
        threads = y.nbytes // unit // axes[0].outputs * per_row
        encoded = b"".join(axis.encode() for axis in axes).ljust(MAX_RANK * _AXIS.size, b"\0")
        bits = filling.buffer.scalar if filling else 0
        value = (filling, 0) if bits is None else (None, bits)
        operands = (y, x if x.size else None, words(threads, per_row, len(axes)) + encoded, *value, itemsize)
        plan.launch_threads(self._module, f"remap_{unit}", operands, threads)
        return y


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
