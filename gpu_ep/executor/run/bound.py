"""The two ends of a run whose feeds or outputs are on the device."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import DType, Shape

from ...lowering.tensor import PACK_BYTES
from ..memory.allocator import Allocator
from ..memory.context import ExecutionContext
from ..memory.device_tensor import DeviceTensor, Transfers
from ..program.program import Program, Registers
from ..program.stats import RunStats


class Target(NamedTuple):
    """Where an output is to go: to the host, to new memory on a GPU, or into a tensor of the caller's."""

    name: str
    place: Allocator | DeviceTensor | np.ndarray[Any, Any] | None = None

    @property
    def allocator(self) -> Allocator | None:
        place = self.place
        return place.allocator if isinstance(place, DeviceTensor) else place if isinstance(place, Allocator) else None

    def require(self, shape: Shape, dtype: DType) -> None:
        place = self.place
        if isinstance(place, DeviceTensor | np.ndarray) and (place.shape, place.dtype) != (shape, dtype):
            raise errors.InvalidArgument(
                f"output '{self.name}' is {dtype} {list(shape)}, but is bound to {place.dtype} {list(place.shape)}"
            )

    def deliver(self, value: Any, stats: RunStats) -> Any:
        """Takes a result on the host, outside any run. What a GPU cannot hold, such as a sequence, stays there."""
        place = self.place
        if isinstance(place, Allocator):
            if not isinstance(value, np.ndarray) or value.dtype.hasobject:
                return value
            place = DeviceTensor.empty(place, value.shape, value.dtype)
        if place is None or type(value) is DeviceTensor:
            return value
        if not isinstance(value, np.ndarray):
            raise errors.InvalidArgument(f"output '{self.name}' is not a tensor, but is bound to one")
        self.require(value.shape, value.dtype)
        if isinstance(place, DeviceTensor):
            place.write(value, stats)
        else:
            place[...] = value
        return place


class Binding:
    """Plans use a caller's memory in place if it is dense and aligned, and for an output, if nothing else is there."""

    def __init__(
        self, program: Program, context: ExecutionContext, feeds: Sequence[Any], outputs: Sequence[tuple[int, Target]]
    ):
        self._program, self._context, self._outputs = program, context, outputs
        self.inputs = {register: x for register, x in zip(program.inputs, feeds) if type(x) is DeviceTensor}
        self.staying: dict[int, Target] = {}  # the outputs that are made on the device and not downloaded
        for register, target in outputs:
            if register in program.fetched and target.allocator is context.allocator:
                self.staying.setdefault(register, target)

    def enter(self, registers: Registers, read_on_host: Collection[int], transfers: Transfers) -> None:
        self._transfers = transfers  # kept, with its temporaries, until the run has ended
        self._context.device.follow_caller(self._context.user_stream)
        for register, tensor in self.inputs.items():
            if register in read_on_host:
                registers[register] = transfers.download(tensor)
        for twin, register in self._program.input_twins.items():
            if given := self.inputs.get(register):
                registers[twin] = given if _is_plain(given) else transfers.duplicate(given)
        bound = [target.place for _, target in self._outputs if type(target.place) is DeviceTensor]
        self._crowded = _overlapping([*self.inputs.values(), *bound]) if bound else ()

    def allocate(self, registers: Registers, alike: Sequence[int], shape: Shape, dtype: DType) -> None:
        """Gives memory to values that a segment leaves on the device, some of which may be outputs."""
        new = []
        for register in alike:
            if (target := self.staying.get(register)) is None:
                registers[register] = self._context.empty(shape, dtype)
            elif type(place := target.place) is not DeviceTensor:
                new.append(register)
            else:
                target.require(shape, dtype)
                if _is_plain(place) and id(place) not in self._crowded:
                    registers[register] = place
                else:
                    new.append(register)
        for register, tensor in zip(new, self._context.empty_outputs(shape, dtype, len(new)) if new else ()):
            registers[register] = tensor

    @property
    def has_copied(self) -> bool:
        return self._transfers.has_copied

    def leave(self, registers: Registers) -> list[Any]:
        """Each output that is wanted on this GPU is put there. The others are returned on the host."""
        results, transfers = [], self._transfers
        for register, target in self._outputs:
            staying = self.staying.get(register)
            value = registers[register if staying is not None else self._program.fetched.get(register, register)]
            is_tensor = type(value) is DeviceTensor or (isinstance(value, np.ndarray) and not value.dtype.hasobject)
            if is_tensor:
                target.require(value.shape, value.dtype)
            if is_tensor and target.allocator is self._context.allocator:
                value = value if staying is target else transfers.duplicate(value)
            elif type(value) is DeviceTensor:
                value = transfers.download(value)
            results.append(value)
        for position, (_, target) in enumerate(self._outputs):  # last, since a target may be an input's memory
            place, value = target.place, results[position]
            if isinstance(place, DeviceTensor) and type(value) is DeviceTensor and value is not place:
                transfers.write(place, value)
                results[position] = place
        return results


def _is_plain(tensor: DeviceTensor) -> bool:
    return tensor.strides is None and tensor.address % PACK_BYTES == 0


def _overlapping(tensors: Sequence[DeviceTensor]) -> set[int]:
    """The identities of those that share memory with another in the list."""
    spans = [tensor.span() for tensor in tensors]
    lows, highs = sorted(low for low, _ in spans), sorted(high for _, high in spans)
    return {
        id(tensor)
        for tensor, (low, high) in zip(tensors, spans)
        if bisect.bisect_left(lows, high) - bisect.bisect_right(highs, low) > 1
    }
