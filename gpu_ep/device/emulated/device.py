"""The Device protocol on the host. Work runs as it is issued, and a graph is a list of calls."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import numpy as np

from cpu_ep.dtypes import FLOATS, INT8, Array

from ...kernels import Module
from .. import cache
from ..protocol import Argument, Convolution, Convolve, Dimensions, Memory, Multiply, Product, Replay
from . import compiler, libraries

_ALIGNMENT = 256
_libraries: dict[Module, ctypes.CDLL] = {}
_lock = threading.Lock()  # the scheduler and shared memory are global, and ctypes releases the GIL


@functools.cache
def _runtime() -> ctypes.CDLL:
    (path,) = cache.built([compiler.runtime_build()])
    return ctypes.CDLL(str(path))


def _pack(argument: Argument) -> bytes:
    if isinstance(argument, np.generic):
        return argument.tobytes().ljust(8, b"\0")
    return argument if isinstance(argument, bytes) else struct.pack("d" if type(argument) is float else "q", argument)


def _launch(entry: Any, arguments: bytes, sizes: bytes) -> None:
    with _lock:
        _runtime().launch(entry, arguments, sizes)


class EmulatedDevice:
    description = "the emulated device (CUDA kernels built for the CPU)"
    scratch_bytes = 0

    def __init__(self) -> None:
        self._recording: list[Callable[[], object]] | None = None
        _runtime()

    def _enqueue(self, function: Callable[..., object], *arguments: object) -> None:
        if self._recording is None:
            function(*arguments)
        else:
            self._recording.append(functools.partial(function, *arguments))

    def activate(self, label: str = "") -> AbstractContextManager[object]:
        return nullcontext()

    def limit_scratch(self, nbytes: int) -> None:
        """NumPy needs none."""

    def use_scratch(self, address: int) -> None:
        """NumPy needs none."""

    def allocate(self, nbytes: int) -> Memory:
        block = np.full(nbytes + _ALIGNMENT, 0xFF, np.uint8)  # NaN and -1, so that reading it unwritten shows
        return Memory(block.ctypes.data + -block.ctypes.data % _ALIGNMENT, nbytes, block)

    def allocate_pinned(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)

    def upload(self, to: int, host_address: int, nbytes: int) -> None:
        self._enqueue(ctypes.memmove, to, host_address, nbytes)

    def download(self, host_address: int, source: int, nbytes: int) -> None:
        self._enqueue(ctypes.memmove, host_address, source, nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        self._enqueue(ctypes.memmove, to, source, nbytes)

    def reaches(self, address: int) -> bool:
        return True

    def zero(self, address: int, nbytes: int) -> None:
        self._enqueue(ctypes.memset, address, 0, nbytes)

    def load(self, modules: Iterable[Module]) -> None:
        missing = [module for module in modules if module not in _libraries]
        for module, path in zip(missing, cache.built([compiler.module_build(module) for module in missing])):
            _libraries[module] = ctypes.CDLL(str(path))

    def struct(self, data: bytes) -> Argument:
        return data

    def launch(
        self, module: Module, kernel: str, grid: Dimensions, block: Dimensions, arguments: Sequence[Argument]
    ) -> None:
        library, packed = _libraries[module], b"".join(map(_pack, arguments))
        most_threads, argument_bytes = (ctypes.c_int * 2).in_dll(library, f"{kernel}_limits")
        assert len(packed) == argument_bytes, f"{kernel} takes {argument_bytes} bytes, not {len(packed)}"
        assert 0 < prod(block) <= most_threads and prod(grid) > 0, f"{kernel} cannot run as {grid} of {block}"
        sizes = struct.pack("6I", *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
        self._enqueue(_launch, getattr(library, f"{kernel}_entry"), packed, sizes)

    def prepare_product(self, product: Product) -> Multiply | None:
        def enqueue(*addresses: int) -> bool:
            self._enqueue(libraries.multiply, product, *addresses)
            return True

        return enqueue if product.dtype in FLOATS or product.dtype == INT8 else None

    def prepare_convolution(self, convolution: Convolution) -> Convolve | None:
        return Convolve(functools.partial(self._enqueue, libraries.convolve, convolution), 0)

    def capture(self, enqueue: Callable[[], object]) -> Replay | None:
        calls: list[Callable[[], object]] = []
        self._recording = calls
        try:
            enqueue()
        finally:
            self._recording = None

        def replay() -> None:
            for call in calls:
                call()

        return replay

    def wait(self) -> None:
        """Nothing is ever pending."""

    wait_for_all = wait

    def recover(self) -> None:
        self._recording = None

    def follow_caller(self, stream: int) -> None:
        """There are no streams."""

    def mark(self) -> object:
        return time.perf_counter()

    def between(self, first: float, second: float) -> float:
        return second - first
