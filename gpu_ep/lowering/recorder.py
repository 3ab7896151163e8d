"""What a lowering writes to. It records launches, and touches no device."""

import functools
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

from cpu_ep.dtypes import Array, DType, Shape
from cpu_ep.shapes.axes import same_shape
from cpu_ep.shapes.size import ceil_div, computed, peek

from ..device.module import Module
from ..device.protocol import Convolution, Dimensions, Libraries
from . import copying, faults
from .steps import Launch, Moves, Operand, Step, Variant
from .strides import BLOCK
from .tensor import VECTOR_BYTES, Buffer, Tensor, scalar_bits

_MOST_COPIES_OWED = 32  # making one first makes the one that it reads, by recursion


class Recorder:
    def __init__(
        self, libraries: Libraries | None, numbers: faults.Numbers | None = None, keeps_nans: bool = False
    ) -> None:
        self._libraries, self._numbers = libraries, {} if numbers is None else numbers
        self.keeps_nans = keeps_nans  # the data may have some, so no ReLU may be left to a library
        self.steps: list[Step | Moves] = []
        self.pending: dict[Step | Moves, Buffer] = {}  # the steps that came from a buffer's `write_later`
        self.checks: list[faults.Check] = []
        self.node = ""  # the one being lowered
        self.pasts: dict[Tensor, Shape] = {}  # the mode and the capacity of each (caches.py)
        self.presents: dict[tuple[Tensor, Tensor], int] = {}  # by past and present: its capacity, unless dense and new
        self.at_end: dict[tuple[Callable[..., None], Module], list[Any]] = {}  # work that `finish` does together
        self._dense_copies: dict[tuple[Buffer, int], list[tuple[Tensor, Tensor]]] = {}  # each view, and its copy

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return Tensor(Buffer(prod(shape) * dtype.itemsize), dtype, shape)

    def literal(self, array: Array) -> Tensor:
        """A host value as a tensor. It is written to the device only if a kernel needs its address."""
        tensor = self.empty(array.shape, array.dtype)
        tensor.buffer.scalar = scalar_bits(array)
        tensor.buffer.write_later = functools.partial(copying.write_argument, array)
        return tensor

    def check(self, complaint: str, node: str = "") -> tuple[Tensor, int]:
        """The two operands with which a kernel reports bad data in a node, by default the current one."""
        self.checks.append(faults.Check(node or self.node, complaint))
        return faults.RECORD, self._numbers.setdefault(self.checks[-1], len(self._numbers) + 1)

    def launch(
        self, module: Module, kernel: str | Variant, operands: Sequence[Operand], grid: Dimensions, block: Dimensions
    ) -> None:
        if 0 not in grid:
            self.add(Launch(module, kernel, operands, grid, block))

    def launch_threads(self, module: Module, kernel: str | Variant, operands: Sequence[Operand], threads: int) -> None:
        self.launch(module, kernel, operands, (ceil_div(threads, BLOCK),), (BLOCK,))

    def add(self, step: Step | Moves) -> None:
        self.use([tensor.buffer for tensor in step.tensors])
        self.steps.append(step)

    def convolution_workspace(self, problem: Convolution) -> int | None:
        """The bytes that the device's library needs for it. None: the library refuses."""
        return computed(_convolution_workspace, self._libraries, problem)

    def prefers_unfolding(self, problem: Convolution) -> bool:
        return computed(_prefers_unfolding, self._libraries, problem)

    def extend(self, steps: Iterable[Step | Moves]) -> None:
        for step in steps:
            self.add(step)

    def use(self, buffers: Sequence[Buffer]) -> None:
        """Writes those that have waited for a reader."""
        for buffer in buffers:
            if write := buffer.write_later:
                buffer.write_later = buffer.copy_of = None
                for step in write(buffer):
                    self.pending[step] = buffer
                    self.add(step)

    def finish(self) -> None:
        """Records what has to follow every node, and so every check of data."""
        for (record, module), items in self.at_end.items():
            record(self, module, items)

    def copy(self, to: Tensor, source: Tensor) -> None:
        if to.size:
            self.extend(copying.copy(to, source))

    def move(self, *pairs: tuple[Tensor, Tensor]) -> None:
        """Like `copy` for each (to, source), where nothing else writes to those places. It may then cost no launch."""
        if filled := [(to, source) for to, source in pairs if to.size]:
            self.add(Moves(filled))

    def dense(self, x: Tensor) -> Tensor:
        """Views cost nothing until a kernel needs row-major data. Readers of one view share the copy."""
        if x.is_dense:
            return x.view(x.shape)
        known = self._dense_copies.setdefault((x.buffer, peek(x.offset)), [])  # to miss one is only slower
        for view, copy in known:
            if (view.offset, view.shape, view.strides) == (x.offset, x.shape, x.strides):
                return copy
        if x.buffer.copies_owed >= _MOST_COPIES_OWED:
            self.use([x.buffer])
        known.append((x, copy := self.empty(x.shape, x.dtype)))
        copy.buffer.copies_owed = 1 + (x.buffer.copies_owed if x.buffer.copy_of else 0)
        copy.buffer.copy_of = copy.buffer.original = x
        copy.buffer.write_later = lambda buffer: [Moves([(Tensor(buffer, x.dtype, x.shape), x)])]
        return copy

    def aligned(self, x: Tensor) -> Tensor:
        """Dense, and aligned for 16-byte loads."""
        if (dense := self.dense(x)).alignment == VECTOR_BYTES:
            return dense
        self.move((copy := self.empty(x.shape, x.dtype), x))
        return copy

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if (source := x.uncopied()) and same_shape(source.shape, shape):  # one Reshape undoes another
            return source
        if source and len(shape) > source.ndim and (view := source.try_reshape(shape)):
            return view
        return x.try_reshape(shape) or self.dense(x).view(shape)

    def deliver(self, x: Tensor, region: int, offset: int) -> Tensor:
        """Makes x end up, dense, at a fixed place: its producer writes there if it can, else a copy does."""
        buffer = x.buffer
        if buffer.region is None and buffer.nbytes == x.nbytes and x.is_dense:
            buffer.region, buffer.offset = region, offset
            self.use([buffer])
            return x.view(x.shape)
        placed = Tensor(Buffer(x.nbytes, region, offset), x.dtype, x.shape)
        self.move((placed, x))
        return placed


def _convolution_workspace(libraries: Libraries | None, problem: Convolution) -> int | None:
    convolve = libraries.prepare_convolution(problem) if libraries else None
    return int(convolve.workspace_bytes) if convolve else None


def _prefers_unfolding(libraries: Libraries | None, problem: Convolution) -> bool:
    return libraries is not None and libraries.prefers_unfolding(problem)


class ShapesOnly(Recorder):
    """For a node of which only the shape is read, such as one that a fused node has replaced. It records nothing."""

    def __init__(self) -> None:
        super().__init__(None)

    def add(self, step: Step | Moves) -> None:
        pass

    def use(self, buffers: Sequence[Buffer]) -> None:
        pass
