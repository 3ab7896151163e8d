"""The two kinds of work in a plan, and how each is handed to a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..device.protocol import Device, Dimensions, Multiply
from ..kernels import Module
from .layout import words
from .tensor import Tensor

# A Tensor is passed as its address, None as a null pointer, and a tuple as a struct of pointers.
Operand = Tensor | None | int | float | bytes | tuple[Tensor | None, ...]
Bases = Sequence[int]  # the address of each region


def address(tensor: Tensor | None, bases: Bases) -> int:
    if tensor is None:
        return 0
    buffer = tensor.buffer
    assert buffer.region is not None
    return bases[buffer.region] + buffer.offset + tensor.offset


@dataclass(slots=True)
class Launch:
    module: Module
    kernel: str
    operands: Sequence[Operand]
    grid: Dimensions
    block: Dimensions

    def enqueue(self, device: Device, bases: Bases) -> None:
        arguments: list[Any] = list(self.operands)
        for index, operand in enumerate(arguments):
            if operand is None or type(operand) is Tensor:
                arguments[index] = address(operand, bases)
            elif type(operand) is tuple:
                arguments[index] = words(*[address(tensor, bases) for tensor in operand])
        device.launch(self.module, self.kernel, self.grid, self.block, arguments)


@dataclass(slots=True)
class LibraryProduct:
    multiply: Multiply | None
    operands: Sequence[Tensor | None]  # y, a, b, c, bias
    fallback: Callable[[], Launch]  # our own kernel, on the same operands

    def enqueue(self, device: Device, bases: Bases) -> None:
        if self.multiply is None or not self.multiply(*[address(tensor, bases) for tensor in self.operands]):
            self.multiply = None  # a library can refuse at the call what it accepted when it was asked
            self.fallback().enqueue(device, bases)


Step = Launch | LibraryProduct
