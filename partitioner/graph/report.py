"""The partitioner's decisions and their reasons, as plain data. `gpu-ep explain --json` prints a Report."""

from dataclasses import dataclass, field
from typing import Literal

Direction = Literal["to_gpu", "to_cpu"]


@dataclass(frozen=True)
class Condition:
    """A branch of an If."""

    value: str
    holds: bool


@dataclass(frozen=True)
class PlacedNode:
    name: str
    op: str
    device: Literal["gpu", "cpu"]
    reason: str
    sources: list[str]  # of a fused node: the nodes that it stands for
    inputs: list[str]  # less constants
    outputs: dict[str, str]  # each with its type and shape
    shape_arithmetic: bool
    body: int  # of a Loop: how many of the nodes after it are inside it
    only_if: list[Condition]  # the branches that it is in, outermost first


@dataclass(frozen=True)
class Declined:
    """A fusion that matched, but was not made."""

    fusion: str
    node: str
    reason: str


@dataclass(frozen=True)
class Rewritten:
    """A node that a named pass has replaced."""

    rewrite: str
    node: str
    effect: str


@dataclass(frozen=True)
class Removed:
    """A node of the model that no node of the report stands for."""

    node: str
    op: str
    cause: str
    reason: str


@dataclass(frozen=True)
class Copy:
    value: str
    direction: Direction
    reason: str
    remedy: str
    size: str  # in words
    bytes: int | None  # if it is known before a run
    readers: list[str]
    shared_with: tuple[str, ...] = ()  # other sizes that are ready at the same time, and come in the same download
    sharers: "tuple[Copy, ...]" = ()  # each of those, with its own size, cause and readers


@dataclass(frozen=True)
class Argument:
    """A host value that reaches the GPU inside a launch's arguments, so without a copy."""

    value: str
    reason: str


@dataclass(frozen=True)
class Report:
    nodes: list[PlacedNode]
    copies: list[Copy]  # interior copies only
    feeds: list[str]  # inputs that are uploaded
    fetches: list[str]  # outputs that are downloaded
    arguments: list[Argument]
    declined: list[Declined]
    removed: dict[str, int]  # how many nodes the clean-up removed, by cause
    rewritten: list[Rewritten]
    removed_nodes: list[Removed] = field(default_factory=list)  # if the settings ask for them

    def include(self, body: "Report") -> None:
        self.nodes.extend(body.nodes)
        self.copies.extend(body.copies)
        self.arguments.extend(body.arguments)
        self.declined.extend(body.declined)
        self.rewritten.extend(body.rewritten)
        self.removed.update({cause: self.removed.get(cause, 0) + count for cause, count in body.removed.items()})
