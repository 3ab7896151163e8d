"""Finds a plan's prologue: the steps that depend only on shapes and constants, as those of a causal mask do.

They move to the front, and what the other steps read of their results lies in the region KEPT, outside the arena. So a
run may skip them, if an earlier one with the same sizes has filled that region (run/kept.py).
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from cpu_ep.shapes.size import aligned

from ...lowering import faults
from ...lowering.tensor import ABSOLUTE, ALIGNMENT, KEPT, Buffer
from ..program.program import Operation
from .work import Work

MOST_KEPT_BYTES = 32 << 20  # beyond it, results are better off sharing the arena's slots


def split_prologue(works: Sequence[Work], uploaded: Collection[Buffer]) -> tuple[list[Work], list[Work], int]:
    """The prologue, the other steps, and the bytes of the region KEPT."""
    writers = dict[Buffer, object]()
    varying = _varying(works, uploaded, writers)
    prologue = [work for work in works if _job(work) not in varying]
    if not prologue:
        return [], list(works), 0
    body = [work for work in works if _job(work) in varying]
    read = {x.buffer: None for work in body for x in work.step.tensors}
    kept = [buffer for buffer in read if buffer in writers and writers[buffer] not in varying]
    ends = [0]
    for buffer in kept:
        ends.append(ends[-1] + aligned(buffer.nbytes, ALIGNMENT))
    if ends[-1] > MOST_KEPT_BYTES:
        return [], list(works), 0
    for buffer, start in zip(kept, ends):
        buffer.region, buffer.offset = KEPT, start
    return prologue, body, ends[-1]


def _job(work: Work) -> object:
    """The steps of one job stay together, since they may write a buffer in turns. No other job writes to it."""
    return work.pending or work.operation


def _varying(works: Sequence[Work], uploaded: Collection[Buffer], writers: dict[Buffer, object]) -> set[object]:
    """The jobs that every run must do. It fills in each temporary's writer, which is the first job to touch it."""
    varying, readers = set[object]([None]), defaultdict[object, set[object]](set)
    for work in works:
        job = _job(work)
        if isinstance(job, Operation) and job.has_state:
            varying.add(job)
        for x in work.step.tensors:
            if (buffer := x.buffer).region is None and buffer not in uploaded:
                readers[writers.setdefault(buffer, job)].add(job)
            elif buffer.region != ABSOLUTE and x is not faults.RECORD:
                varying.add(job)
    pending = list(varying)
    while pending:
        pending += (new := readers[pending.pop()] - varying)
        varying |= new
    return varying
