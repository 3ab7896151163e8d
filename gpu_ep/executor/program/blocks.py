"""Cuts a segment's operations into blocks, each a kernel with the views and shape arithmetic before it.

Blocks that are alike, as they are from layer to layer, are lowered once for each shape (plan/templates.py).
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .program import ABSENT, Operation, Predicate


class Block(NamedTuple):
    operations: Sequence[Operation]
    inputs: Sequence[int]  # less host constants
    outputs: Sequence[int]
    kind: object  # shared by the blocks that are alike
    predicate: Predicate


def cut_blocks(operations: Sequence[Operation], constants: Mapping[int, Any], leaving: Collection[int]) -> list[Block]:
    """`leaving` holds the registers that are read after the segment."""
    blocks, read_later = [], set(leaving)
    kinds: dict[Hashable, object] = {}  # a pattern is slow to hash, and a plan looks up every block's kind
    for run in reversed(list(_runs(operations))):
        made = [register for operation in run for register in operation.outputs]
        read = {register: None for operation in run for register in operation.inputs}
        inside = {ABSENT, *made}
        inputs = [register for register in read if register not in inside and register not in constants]
        outputs = [register for register in made if register in read_later]
        kind = kinds.setdefault(_pattern(run, [*inputs, *made], outputs, constants), object())
        blocks.append(Block(run, inputs, outputs, kind, run[0].predicate))
        read_later.update(inputs, dict(run[0].predicate))
    return blocks[::-1]


def _runs(operations: Sequence[Operation]) -> Iterator[Sequence[Operation]]:
    start = 0
    for end, operation in enumerate(operations, 1):
        if operation.has_kernel or end == len(operations) or operations[end].predicate != operation.predicate:
            yield operations[start:end]
            start = end


def _pattern(
    run: Sequence[Operation], own: Sequence[int], outputs: Sequence[int], constants: Mapping[int, Any]
) -> Hashable:
    """The operations and their wiring. A constant stands for its contents, and any other register for its place."""
    places: dict[int, Hashable] = {register: place for place, register in enumerate(own)}
    for register in (register for each in run for register in each.inputs if register in constants):
        x = constants[register]
        places[register] = (x.shape, x.dtype, x.tobytes() if isinstance(x, np.ndarray) else None)
    wired = tuple((each.kind, each.shape_only, *[places.get(x) for x in each.inputs]) for each in run)
    return wired, tuple(places[register] for register in outputs)
