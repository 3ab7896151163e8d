"""The two kinds of work in a plan, and how each is handed to a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..device.protocol import Device, Dimensions, Multiply
from ..kernels import Module
from .layout import words
from .tensor import Buffer, Tensor

# A Tensor is passed as its address, None as a null pointer, and a tuple as a struct of pointers.
Operand = Tensor | None | int | float | bytes | tuple[Tensor | None, ...]
Bases = Sequence[int]  # the address of each region


def address(tensor: Tensor | None, bases: Bases) -> int:
    if tensor is None:
        return 0
    buffer = tensor.buffer
    assert buffer.region is not None
    return bases[buffer.region] + buffer.offset + tensor.offset


class Launch:
    def __init__(
        self, module: Module, kernel: str, operands: Sequence[Operand], grid: Dimensions, block: Dimensions
    ) -> None:
        self.module, self.kernel, self.operands, self.grid, self.block = module, kernel, operands, grid, block
        self._arguments: list[Any] | None = None  # all but the addresses, in the device's form
        self._pointers: list[tuple[int, Any]] = []

    def enqueue(self, device: Device, bases: Bases) -> None:
        if self._arguments is None:
            self._pointers = [(at, x) for at, x in enumerate(self.operands) if type(x) in (Tensor, tuple)]
            self._arguments = [device.struct(x) if type(x) is bytes else 0 if x is None else x for x in self.operands]
        arguments = self._arguments.copy()
        for at, x in self._pointers:
            if type(x) is Tensor:
                arguments[at] = address(x, bases)
            else:
                arguments[at] = device.struct(words(*[address(tensor, bases) for tensor in x]))
        device.launch(self.module, self.kernel, self.grid, self.block, arguments)


class LibraryProduct:
    def __init__(
        self, multiply: Multiply | None, operands: Sequence[Tensor | None], fallback: Callable[[], Launch]
    ) -> None:
        """The operands are y, a, b, c and the bias. `fallback` gives our own kernel on the same ones."""
        self._multiply, self.operands, self._fallback = multiply, operands, fallback

    def enqueue(self, device: Device, bases: Bases) -> None:
        if self._multiply is None or not self._multiply(*[address(tensor, bases) for tensor in self.operands]):
            self._multiply = None  # a library can refuse at the call what it accepted when it was asked
            self._fallback().enqueue(device, bases)


Step = Launch | LibraryProduct
# A template's step comes with its own regions: for each, a buffer and where in that it starts.
PlacedStep = tuple[Step, Sequence[Buffer] | None, Sequence[int]]


def enqueue_all(steps: Sequence[PlacedStep], device: Device, bases: Bases) -> None:
    for step, buffers, starts in steps:
        if buffers is None:
            step.enqueue(device, bases)
        else:  # a buffer with no region is one that no step touches
            step.enqueue(device, [bases[x.region or 0] + x.offset + start for x, start in zip(buffers, starts)])
