"""A placed graph as a list of operations on numbered registers."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cpu_ep.dtypes import Array, DType, Shape
from partitioner.graph.weights import Stored
from partitioner.placement.roles import Role

from ...device.module import Module, module
from ...lowering.registry import Update
from ...lowering.tensor import Tensor

ABSENT = 0  # the register of an optional input that is left out; it always holds None
FINITE = module("finite.cu")  # checks the `checked_inputs` that are bound on the device


Registers = list[Any]
Predicate = tuple[tuple[int, bool], ...]  # registers of conditions, outermost first, and the value that each must have


def holds(predicate: Predicate, registers: Registers) -> bool:
    """A condition of the wrong size is left for its If to report."""
    return all(bool(registers[register].any()) is wanted for register, wanted in predicate)


@dataclass(frozen=True)
class Loop:
    body: Program
    carried: int
    joined: Sequence[tuple[Shape | None, DType | None]]  # for each further output: its shape if empty, and its type
    on_device: Sequence[bool]  # for each output


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    label: str
    role: Role
    function: Callable[..., Any]  # a NumPy kernel, or on the GPU a lowering; a copy and a loop have no use for it
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    phase: int
    predicate: Predicate = ()  # unless it holds, the operation is skipped, and its outputs stay None
    operator: tuple[str, str] = ("", "")  # of a NumPy kernel: its domain and its name
    metadata_only: bool = False  # it reads only its inputs' shapes
    moved: slice = field(default_factory=lambda: slice(0))  # the inputs whose elements it only copies
    shape_only: bool = False  # only its results' shapes are read
    read_back: bool = False  # a download that shares a transfer with its like
    loop: Loop | None = None
    updates: Sequence[Update] = ()
    forwards: bool = False  # its result is one of its inputs
    is_fill: bool = False  # it makes or views one number or a Range, which has no memory until it leaves its segment
    has_state: bool = False  # its kernels change a weight, or may give other results for the same inputs
    node: tuple[str | None, str] = ("", "")  # its name and operator in the model

    @property
    def needs(self) -> tuple[int, ...]:
        return (*self.inputs, *dict(self.predicate)) if self.predicate else self.inputs


class Crossing(enum.Enum):
    """How a host value gets onto the device."""

    FEED = enum.auto()
    INTERIOR = enum.auto()
    ARGUMENT = enum.auto()


@dataclass(frozen=True, eq=False)
class Weight:
    program: Program
    register: int
    array: Stored
    order: tuple[int, ...] | None = None  # of its axes in device memory
    shared: bool = True  # with any other that is equal, since no kernel changes it
    lasting: bool = False  # a run leaves it changed, as a draw does; counters that kernels put back are not


@dataclass(eq=False)
class Program:
    """A register holds a value on the host or one on the device. A value on both sides has one for each.

    A device register holds a Tensor while a plan is made, and a DeviceTensor between segments.
    """

    is_body: bool  # then what it takes and gives may be on the device
    operations: list[Operation] = field(default_factory=list)
    dtypes: list[DType | None] = field(default_factory=lambda: [None])
    on_device: set[int] = field(default_factory=set)
    inputs: list[int] = field(default_factory=list)
    twins: dict[int, int] = field(default_factory=dict)  # for an input, the device register that the caller fills too
    outputs: list[int] = field(default_factory=list)
    fetched: dict[int, int] = field(default_factory=dict)  # for an output on the device, the host register it goes to
    constants: dict[int, Array | Tensor] = field(default_factory=dict)
    weights: set[int] = field(default_factory=set)  # constants on the device
    # Device registers that are filled from a host register by the first segment that reads them.
    sources: dict[int, tuple[int, Crossing]] = field(default_factory=dict)
    cache_states: dict[int, int] = field(default_factory=dict)  # for each register that is updated: see `Cache.state`
    modules: dict[Module, None] = field(default_factory=dict)  # its bodies' too
    drops_nans: bool = False  # a library's ReLU may, here or in a body, unless the plan keeps them
    checked_inputs: list[int] = field(default_factory=list)  # if so, those that may hold a NaN or an infinity
    names: dict[int, str] = field(default_factory=dict)  # of the registers that may enter or leave a segment
    dims: dict[int, tuple[int | None, ...] | None] = field(default_factory=dict)  # what inference found of those

    @functools.cached_property
    def input_twins(self) -> dict[int, int]:
        """For each device register that is an uploaded input, that input's."""
        inputs, sources = set(self.inputs), self.sources.items()
        return {twin: host for twin, (host, how) in sources if host in inputs and how is not Crossing.ARGUMENT}

    def initial_registers(self) -> Registers:
        return [self.constants.get(register) for register in range(len(self.dtypes))]

    def with_bodies(self) -> list[Program]:
        return [self, *(body for each in self.operations if each.loop for body in each.loop.body.with_bodies())]
