"""Gives an empty bin of a spectrum the phase 0, as `atan2` does.

Exporters spell a phase as Atan(imaginary / real), which is NaN for such a bin. A constant signal has them here, where
onnxruntime's transform leaves rounding noise, and one NaN would spoil the whole result of a vocoder.
"""

from __future__ import annotations

import onnx_ir as ir

from ..editing import Editor
from ..expand.builder import Builder
from ..inference.infer import Inference

_PICKING = frozenset("Cast Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze".split())


def _is_part_of_a_spectrum(value: ir.Value | None) -> bool:
    while (source := value and value.producer()) and not source.domain:
        if source.op_type not in _PICKING:
            return source.op_type in ("DFT", "STFT")
        value = source.inputs[0]
    return False


def define_empty_phases(graph: ir.Graph) -> None:
    for node in [node for node in graph if (node.domain, node.op_type) == ("", "Atan")]:
        ratio = node.inputs[0]
        if (
            ratio is None
            or (division := ratio.producer()) is None
            or (division.domain, division.op_type) != ("", "Div")
        ):
            continue
        if all(map(_is_part_of_a_spectrum, division.inputs)):
            op = Builder(node, Editor(graph), Inference())
            zero = op.number(0, ratio)
            empty = op.And(*(op.Equal(part, zero) for part in division.inputs))
            node.replace_input_with(0, op.Where(empty, zero, ratio))
