"""One session's share of a GPU: its stream, its lock, and the memory that it holds or borrows."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Protocol, TypeVar

from cpu_ep import errors
from cpu_ep.dtypes import DType, Shape

from ...device.protocol import Convolution, Device, Matmul, Memory
from .allocator import Allocator, empty_if_idle, is_held_here, value_size
from .device_tensor import DeviceTensor
from .pool import Pool, block_size
from .workspace import OutOfMemory, Workspace, allocate

T = TypeVar("T")
_SCRATCH_SHARE = 16  # of a limit, the most that cuBLASLt gets is one part in this many


class Cache(Protocol):
    """Plans, and their graphs."""

    def drop_graphs(self) -> None: ...

    def give_up_room(self) -> None:
        """Forgets how much of the arena its plans have needed, and what their prologues made."""


class ExecutionContext:
    """Whoever calls it holds `lock`, inside `device.activate()`, except where a method says otherwise."""

    def __init__(self, device: Device, allocator: Allocator, limit: int | None = None, user_stream: int = 0) -> None:
        self.device, self.allocator, self.user_stream, self._limit = device, allocator, user_stream, limit
        self.lock, self.is_closed = threading.RLock(), False
        self.locks = self.lock, allocator.lock, *device.locks  # a thread that holds one may not wait for a run
        self.caches = dict[Hashable, Cache]()
        self.weights: dict[int, Memory] = {}  # by address
        self.workspace: Workspace | None = None  # from the start of a run until it has ended cleanly
        self.settle: Callable[[], None] | None = None  # waits for the current run's work, and reads its fault record
        self.on_larger_plan: Callable[[Sequence[Matmul | Convolution]], None] | None = (
            None  # is given its library calls
        )
        self._pool, self._token, self._kept = Pool(), object(), set[Workspace]()
        self._preferred: Callable[[], Workspace | None] = lambda: None
        self.is_short = False  # a run has fitted only after freeing, so none should take room to spare
        self.output_bytes = 0  # that the current run has allocated for its caller
        if limit is not None:
            device.limit_scratch(limit // _SCRATCH_SHARE)
        allocator.sessions.add(self)
        weakref.finalize(self, allocator.free_idle_values).atexit = False

    @property
    def device_bytes(self) -> int:
        workspace = self._preferred()
        held = sum(memory.nbytes for memory in self.weights.values()) + self._pool.device_bytes
        return held + (workspace.device_bytes if workspace else 0)

    @property
    def is_in_use_here(self) -> bool:
        """True in a signal handler or a custom operator that has interrupted a run. It needs no lock."""
        return is_held_here(self.lock)

    def borrow_workspace(self) -> Workspace:
        """The last one if it is free, since the graphs hold its addresses. A session with a limit has its own."""
        if self.is_closed:
            raise closed_error()
        self.output_bytes = 0
        if (workspace := self._preferred()) is None or not workspace.lease(self._token):
            shared = self.allocator.workspaces.alive() if self._limit is None else ()
            if (workspace := next((each for each in shared if each.lease(self._token)), None)) is None:
                (workspace := Workspace()).lease(self._token)
                if self._limit is None:
                    self.allocator.workspaces.add(workspace)
            self._preferred = weakref.ref(workspace)
        self.workspace = workspace
        return workspace

    def return_workspace(self) -> None:
        workspace, self.workspace, self.settle = self.workspace, None, None
        if workspace is not None:
            workspace.release(self._token)

    def fit(self, workspace: Workspace, arena_bytes: int, upload_bytes: int, download_bytes: int) -> None:
        """Raises OutOfMemory."""
        workspace.fit(arena_bytes, self.device, self.allocate, self._kept)
        workspace.fit_pinned(upload_bytes, download_bytes, self.device)

    def admit(self, nbytes: int) -> int:
        if self._limit is not None and self.device_bytes + self.output_bytes + nbytes > self._limit:
            raise MemoryError
        return nbytes

    def allocate(self, nbytes: int) -> Memory:
        return self.device.allocate(self.admit(nbytes))

    def empty(self, shape: Shape, dtype: DType) -> DeviceTensor:
        """For a value that dies within the run, or that a cache holds."""
        pool, size = self._pool, block_size(prod(shape) * dtype.itemsize)
        if (block := pool.take(size)) is None:
            if pool.should_free_before(size):
                self._free_pool()
            block = pool.add(self.retry_after_freeing(lambda: allocate(self.allocate, "intermediate values", size)))
        return DeviceTensor(self.allocator, block[1].address, shape, dtype, block, None, pool.idle[size])

    def empty_outputs(self, shape: Shape, dtype: DType, count: int) -> list[DeviceTensor]:
        """For values that the caller keeps. They count towards the limit until the run ends."""

        def attempt(nbytes: int) -> list[DeviceTensor]:
            self.admit(nbytes)
            return self.allocator.empty(shape, dtype, count)

        size = count * value_size(shape, dtype)
        tensors = self.retry_after_freeing(lambda: allocate(attempt, "an output", size))
        self.output_bytes += size
        return tensors

    def room_memory(self, nbytes: int) -> Memory:
        """Like `empty_outputs`, for growing caches. It is zeroed, since the check of feeds reads spare rows too."""
        memory = self.retry_after_freeing(lambda: allocate(self.allocate, "a cache", nbytes))
        self.device.zero(memory.address, nbytes)
        self.output_bytes += nbytes
        return memory

    def retry_after_freeing(self, attempt: Callable[[], T]) -> T:
        """Makes room and tries again: first by dropping this session's caches, then those of all idle ones."""
        with contextlib.suppress(OutOfMemory):
            return attempt()
        if self.settle:
            self.settle()
        self._drop_caches()
        was_short, self.is_short = self.is_short, True
        try:
            if self._limit is None:
                return self.allocator.retry_after_freeing(attempt)
            return self._within_limit(attempt)
        except errors.Fail as error:
            self.is_short = was_short  # one hopeless request says nothing of the others
            self._give_up_room()
            limit = "" if self._limit is None else f", and its gpu_mem_limit is {self._limit:,}"
            raise errors.Fail(f"{error}; the session holds {self.device_bytes:,} bytes{limit}") from None

    def _within_limit(self, attempt: Callable[[], T]) -> T:
        """Other sessions lose their caches only if it is the device that is full."""
        try:
            return attempt()
        except OutOfMemory as error:
            if error.nbytes + self.device_bytes + self.output_bytes > (self._limit or 0):
                raise errors.Fail(str(error)) from None
        return self.allocator.retry_after_freeing(attempt)

    def _free_pool(self) -> None:
        self.device.wait()
        for cache in self.caches.values():
            cache.drop_graphs()
        self._pool.free_idle()

    def _give_up_room(self) -> None:
        for cache in self.caches.values():
            cache.give_up_room()

    def _drop_caches(self) -> None:
        self._give_up_room()
        self._free_pool()
        for workspace in filter(None, {*self._kept, self._preferred()}):
            if workspace is self.workspace:
                workspace.empty()
            else:
                empty_if_idle(workspace)

    def drop_caches_if_idle(self) -> None:
        """For another session to call, without the lock."""
        if not self.is_in_use_here and self.lock.acquire(blocking=False):
            try:
                self._drop_caches()
            finally:
                self.lock.release()

    def shrink(self) -> None:
        """Frees all but the weights. It takes the lock itself."""
        with self.device.activate(), self.lock:
            self._drop_caches()
            self.allocator.free_idle_values()

    def close(self) -> None:
        """Waits for a run in progress, then frees everything. It makes no call that a faulted device would refuse.

        A signal handler cannot wait for the work that it has interrupted. The memory then goes with that work's frames.
        """
        if any(map(is_held_here, self.locks)):
            self.is_closed = True
            return
        with self.lock:
            self.is_closed = True
            self.caches.clear()
            self.weights.clear()
            for workspace in list(self._kept):
                empty_if_idle(workspace)
            self._kept.clear()
            self._pool.free_idle()
            self.workspace = self.settle = None
        self.allocator.free_idle_values()


def closed_error() -> errors.Fail:
    return errors.Fail("the session is closed")
