"""The kinds of work in a plan, and how each is handed to a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..device.protocol import Convolve, Device, Dimensions, Multiply
from ..kernels import Module
from .strides import words
from .tensor import Buffer, Tensor

# A Tensor is passed as its address, None as a null pointer, and a tuple as a struct of pointers.
Operand = Tensor | None | int | float | bytes | tuple[Tensor | None, ...]
Bases = Sequence[int]  # the address of each region


def address(tensor: Tensor, bases: Bases) -> int:
    buffer = tensor.buffer
    assert buffer.region is not None
    return bases[buffer.region] + buffer.offset + tensor.offset


def _pointers(operands: Sequence[Operand]) -> list[tuple[int, int, int]]:
    """For each Tensor: its position, its region, and its offset in that."""
    return [
        (at, x.buffer.region or 0, x.buffer.offset + x.offset) for at, x in enumerate(operands) if type(x) is Tensor
    ]


def _resolved(arguments: Sequence[Any], pointers: Sequence[tuple[int, int, int]], bases: Bases) -> list[Any]:
    resolved = list(arguments)
    for at, region, offset in pointers:
        resolved[at] = bases[region] + offset
    return resolved


class Launch:
    """Its buffers are all placed before it is first enqueued, so it sorts its operands out then."""

    def __init__(
        self, module: Module, kernel: str, operands: Sequence[Operand], grid: Dimensions, block: Dimensions
    ) -> None:
        self.module, self.kernel, self.operands, self.grid, self.block = module, kernel, operands, grid, block
        self._arguments: list[Any] | None = None

    def enqueue(self, device: Device, bases: Bases) -> None:
        if self._arguments is None:
            operands = self.operands
            self._pointers = _pointers(operands)
            self._tables = [(at, [0] * len(x), _pointers(x)) for at, x in enumerate(operands) if type(x) is tuple]
            self._arguments = [device.struct(x) if type(x) is bytes else 0 if x is None else x for x in operands]
        arguments = _resolved(self._arguments, self._pointers, bases)
        for at, nulls, pointers in self._tables:
            arguments[at] = device.struct(words(*_resolved(nulls, pointers, bases)))
        device.launch(self.module, self.kernel, self.grid, self.block, arguments)


class LibraryProduct:
    def __init__(
        self, multiply: Multiply | None, operands: Sequence[Tensor | None], fallback: Callable[[], Launch]
    ) -> None:
        """The operands are y, a, b, c and the bias. `fallback` gives our own kernel on the same ones."""
        self._multiply, self.operands, self._fallback = multiply, operands, fallback
        self._pointers: list[tuple[int, int, int]] = []

    def enqueue(self, device: Device, bases: Bases) -> None:
        self._pointers = self._pointers or _pointers(self.operands)
        if self._multiply is None or not self._multiply(*_resolved((0, 0, 0, 0, 0), self._pointers, bases)):
            self._multiply = None  # a library can refuse at the call what it accepted when it was asked
            self._fallback().enqueue(device, bases)


class LibraryConvolution:
    def __init__(self, convolve: Convolve, operands: Sequence[Tensor | None]) -> None:
        self._convolve, self.operands = convolve, operands

    def enqueue(self, device: Device, bases: Bases) -> None:
        self._convolve.enqueue(*[address(x, bases) if x else 0 for x in self.operands])


Step = Launch | LibraryProduct | LibraryConvolution
# A template's step comes with its own regions: for each, a buffer and where in that it starts.
PlacedStep = tuple[Step, Sequence[Buffer] | None, Sequence[int]]


def enqueue_all(steps: Sequence[PlacedStep], device: Device, bases: Bases) -> None:
    current, regions = None, bases
    for step, buffers, starts in steps:
        if buffers is not current:  # a buffer with no region is one that no step touches
            current = buffers
            regions = (
                [bases[x.region or 0] + x.offset + start for x, start in zip(buffers, starts)] if buffers else bases
            )
        step.enqueue(device, regions)
