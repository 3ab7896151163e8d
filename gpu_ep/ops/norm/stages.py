"""What the norms' generators share: the code of their stages (see stages.cuh), and the shapes of those."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from cpu_ep.dtypes import FLOAT32, FLOAT64, DType, Shape
from cpu_ep.shapes.axes import broadcast
from cpu_ep.type_rules import Typed
from partitioner.fusion.chain import Result, Step
from partitioner.fusion.norm_stages import FIRST_OPERAND, Arithmetic, Measure, Stage

from ...device.module import c_type
from ...lowering.formula import Formula, Link, Numbers, generate
from ...lowering.recorder import Recorder
from ...lowering.tensor import Tensor

_TEXTS = {Arithmetic.PRODUCT: "x0 * x1", Arithmetic.PRODUCT_AND_SUM: "x0 * x1 + x2", Arithmetic.ROOT: "sqrt(x0)"}


class Stages:
    def __init__(self, stages: Sequence[Stage], operands: Sequence[DType], normalised: DType | None = None) -> None:
        """`normalised` is the type of a norm's result, if the kernel itself applies the scale and the bias."""
        self.stages = stages
        self.stored = [stage.stored for stage in stages if stage.stored]
        computed = [step.dtype for stage in stages for step in stage.steps]
        self.real = FLOAT64 if FLOAT64 in (*operands, normalised or FLOAT32, *self.stored, *computed) else FLOAT32
        self._numbers: list[Numbers] = []
        self.code, carried, listed = '#include "formulas.cuh"\n#include "operands.cuh"\n', self.real, []
        for n, stage in enumerate(stages):
            chain = [self._link(step, stage) for step in stage.steps]
            if stage.stored and stage.measure is Measure.NOTHING and n + 1 < len(stages):
                chain += _rounding(len(chain) - 1, stage.stored)
            function = generate(chain, [carried, self.real, *operands])
            self.code += f"namespace stage{n} {{\n{function.code}}}\n"
            self._numbers.append(function.numbers)
            listed.append(
                f"X({n}, {n + 1}, {c_type(stage.stored or self.real)}, {int(bool(stage.stored))}, {stage.measure.name})"
            )
            carried = (
                stage.steps[-1].dtype
                if stage.measure in (Measure.NOTHING, Measure.SUM_OF_SQUARES)
                else normalised or self.real
            )
        self.code += f"#define STAGES(X) {' '.join(listed)}\n"

    def _link(self, step: Step, stage: Stage) -> Link:
        if not isinstance(step.formula, Arithmetic):
            return Link(cast(Formula, step.formula), step.operands, step.dtype)
        if step.formula is not Arithmetic.SUM:
            return Link(Formula(_TEXTS[step.formula]), step.operands, step.dtype)
        text = f"{c_type(self.real)}(x0)"
        for n in range(1, len(step.operands)):
            text = f"plus<ROUNDED>({text}, x{n})"
        is_measured = step is stage.steps[-1] and stage.measure is not Measure.NOTHING
        return Link(Formula(text), step.operands, self.real if is_measured else step.dtype)

    def first_readers(self) -> dict[int, int]:
        """For each operand, the number of the first stage that reads it."""
        return {x.index - FIRST_OPERAND: n for n, stage in reversed([*enumerate(self.stages)]) for x in stage.inputs}

    def shapes(self, operands: Sequence[Shape]) -> list[Shape]:
        """Of each stage. Later operands may widen it."""
        shapes: list[Shape] = []
        for stage in self.stages:
            read = sorted(x.index - FIRST_OPERAND for x in stage.inputs if x.index >= FIRST_OPERAND)
            shapes.append(broadcast(*shapes[-1:], *[operands[index] for index in read]))
        return shapes

    def arguments(self, results: Sequence[Tensor | None]) -> list[Any]:
        each = zip(self.stages, self._numbers, results)
        return [x for stage, numbers, y in each for x in (numbers, float(stage.epsilon), y)]


def _rounding(step: int, dtype: DType) -> list[Link]:
    """The next stage must see what is in memory, and a chain rounds each step but its last."""
    return [Link(Formula("x0"), [Result(index)], dtype) for index in (step, step + 1)]


def stand_in(recorder: Recorder, x: Tensor) -> Tensor:
    """For an operand that is empty. The stages from there on have no results, but those before may."""
    return recorder.literal(np.zeros((1,) * x.ndim, x.dtype))


def narrowed(recorder: Recorder, y: Tensor, shape: Shape) -> Tensor:
    """A stage's result, from where it was stored in the shape of the last."""
    return recorder.empty(shape, y.dtype) if 0 in shape else y.view(shape, y.strides[y.ndim - len(shape) :])


def stored_types(*inputs: ir.Value | None, stages: Sequence[Stage]) -> list[Typed]:
    return [(ir.DataType.from_numpy(stage.stored), None) for stage in stages if stage.stored]
