"""InferenceSession."""

from __future__ import annotations

import hashlib
import os
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cpu_ep import errors
from partitioner import Partition, partition
from partitioner.control.bodies import all_graphs
from partitioner.read import Source, read_bytes
from partitioner.signature import Port
from partitioner.types import type_name

from .device import open_device
from .device.protocol import Device
from .executor.executor import Executor
from .executor.stats import RunStats
from .feeds import FeedChecker, describe_feed, listed
from .options import CPU, CUDA, Providers, SessionOptions, parse_providers, partition_settings
from .provider import GpuProvider


@dataclass(frozen=True)
class NodeArg:
    """An input or output. Its shape holds sizes, names of symbolic dimensions, and None for unknown ones."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]


def _node_args(ports: Sequence[Port]) -> list[NodeArg]:
    names = [type_name(port.type) for port in ports]
    return [
        NodeArg(port.name, name, list(port.dims or ()) if name.startswith(("tensor", "optional(tensor")) else [])
        for port, name in zip(ports, names)
    ]


def _digest(source: Source) -> bytes:
    return hashlib.sha256(read_bytes(source)).digest()


class _Variant(NamedTuple):
    checker: FeedChecker
    executor: Executor


class InferenceSession:
    """A loaded model. Any number of threads may call `run`; on a device, they take turns."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if not isinstance(path_or_bytes, (str, os.PathLike, bytes)):
            raise errors.InvalidArgument(f"the model is a {type(path_or_bytes).__name__}; expected a path or bytes")
        if not isinstance(sess_options, SessionOptions | None):
            raise errors.InvalidArgument("sess_options must be a gpu_ep.SessionOptions")
        cuda, may_fall_back = parse_providers(providers, provider_options)
        self._device: Device | None = None
        try:
            self._device = open_device(cuda.device, cuda.device_id) if cuda else None
        except errors.EPFail as error:
            if not may_fall_back:
                raise errors.EPFail(f"{CUDA} cannot start: {error}") from error
            warnings.warn(f"gpu-ep runs on the CPU, since {CUDA} cannot start: {error}", RuntimeWarning, stacklevel=2)
            cuda = None
        self._provider = GpuProvider(tf32=cuda.precision == "tf32") if cuda else None
        self._settings = partition_settings(sess_options or SessionOptions(), cuda)
        self._device_lock, self._variants_lock, self._thread = threading.Lock(), threading.Lock(), threading.local()

        placed = partition(path_or_bytes, self._provider, self._settings)
        self._signature, self._report = placed.signature, placed.report
        self._required = frozenset(port.name for port in placed.signature.inputs)
        self._output_positions = {port.name: position for position, port in enumerate(placed.signature.outputs)}
        # An input with a default is a constant until it is fed. Then the model is loaded again, with it as an input.
        self._variants = {frozenset[str](): self._build(placed)}
        self._source: Source = b""
        if placed.signature.overridable:
            self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.path.abspath(path_or_bytes)
            self._digest = _digest(self._source)

    def _build(self, placed: Partition) -> _Variant:
        executor = Executor(placed, self._device, self._device_lock)
        for value in (value for graph in all_graphs(placed.graph) for value in graph.initializers.values()):
            value.const_value = None  # a graph is cyclic, so its weights would linger until a full collection
        return _Variant(FeedChecker(placed.signature.inputs), executor)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """Computes the named outputs, or all of them. The arrays returned are the caller's own."""
        if not isinstance(input_feed, Mapping):
            raise errors.InvalidArgument(f"the feeds are a {type(input_feed).__name__}; expected a dict of arrays")
        checker, executor = self._variant(frozenset(input_feed.keys() - self._required))
        positions, feeds, stats = self._positions(output_names), checker.check(input_feed), RunStats()
        try:
            return executor.run(feeds, positions, stats)
        except errors.InvalidArgument as error:
            shapes = ", ".join(f"{name} {describe_feed(feed)}" for name, feed in zip(checker.names[:8], feeds))
            raise errors.InvalidArgument(f"{error} (inputs: {shapes or 'none'})") from error.__cause__
        finally:
            self._thread.last_run = stats

    def _variant(self, overridden: frozenset[str]) -> _Variant:
        if overridden not in self._variants:
            if unknown := overridden - {port.name for port in self._signature.overridable}:
                expected = listed(port.name for port in self._signature.inputs)
                raise errors.InvalidArgument(f"unknown input {listed(sorted(map(str, unknown)))}; expected {expected}")
            with self._variants_lock:
                if overridden not in self._variants:
                    if _digest(self._source) != self._digest:
                        raise errors.Fail(
                            f"feeding {listed(sorted(overridden))} loads the model again, but its file has changed"
                        )
                    settings = replace(self._settings, overridden=overridden)
                    self._variants[overridden] = self._build(partition(self._source, self._provider, settings))
        return self._variants[overridden]

    def _positions(self, names: Sequence[str] | None) -> Sequence[int]:
        everything = range(len(self._signature.outputs))
        if names is None:
            return everything
        if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(x, str) for x in names):
            raise errors.InvalidArgument(f"output_names must be None or a list of {listed(self._output_positions)}")
        try:
            return [self._output_positions[name] for name in names] or everything
        except KeyError as error:
            raise errors.InvalidArgument(f"unknown output {error}; expected {listed(self._output_positions)}") from None

    def _device_bytes(self) -> int:
        """What the session holds now, which is also the most that it has held."""
        scratch = self._device.scratch_bytes if self._device else 0
        return scratch + sum(variant.executor.device_bytes for variant in self._variants.values())

    @property
    def last_run(self) -> RunStats | None:
        """What the calling thread's latest run did, or None before its first."""
        return getattr(self._thread, "last_run", None)

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self._signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self._signature.overridable)

    def get_providers(self) -> list[str]:
        return [CUDA, CPU] if self._device else [CPU]
