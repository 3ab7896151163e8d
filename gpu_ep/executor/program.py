"""A placed graph as a list of operations on numbered registers. Kernels and attributes are resolved here, once."""

from __future__ import annotations

import enum
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from cpu_ep.dtypes import Array, DType
from partitioner import Partition, nodes
from partitioner.copies import reads_on_device
from partitioner.placement import Placement, Role

from ..kernels import Module
from ..plan.copying import COPY
from ..plan.tensor import Buffer, Tensor
from ..provider import GpuClaim

ABSENT = 0  # the register of an optional input that is left out; it always holds None


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    label: str
    role: Role
    function: Callable[..., Any]  # a NumPy kernel, or on the GPU a lowering; a copy has no use for it
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    metadata_only: bool  # it reads only its inputs' shapes
    shape_only: bool  # only its results' shapes are read
    has_kernel: bool  # unlike a view
    kind: Hashable  # operations of one kind do the same to the same inputs


class Crossing(enum.Enum):
    """How a host value gets onto the device."""

    FEED = enum.auto()
    INTERIOR = enum.auto()
    ARGUMENT = enum.auto()


@dataclass(frozen=True)
class Weight:
    array: Array
    order: tuple[int, ...] | None  # of its axes in device memory


@dataclass
class Program:
    """A register holds an array on the host or a Tensor on the device. A value on both sides has one for each."""

    operations: list[Operation] = field(default_factory=list)
    dtypes: list[DType | None] = field(default_factory=lambda: [None])
    on_device: set[int] = field(default_factory=set)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    constants: dict[int, Array | Tensor] = field(default_factory=dict)
    weights: set[int] = field(default_factory=set)  # constants on the device
    # Device registers that are filled from a host register by the first segment that reads them.
    sources: dict[int, tuple[int, Crossing]] = field(default_factory=dict)
    modules: dict[Module, None] = field(default_factory=dict)


def build_program(partition: Partition) -> tuple[Program, dict[int, Weight]]:
    """The weights come apart, so that the host's copies can go once they are uploaded."""
    builder, graph = _Builder(), partition.graph
    program = builder.program
    program.inputs = [builder.home(value) for value in graph.inputs]
    for node in graph:
        builder.add(node, partition.placements[node])
    program.outputs = [builder.home(value) for value in graph.outputs]
    program.weights = set(builder.weights)
    return program, builder.weights


class _Builder:
    def __init__(self) -> None:
        self.program = Program()
        self.weights: dict[int, Weight] = {}
        self._homes: dict[ir.Value, int] = {}
        self._device_twins: dict[tuple[ir.Value, tuple[int, ...] | None], int] = {}

    def _new(self, value: ir.Value, on_device: bool) -> int:
        register = len(self.program.dtypes)
        self.program.dtypes.append(nodes.dtype(value))
        if on_device:
            self.program.on_device.add(register)
        return register

    def home(self, value: ir.Value | None) -> int:
        """The register on the side where the value is made: the host, for feeds and constants."""
        if value is None:
            return ABSENT
        if value not in self._homes:
            self._homes[value] = self._new(value, on_device=False)
            if (array := nodes.constant(value)) is not None:
                self.program.constants[self._homes[value]] = array
        return self._homes[value]

    def _on_device(self, value: ir.Value, order: tuple[int, ...] | None, shape_only: bool) -> int:
        array = nodes.constant(value)
        if array is not None and shape_only:  # not worth uploading
            register = self._new(value, on_device=True)
            self.program.constants[register] = Tensor(Buffer(0), array.dtype, array.shape)
            return register
        if array is None and self.home(value) in self.program.on_device:
            return self.home(value)
        key = (value, None if array is None else order)
        if key not in self._device_twins:
            self._device_twins[key] = register = self._new(value, on_device=True)
            if array is not None:
                self.weights[register] = Weight(array, order)
            else:  # the partitioner leaves only these two without a Memcpy node
                crossing = Crossing.FEED if value.is_graph_input() else Crossing.ARGUMENT
                self.program.sources[register] = (self.home(value), crossing)
        return self._device_twins[key]

    def add(self, node: ir.Node, placement: Placement) -> None:
        role, claim = placement.role, placement.claim
        orders = claim.storage_orders if isinstance(claim, GpuClaim) else {}
        inputs = tuple(
            self._on_device(value, orders.get(index), placement.shape_only)
            if value is not None and reads_on_device(placement, index)
            else self.home(value)
            for index, value in enumerate(node.inputs)
        )
        self._homes |= {value: self._new(value, role in (Role.GPU, Role.UPLOAD)) for value in node.outputs}
        outputs = tuple(self._homes[value] for value in node.outputs)

        function: Callable[..., Any] = tuple
        metadata_only, has_kernel, kind = False, False, None
        if isinstance(claim, GpuClaim):
            function, has_kernel, kind = claim.lower, bool(claim.modules), claim.kind
            self.program.modules |= dict.fromkeys((COPY, *claim.modules))
            if claim.state is not None:  # a weight that no other node shares, and that its kernels may change
                inputs = (self._new(ir.Value(), on_device=True), *inputs)
                self.weights[inputs[0]] = Weight(claim.state, None)
        elif role is Role.UPLOAD:
            self.program.sources[outputs[0]] = (inputs[0], Crossing.INTERIOR)
        elif role is not Role.DOWNLOAD:
            function, metadata_only = nodes.bind_cpu_kernel(node), nodes.cpu_kernel(node).metadata_only
            kind = (nodes.cpu_kernel(node), len(outputs), pickle.dumps(nodes.attributes(node)))
        label = nodes.describe(node)
        self.program.operations.append(
            Operation(label, role, function, inputs, outputs, metadata_only, placement.shape_only, has_kernel, kind)
        )
