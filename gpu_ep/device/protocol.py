"""What the executor needs from a device. Everything above this line of abstraction is the same on all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from cpu_ep.dtypes import Array, DType

from ..kernels import Module

Argument = Any  # an int is an address or an i64, and a float is a double; a NumPy scalar; or a `Device.struct`
Dimensions = tuple[int, ...]
Replay = Callable[[], None]

ACTIVATIONS = ("", "relu", "gelu_tanh")  # this ReLU turns NaN into 0


class Memory(NamedTuple):
    address: int
    nbytes: int
    owner: object  # the memory lives as long as this does


class Matrix(NamedTuple):
    """A batch of matrices in memory. Strides are in elements."""

    transposed: bool  # stored column by column
    leading: int  # from one stored row to the next
    batch_stride: int
    alignment: int  # bytes


class Product(NamedTuple):
    """y[m, n] = activation(alpha * a[m, k] b[k, n] + beta * c[m, n] + bias[n]). No size is 0; y and c are row-major."""

    dtype: DType
    batch: int
    m: int
    n: int
    k: int
    y: Matrix
    a: Matrix
    b: Matrix
    c: Matrix | None
    bias_alignment: int  # 0: no bias
    alpha: float
    beta: float
    tf32: bool
    activation: str  # one of ACTIVATIONS


# Enqueues a product, given the addresses of y, a, b, c and the bias. False: refused, and nothing was enqueued.
Multiply = Callable[[int, int, int, int, int], bool]


class Device(Protocol):
    """One stream of work. Calls enqueue and return, except `wait`. It serves one thread at a time."""

    description: str
    scratch_bytes: int  # that it holds for its libraries

    def activate(self) -> AbstractContextManager[object]:
        """Every other call is made inside this, which also turns the device's errors into ours."""

    def allocate(self, nbytes: int) -> Memory:
        """Aligned to 256 bytes. Raises MemoryError."""

    def allocate_pinned(self, nbytes: int) -> Array:
        """Host bytes that captured copies may read and write."""

    def upload(self, to: int, host_address: int, nbytes: int) -> None: ...

    def download(self, host_address: int, source: int, nbytes: int) -> None: ...

    def zero(self, address: int, nbytes: int) -> None: ...

    def load(self, modules: Iterable[Module]) -> None:
        """Compiles what is not cached, and makes the kernels ready to launch."""

    def struct(self, data: bytes) -> Argument:
        """Prepares bytes for passing by value."""

    def launch(
        self, module: Module, kernel: str, grid: Dimensions, block: Dimensions, arguments: Sequence[Argument]
    ) -> None: ...

    def prepare_product(self, product: Product) -> Multiply | None:
        """None if the library is absent or refuses."""

    def capture(self, enqueue: Callable[[], object]) -> Replay | None:
        """Records what `enqueue` does without running it. None if that failed."""

    def wait(self) -> None: ...
