"""A plan's steps while the planner still rearranges them."""

from collections.abc import Sequence
from typing import NamedTuple

from ...lowering.steps import Moves, Step
from ...lowering.tensor import Buffer
from ..program.program import Operation


class Work(NamedTuple):
    step: Step | Moves
    operation: Operation | None  # that asked for it. None: it serves the segment's results.
    pending: Buffer | None = None  # if it writes one that waited for a reader, and so is no part of the operation


def temporaries(steps: Sequence[Step], uploaded: Sequence[Buffer]) -> list[Buffer]:
    """The buffers that still need a place, in order of first use. It sets their lifetimes."""
    found = list(uploaded)
    for buffer in uploaded:
        buffer.first_use = buffer.last_use = 0
    for now, step in enumerate(steps):
        for x in step.tensors:
            if (buffer := x.buffer).region is None:
                if buffer.first_use < 0:
                    buffer.first_use = now
                    found.append(buffer)
                buffer.last_use = now
    return [buffer for buffer in found if buffer.region is None]
