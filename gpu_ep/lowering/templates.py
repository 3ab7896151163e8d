"""Lowers a block of nodes once for all that are like it: the same layer again, or the next decoding step.

A template is the lowerings' work on stand-in buffers. Each stand-in is a region of its own, so the steps serve any
real buffers once they are given those buffers' addresses as the regions' bases.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .recorder import Recorder
from .steps import Step
from .tensor import PACK_BYTES, Buffer, Tensor

# Values are Tensors, host arrays, or host values of which only the shape is known.
LowerBlock = Callable[[Recorder, Sequence[Any]], Sequence[Any]]


class _Template(NamedTuple):
    sizes: Sequence[int]  # of the buffers that it adds to those of the inputs
    steps: Sequence[tuple[Step, Sequence[int]]]  # each with the buffers that it uses
    outputs: Sequence[tuple[int | None, Any]]  # a Tensor comes with its buffer's number


class Templates:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Template] = {}
        self._older: dict[Hashable, _Template] = {}
        self._unsuited: set[object] = set()  # kinds that have once failed to give a template

    def age(self) -> None:
        """Starts a new plan. What the last one did not use is forgotten."""
        self._known, self._older = {}, self._known

    def lower(self, plan: Recorder, kind: object, lower: LowerBlock, inputs: Sequence[Any]) -> Sequence[Any]:
        """Blocks of one `kind` do the same to the same inputs. The key holds all that they can see of those."""
        if kind in self._unsuited:
            return lower(plan, inputs)
        key: list[Any] = [kind]
        buffers, starts = list[Buffer](), list[int]()
        for x in inputs:
            if type(x) is Tensor:
                buffer = x.buffer
                if buffer.copy_of is not None:
                    return lower(plan, inputs)
                skew = x.offset % PACK_BYTES
                buffers.append(buffer)
                starts.append(x.offset - skew)
                key += x.shape, x.dtype, x.strides, skew, buffer.scalar, x.first_count
            else:
                key.append((x.shape, x.dtype, x.tobytes()) if isinstance(x, np.ndarray) else x)
        template = self._known.get(whole := tuple(key))
        if template is None:
            if (template := self._older.get(whole) or _record(plan, lower, inputs)) is None:
                self._unsuited.add(kind)
                return lower(plan, inputs)
            self._known[whole] = template

        sizes, steps, outputs = template
        buffers += map(Buffer, sizes)
        starts += [0] * len(sizes)
        for step, used in steps:
            plan.use([buffers[slot] for slot in used])
            plan.steps.append((step, buffers, starts))
        return [
            x if slot is None else Tensor(buffers[slot], x.dtype, x.shape, x.strides, starts[slot] + x.offset)
            for slot, x in outputs
        ]


class _Trial(Recorder):
    def __init__(self, plan: Recorder) -> None:
        super().__init__(plan.libraries)
        self.used: list[Sequence[Buffer]] = []

    def use(self, buffers: Sequence[Buffer]) -> None:
        super().use(buffers)
        self.used.append(buffers)


def _record(plan: Recorder, lower: LowerBlock, inputs: Sequence[Any]) -> _Template | None:
    """None if the work is tied to its plan: by a check that names a node, a copy to share, or an unwritten result."""
    operands, slots = list(inputs), 0
    for position, x in enumerate(inputs):
        if type(x) is Tensor:
            stand_in, skew = Buffer(0, slots), x.offset % PACK_BYTES
            stand_in.scalar = x.buffer.scalar
            if x.first_count is not None:
                stand_in.counts_from = x.first_count - skew // x.dtype.itemsize
            operands[position] = Tensor(stand_in, x.dtype, x.shape, x.strides, skew)
            slots += 1

    trial = _Trial(plan)
    outputs = lower(trial, operands)
    if (
        trial.checks
        or any(copy.buffer.copy_of is None for copy in trial.dense_copies.values())
        or any(type(x) is Tensor and x.buffer.region is None and x.buffer.first_use < 0 for x in outputs)
    ):
        return None
    added = trial.temporaries()
    for slot, buffer in enumerate(added, slots):
        buffer.region = slot
    steps = [(step, [buffer.region or 0 for buffer in used]) for (step, *_), used in zip(trial.steps, trial.used)]
    return _Template(
        [buffer.nbytes for buffer in added],
        steps,
        [(x.buffer.region if type(x) is Tensor else None, x) for x in outputs],
    )
