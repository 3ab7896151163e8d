"""InferenceSession."""

from __future__ import annotations

import copy
import functools
import logging
import os
import threading
import time
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from cpu_ep import errors
from partitioner import Partition, Settings, partition
from partitioner.control.bodies import all_graphs
from partitioner.loading.read import Source
from partitioner.signature import ModelMetadata, Port
from partitioner.types import type_name

from . import startup
from .background import Callback, run_in_background
from .binding.io_binding import IOBinding
from .binding.value import OrtValue
from .device import open_device
from .device.protocol import Device
from .environment import PROCESS
from .executor.allocator import allocator_of
from .executor.bound import Target
from .executor.executor import Executor
from .executor.profile import PROFILE, Profile
from .executor.stats import RunStats
from .executor.stopping import SHOULD_STOP
from .executor.tenant import Tenant, closed_error
from .feeds import FeedChecker, describe_feed, listed
from .log import Log
from .options import CPU, CUDA, CudaOptions, Providers, RunOptions, SessionOptions, parse_providers, partition_settings
from .options.keys import NO_CPU_FALLBACK, SHRINK
from .options.providers import choose_providers
from .options.spelling import check_open_name
from .origin import Origin
from .provider import GpuProvider
from .threads import limit_threads

_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_CALLER = 4  # as a warning's stack level in `_start`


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


class _Variant(NamedTuple):
    checker: FeedChecker
    executor: Executor


def _build(placed: Partition, tenant: Tenant | None, settings: Settings) -> _Variant:
    executor = Executor(placed, tenant, share_weights=bool(settings.initializers))
    for value in (value for graph in all_graphs(placed.graph) for value in graph.initializers.values()):
        value.const_value = None  # a graph is cyclic, so its weights would linger until a full collection
    return _Variant(FeedChecker(placed.signature.inputs), executor)


def _start(providers: Providers, fallback: bool) -> tuple[CudaOptions | None, Device | None]:
    cuda, lists_cpu = parse_providers(providers, None, stacklevel=_CALLER + 1)
    if PROCESS.is_dropin:
        cuda, lists_cpu = startup.as_dropin(cuda), True  # onnxruntime ends every list with the CPU
    try:
        return cuda, open_device(cuda.device, cuda.device_id) if cuda else None
    except errors.EPFail as error:
        if not (fallback and lists_cpu):
            raise errors.EPFail(f"{CUDA} cannot start: {error}") from error
        warnings.warn(f"gpu-ep runs on the CPU, since {CUDA} cannot start: {error}", RuntimeWarning, _CALLER)
        return None, None


class InferenceSession:
    """A loaded model. Any number of threads may call `run`; on a device, they take turns."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, (str, os.PathLike, bytes)):
            raise errors.WrongType(f"the model is a {type(path_or_bytes).__name__}; expected a path or bytes")
        if not isinstance(sess_options, SessionOptions | None):
            raise errors.WrongType("sess_options must be a gpu_ep.SessionOptions")
        for name in kwargs:
            check_open_name("argument", name, ("sess_options", "providers", "provider_options", *_KEYWORDS))
        # Programs read these two, since onnxruntime has no public way to ask.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        given = sess_options or SessionOptions()
        self._sess_options, self._enable_fallback = copy.copy(given), kwargs.get("enable_fallback", 1) in (1, "1")
        self._log = Log(given.log_severity_level, given.logid)
        self._variants_lock, self._thread = threading.Lock(), threading.local()
        self._profile = profile = Profile(given.profile_file_prefix) if given.enable_profiling else None
        self._profile_start_ns, started = profile.started_ns if profile else 0, time.perf_counter_ns()
        self._load(path_or_bytes, given, providers, provider_options)
        if profile:
            profile.add("Session", "session_initialization", started, time.perf_counter_ns())
            self._write_profile = weakref.finalize(self, profile.write)  # as onnxruntime does, if it is never ended
        if given.optimized_model_filepath:
            startup.save_optimized(path_or_bytes, given, self._settings)

    def _load(
        self,
        source: Source,
        options: SessionOptions,
        providers: Providers | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
    ) -> None:
        """If it fails, the session is as it was."""
        asked = list(choose_providers(providers, provider_options).items()) or list(options._providers)
        all_on_gpu = options._config.get(NO_CPU_FALLBACK) == "1"
        cuda, device = _start(asked, self._enable_fallback and not all_on_gpu)
        provider = GpuProvider(tf32=cuda.precision == "tf32") if cuda else None
        settings, origin, tenant = partition_settings(options, cuda), Origin.of(source), None
        if cuda and device:
            tenant = Tenant(device, allocator_of(cuda.device, cuda.device_id), cuda.memory_limit, cuda.user_stream)
        startup.stop_if_cancelled(options)
        placed = partition(source, provider, settings)
        startup.stop_if_cancelled(options)
        if all_on_gpu:
            startup.require_no_cpu_nodes(placed, device is not None)
        origin = origin.with_weights(placed.signature.weight_files)
        if placed.signature.overridable:
            origin = origin.pinned("feeding an input that has a default")
        threads = options.intra_op_num_threads if options.use_per_session_threads else PROCESS.threads
        uses_numpy = any(startup.cpu_nodes(placed.graph, placed.placements))
        variant = _build(placed, tenant, settings)
        startup.log_placement(self._log, placed.report, device.description if device else "the CPU provider")

        with self._variants_lock:
            self._origin, self._asked, self._cuda, self._settings = origin, asked, cuda, settings
            self._device, self._tenant, self._provider = device, tenant, provider
            self._signature, self._report = placed.signature, placed.report
            self._threads = threads if uses_numpy else 0
            self._required = frozenset(port.name for port in placed.signature.inputs)
            self._output_positions = {port.name: position for position, port in enumerate(placed.signature.outputs)}
            # An input with a default is a constant until it is fed. Then the model is loaded again, with that input.
            self._variants = {frozenset[str](): variant}

    def __getstate__(self) -> dict[str, Any]:
        """A recipe that loads the model again, on the providers that were asked for. It holds nothing of a device."""
        options = copy.copy(self._sess_options)
        options.optimized_model_filepath = ""  # it is written already
        return {
            "origin": self._origin.portable("unpickling"),
            "options": options,
            "providers": self._asked,
            "fallback": self._enable_fallback,
            "attributes": {name: value for name, value in vars(self).items() if not name.startswith("_")},
        }

    def __setstate__(self, recipe: dict[str, Any]) -> None:
        arguments = recipe["origin"].verified("unpickling"), recipe["options"], recipe["providers"]
        InferenceSession.__init__(self, *arguments, enable_fallback=recipe["fallback"])
        vars(self).update(recipe["attributes"])

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Computes the named outputs, or all of them. The arrays returned are the caller's own."""
        return self._execute(*self._prepare(output_names, input_feed), run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread then calls `callback(outputs, user_data, error)`; on success, error is ""."""
        prepared = self._prepare(output_names, input_feed)
        run_in_background(lambda: self._execute(*prepared, run_options), callback, user_data)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Computes the bound outputs, which are complete when it returns."""
        if not isinstance(iobinding, IOBinding):
            raise errors.WrongType(f"the binding is a {type(iobinding).__name__}; expected an IOBinding")
        if not (targets := list(iobinding._targets.values())):
            raise errors.Refused("no output is bound; call bind_output for each that is wanted")
        try:
            values = self._run_to(targets, iobinding._inputs, run_options)
        except errors.InvalidArgument as error:
            raise errors.Refused(str(error)) from error.__cause__
        iobinding._outputs.update(zip(iobinding._targets, values))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The outputs stay on the session's GPU if an input is on a GPU, and are on the CPU otherwise."""
        feeds, ports = input_dict_ort_values, self._signature.outputs
        if not isinstance(feeds, Mapping) or not all(isinstance(x, OrtValue) for x in feeds.values()):
            raise errors.UnknownAttribute("the feeds must be a dict of OrtValues; `run` takes arrays")
        stays = any(x.device_name() != "cpu" for x in feeds.values())
        place = self._tenant.allocator if stays and self._tenant else None
        return self._run_to([Target(ports[at].name, place) for at in self._positions(output_names)], feeds, run_options)

    def _run_to(
        self, targets: Sequence[Target], feeds: Mapping[str, Any], run_options: RunOptions | None
    ) -> list[OrtValue]:
        variant, checked, positions = self._prepare([target.name for target in targets], feeds)
        results = self._execute(variant, checked, positions, run_options, targets)
        return [OrtValue(x, type_name(self._signature.outputs[at].type)) for x, at in zip(results, positions)]

    def _prepare(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> tuple[_Variant, list[Any], Sequence[int]]:
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            raise errors.UnknownAttribute(f"the feeds are a {type(input_feed).__name__}; expected a dict of arrays")
        variant = self._variant(input_feed)
        positions = self._positions(output_names)
        return variant, variant.checker.check(input_feed), positions

    def _execute(
        self,
        variant: _Variant,
        feeds: Sequence[Any],
        positions: Sequence[int],
        run_options: RunOptions | None,
        targets: Sequence[Target] | None = None,
    ) -> list[Any]:
        stats, log, should_stop = RunStats(), self._log, None
        if isinstance(run_options, RunOptions):
            log = log.within(run_options.log_severity_level, run_options.logid)
            should_stop = functools.partial(getattr, run_options, "terminate")
        token, profile = SHOULD_STOP.set(should_stop), self._profile
        profiling, started = PROFILE.set(profile), time.perf_counter_ns() if profile else 0
        try:
            with limit_threads(self._threads) if self._threads > 0 else nullcontext():
                results = variant.executor.run(feeds, positions, stats, targets)
            if isinstance(run_options, RunOptions) and self._tenant and "gpu" in run_options._config.get(SHRINK, ""):
                self._tenant.shrink()
            return results
        except errors.InvalidArgument as error:
            shapes = ", ".join(f"{name} {describe_feed(feed)}" for name, feed in zip(variant.checker.names[:8], feeds))
            raise errors.BadOperands(f"{error} (inputs: {shapes or 'none'})") from error.__cause__
        except MemoryError as error:  # such as when an output that is only a broadcast view is given its own memory
            raise errors.Fail(f"out of host memory ({error})") from error
        finally:
            SHOULD_STOP.reset(token)
            PROFILE.reset(profiling)
            self._thread.last_run = stats
            if profile:
                profile.add("Session", "model_run", started, time.perf_counter_ns())
            if log.wants(logging.DEBUG):
                log.write(logging.DEBUG, f"ran: {stats}")

    def _variant(self, input_feed: Mapping[str, Any]) -> _Variant:
        overridden = frozenset(input_feed.keys() - self._required)
        if variant := self._variants.get(overridden):
            return variant
        self._require_open()
        if unknown := overridden - {port.name for port in self._signature.overridable}:
            kind = errors.MissingInput if self._required - input_feed.keys() else errors.InvalidArgument
            expected = listed(port.name for port in self._signature.inputs)
            raise kind(f"unknown input {listed(sorted(map(str, unknown)))}; expected {expected}")
        with self._variants_lock:
            self._require_open()
            if overridden not in self._variants:
                source = self._origin.verified(f"feeding {listed(sorted(overridden))}")
                placed = partition(source, self._provider, replace(self._settings, overridden=overridden))
                self._variants[overridden] = _build(placed, self._tenant, self._settings)
            return self._variants[overridden]

    def _positions(self, names: Sequence[str] | None) -> Sequence[int]:
        everything = range(len(self._signature.outputs))
        if names is None:
            return everything
        if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(x, str) for x in names):
            raise errors.WrongType(f"output_names must be None or a list of {listed(self._output_positions)}")
        try:
            return [self._output_positions[name] for name in names] or everything
        except KeyError as error:
            raise errors.InvalidArgument(f"unknown output {error}; expected {listed(self._output_positions)}") from None

    def _device_bytes(self) -> int:
        """What the session holds or borrows now."""
        return self._tenant.device_bytes if self._tenant else 0

    def _require_open(self) -> None:
        if not self._variants:
            raise closed_error()

    def close(self) -> None:
        """Frees the session's memory now, after any run that is on the device. OrtValues that it made stay valid."""
        with self._variants_lock:
            self._variants = {}
        if self._tenant:
            self._tenant.close()
        self._device = self._tenant = None
        self.end_profiling()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def end_profiling(self) -> str:
        """Writes the trace, and returns the name of its file; "" if the session is not being profiled."""
        profile, self._profile = self._profile, None
        return (self._write_profile() or "") if profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile_start_ns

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
        return [CUDA, CPU] if self._cuda else [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CUDA: dict(self._cuda.described), CPU: {}} if self._cuda else {CPU: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Loads the model again, on these providers."""
        self._require_open()
        self._load(self._origin.source, self._sess_options, providers, provider_options)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._signature.metadata)

    def disable_fallback(self) -> None:
        """From now on `set_providers` raises EPFail if CUDA cannot start. A run never changes providers."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True
