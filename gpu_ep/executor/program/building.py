"""Turns a placed graph into a program. Kernels and attributes are resolved here, once."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from cpu_ep.dtypes import DType
from cpu_ep.traits import MOVEMENT, SHAPE_ONLY
from partitioner import Partition
from partitioner.control.loops import BODY
from partitioner.graph import nodes
from partitioner.graph.weights import Stored, stored
from partitioner.placement.bodies import PLACED
from partitioner.placement.copies import reads_on_device
from partitioner.placement.phases import order_steps
from partitioner.placement.roles import Placement, Role

from ...lowering.copying import COPY
from ...lowering.registry import GpuClaim
from ...lowering.tensor import Buffer, Tensor
from .program import ABSENT, FINITE, Crossing, Loop, Operation, Predicate, Program, Weight


def build_program(partition: Partition) -> tuple[Program, list[Weight]]:
    """The weights come apart, so that the host's copies can go once they are uploaded."""
    weights: list[Weight] = []
    return _Builder(weights, is_body=False).build(partition.graph, partition.placements), weights


def _view(recorder: object, x: Tensor) -> Tensor:
    return x


def _may_hold_floats(dtype: DType | None) -> bool:
    return dtype is None or dtype.kind not in "biu"  # a string may be cast to one


class _Builder:
    def __init__(self, weights: list[Weight], is_body: bool) -> None:
        self.program, self._weights = Program(is_body), weights
        self._fills: set[ir.Value] = set()
        self._homes: dict[ir.Value, int] = {}
        self._device_twins: dict[tuple[ir.Value, tuple[int, ...] | None], int] = {}

    def build(self, graph: ir.Graph, placements: Mapping[ir.Node, Placement]) -> Program:
        program = self.program
        program.inputs = [self.home(value) for value in graph.inputs]
        for node, predicate, phase in order_steps(graph, placements):
            self._add(node, placements[node], tuple([(self.home(x), wanted) for x, wanted in predicate]), phase)
        program.outputs = [self.home(value) for value in graph.outputs]
        if not program.is_body:
            loops = {register: each for each in program.operations if each.loop for register in each.outputs}
            for position, register in enumerate(program.outputs):
                if register in program.on_device:
                    if loop := loops.get(register):
                        program.outputs[position] = register = self._through_segment(register, loop, loop.phase + 1)
                    program.fetched[register] = self._new(program.dtypes[register], on_device=False)
                    program.names[program.fetched[register]] = graph.outputs[position].name or ""
            if program.drops_nans:
                program.checked_inputs = [x for x in program.inputs if _may_hold_floats(program.dtypes[x])]
            if program.checked_inputs:
                program.modules[FINITE] = None
        twins = [(value, register) for (value, _), register in self._device_twins.items()]
        for value, register in (*self._homes.items(), *twins):
            program.names[register], program.dims[register] = value.name or "", nodes.known_dims(value)
        return program

    def _new(self, dtype: DType | None, on_device: bool) -> int:
        register = len(self.program.dtypes)
        self.program.dtypes.append(dtype)
        if on_device:
            self.program.on_device.add(register)
        return register

    def home(self, value: ir.Value | None) -> int:
        """The register on the side where the value is made: the host, for feeds and constants."""
        if value is None:
            return ABSENT
        if value not in self._homes:
            self._homes[value] = self._new(nodes.dtype(value), on_device=False)
            if (array := nodes.constant(value)) is not None:
                self.program.constants[self._homes[value]] = array
        return self._homes[value]

    def _weight(
        self, array: Stored, order: tuple[int, ...] | None = None, shared: bool = True, lasting: bool = False
    ) -> int:
        register = self._new(array.dtype, on_device=True)
        self.program.weights.add(register)
        self._weights.append(Weight(self.program, register, array, order, shared, lasting))
        return register

    def _on_device(self, value: ir.Value, order: tuple[int, ...] | None, shape_only: bool) -> int:
        program, array = self.program, stored(value)
        if array is not None and shape_only:  # not worth uploading
            register = self._new(array.dtype, on_device=True)
            program.constants[register] = Tensor(Buffer(0), array.dtype, array.shape)
            return register
        if array is None and self.home(value) in program.on_device:
            return self.home(value)
        if array is None or len(order or ()) != array.ndim:  # a run reports a weight of the wrong rank
            order = None
        key = (value, order)
        if key in self._device_twins:
            return self._device_twins[key]
        if array is not None:
            return self._device_twins.setdefault(key, self._weight(array, order))
        self._device_twins[key] = register = self._new(nodes.dtype(value), on_device=True)
        if value.is_graph_input() and program.is_body:
            program.twins[self.home(value)] = register
        else:  # the partitioner leaves only these two without a Memcpy node
            program.sources[register] = (
                self.home(value),
                Crossing.FEED if value.is_graph_input() else Crossing.ARGUMENT,
            )
        return register

    def _add(self, node: ir.Node, placement: Placement, predicate: Predicate, phase: int) -> None:
        role, claim = placement.role, placement.claim
        orders = claim.storage_orders if isinstance(claim, GpuClaim) else {}
        inputs = tuple(
            self._on_device(value, orders.get(index), placement.shape_only)
            if value is not None and reads_on_device(placement, index)
            else self.home(value)
            for index, value in enumerate(node.inputs)
        )
        for index, value in enumerate(node.outputs):
            on_device = role is Role.UPLOAD or (claim is not None and index not in claim.host_outputs)
            self._homes[value] = self._new(nodes.dtype(value), on_device)
        outputs = tuple(self._homes[value] for value in node.outputs)

        make = functools.partial(
            Operation,
            nodes.describe(node),
            role,
            outputs=outputs,
            phase=phase,
            predicate=predicate,
            node=nodes.origin(node),
        )
        if isinstance(claim, GpuClaim):
            self.program.modules |= dict.fromkeys((COPY, *(() if placement.shape_only else claim.modules)))
            self.program.drops_nans |= claim.drops_nans
            for update in claim.updates:
                state = self.program.cache_states[inputs[update.input]] = self._new(None, on_device=False)
                self.program.names[state] = f"room({nodes.operand(node, update.input).name})"
            if claim.state is not None:  # a weight that its kernels may change
                inputs = (self._weight(claim.state, shared=False, lasting=not nodes.is_deterministic(node)), *inputs)
            updates = [each._replace(input=each.input + (claim.state is not None)) for each in claim.updates]
            forwards = nodes.is_choice(node) or nodes.is_one_of(node, ["Identity"])
            has_state = claim.state is not None or not nodes.is_deterministic(node)
            operation = make(
                claim.lower,
                inputs,
                shape_only=placement.shape_only,
                updates=updates,
                forwards=forwards,
                has_state=has_state,
                is_fill=self._note_fill(node),
            )
        elif nodes.is_loop(node):
            operation = self._with_body(node, make(tuple, inputs))
        elif role in (Role.UPLOAD, Role.DOWNLOAD):
            operation = make(tuple, inputs, read_back=placement.read_back)
            if role is Role.UPLOAD:
                self.program.sources[outputs[0]] = (inputs[0], Crossing.INTERIOR)
        else:
            kernel = nodes.cpu_kernel(node)
            operation = make(
                nodes.bind_cpu_kernel(node),
                inputs,
                operator=(node.domain, node.op_type),
                metadata_only=kernel.has(SHAPE_ONLY),
                moved=kernel.data if kernel.has(MOVEMENT) else slice(0),
            )
        self.program.operations.append(operation)

    def _note_fill(self, node: ir.Node) -> bool:
        is_view = nodes.is_one_of(node, ("Expand", "Reshape", "Squeeze", "Transpose", "Unsqueeze"))
        is_fill = node.inputs[0] in self._fills if is_view else nodes.is_one_of(node, ("ConstantOfShape", "Range"))
        if is_fill:
            self._fills.add(node.outputs[0])
        return is_fill

    def _with_body(self, node: ir.Node, operation: Operation) -> Operation:
        """The host drives a loop. One whose values are on the device is no CPU node."""
        program, source = self.program, node.meta[BODY]
        builder = _Builder(self._weights, is_body=True)
        body = builder.build(source.graph, node.meta[PLACED].placements)
        joined = list(zip(source.empty_shapes, map(nodes.dtype, node.outputs[source.carried :])))
        on_device = [register in program.on_device for register in operation.outputs]
        program.drops_nans |= body.drops_nans
        loop = Loop(body, source.carried, joined, on_device)
        if operation.role is not Role.GPU:
            return replace(operation, loop=loop)
        program.modules |= {COPY: None} | body.modules
        for position, (value, stays) in enumerate(zip(source.graph.outputs[1:], on_device), 1):
            if stays and (array := nodes.constant(value)) is not None:  # or each iteration would upload it
                body.outputs[position] = builder._through_segment(
                    builder._weight(array), replace(operation, predicate=()), 1
                )
        inputs = [
            self._through_segment(x, operation, operation.phase - 1)
            if x in program.sources or x in program.weights
            else x
            for x in operation.inputs
        ]
        return replace(operation, role=Role.SIZE, inputs=tuple(inputs), loop=loop)

    def _through_segment(self, register: int, loop: Operation, phase: int) -> int:
        """Only segments upload and download, so a feed on its way into a loop passes through one, as does a fetch."""
        result = self._new(self.program.dtypes[register], on_device=True)
        self.program.operations.append(
            Operation(loop.label, Role.GPU, _view, (register,), (result,), phase, loop.predicate)
        )
        return result
