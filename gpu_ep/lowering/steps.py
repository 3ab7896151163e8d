"""The two kinds of work in a plan: launches of our kernels, and calls of the device's libraries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from ..device.module import Module
from ..device.protocol import Convolution, Device, Dimensions, Matmul
from .structs import to_words
from .tensor import Tensor

Operand = Any  # a number, a Tensor, None for a null pointer, or a struct (structs.py)
Bases = Sequence[int]  # the address of each region


class Variant(NamedTuple):
    """One of several kernels with the same parameters. Sizes may choose between them without needing another plan."""

    stem: str
    suffix: Callable[[int], object]
    width: int

    @property
    def name(self) -> str:
        return f"{self.stem}_{self.suffix(self.width)}"


def by_unit(stem: str, unit: int) -> Variant:
    return Variant(stem, int, unit)


def _vector_suffix(lanes: int) -> str:
    return "vectorized" if lanes > 1 else "scalar"


def by_lanes(stem: str, lanes: int) -> Variant:
    return Variant(stem, _vector_suffix, lanes)


class Output(NamedTuple):
    """Lets a step write straight into a Concat's part, or wherever else its result would be copied to."""

    y: Tensor  # dense, and all that the step writes
    write_to: Callable[[Tensor], Step | None]  # the same step for any view of y's shape. None: it cannot, or is slow.


class Launch:
    output: Output | None = None

    def __init__(
        self, module: Module, kernel: str | Variant, operands: Sequence[Operand], grid: Dimensions, block: Dimensions
    ) -> None:
        self.module, self.kernel = module, kernel
        self.geometry = (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
        self.arguments = list(map(to_words, operands))
        self.tensors = [word for words in self.arguments for word in words if type(word) is Tensor]


# Gives our own kernel for a matmul, on y, a, b, c and the bias, or on their addresses.
Fallback = Callable[[Matmul, Sequence[Operand]], Launch]


class LibraryCall:
    """A matmul's operands are y, a, b, c and the bias. A convolution's are those of `Convolve.enqueue`."""

    output: Output | None = None

    def __init__(
        self, problem: Matmul | Convolution, operands: Sequence[Tensor | None], fallback: Fallback | None = None
    ) -> None:
        self.problem, self.operands, self.fallback = problem, operands, fallback
        self.tensors = list(filter(None, operands))


Step = Launch | LibraryCall


def only(steps: Sequence[Step]) -> Step | None:
    return steps[0] if len(steps) == 1 else None


class Moves:
    """Copies (to, source) into places that nothing else writes. The planner saves them, or makes launches of them."""

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.pairs, self.tensors = pairs, list(chain(*pairs))


def address(tensor: Tensor, bases: Bases) -> int:
    buffer = tensor.buffer
    assert buffer.region is not None
    return bases[buffer.region] + buffer.offset + tensor.offset


def launch_now(device: Device, launch: Launch, bases: Bases = (0,)) -> None:
    """Outside any plan."""
    words = np.array([address(x, bases) if type(x) is Tensor else x for x in chain(*launch.arguments)], np.int64)
    starts = accumulate(map(len, launch.arguments), initial=0)
    pointers = words.ctypes.data + 8 * np.fromiter(starts, np.int64)
    kernel = device.kernel(launch.module, launch.kernel if isinstance(launch.kernel, str) else launch.kernel.name)
    device.launch([[kernel, *launch.geometry, pointers.ctypes.data, words.nbytes]])
