"""A plan, and what it gives for one run's shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cpu_ep.dtypes import Array, DType, Shape

from ...device.protocol import Convolution, Matmul
from ..program.program import Operation
from ..program.schedule import Segment
from .arena import Arena
from .table import Stretch, Table
from .trace import Condition


class StagingEntry(NamedTuple):
    """A register's place in pinned memory."""

    register: int
    shape: Shape
    dtype: DType
    offset: int


class Transfer(NamedTuple):
    """One copy between pinned memory and the device."""

    offset: int
    nbytes: int
    interior: bool
    region: int
    start: int  # in the region


class Alike(NamedTuple):
    """Values that a segment leaves on the device."""

    registers: Sequence[int]
    shape: Shape
    dtype: DType
    capacity: int  # of a cache's new room, or IN_PLACE; 0 for any other value


class Instance(NamedTuple):
    """All of a plan that depends on a run's dimensions."""

    sizes: Sequence[int]  # for the table
    problems: Sequence[Matmul | Convolution]
    most_blocks: int  # of any launch
    slot_bytes: Sequence[int]
    kept_bytes: int
    incoming: Sequence[StagingEntry]
    uploads: Sequence[Transfer]
    upload_bytes: int  # of pinned memory
    downloads: Sequence[Transfer]
    outgoing: Sequence[StagingEntry]
    download_bytes: int
    live_out: Sequence[Alike]
    exported: Sequence[tuple[int, Array]]


class Split(NamedTuple):
    """All the steps, of which those in the middle may be a graph."""

    before: Stretch
    middle: Stretch
    after: Stretch
    is_steady: bool  # buckets hold all the middle's library calls


@dataclass(eq=False)
class Plan:
    segment: Segment
    evaluate: Callable[[Sequence[Any]], Instance | int]  # of a run's inputs; an int is a guard that they fail
    condition: Callable[[int], Condition]  # of a guard
    table: Table
    arena: Arena
    splits: Sequence[Split]  # from the whole plan as one graph, to the part that the most runs can share
    prologue: int  # the number of its steps, which come first
    prologue_sizes: Callable[[Sequence[int]], object]  # those of an instance's sizes on which it depends
    body_splits: Sequence[Split]  # for a run that skips it
    owners: Sequence[Operation | None]  # for each step. None: it serves the segment's results.
    has_checks: bool
    has_run: bool = False
