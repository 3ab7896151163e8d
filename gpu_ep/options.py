"""Session options, provider lists and provider options, in onnxruntime's forms."""

from __future__ import annotations

import difflib
import enum
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from cpu_ep import errors
from partitioner import Settings

from .device import DEVICES

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
PRECISIONS = ("float32", "tf32", "float16")
PLACEMENTS = ("cpu-preferred", "greedy")

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_CUDA_OPTIONS = ("cpu", "device", "device_id", "placement", "precision", "use_tf32")
# onnxruntime's tuning of things that are automatic here.
_NO_EFFECT = (
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "fuse_conv_bias",
    "prefer_nhwc",
)


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@dataclass(slots=True)
class SessionOptions:
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    _dims: dict[str, int] = field(default_factory=dict, init=False)
    _config: dict[str, str] = field(default_factory=dict, init=False)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Fixes a symbolic dimension of the model's inputs."""
        if not isinstance(value, Integral) or value < 0:
            raise errors.InvalidArgument(f"dimension '{name}' is set to {value!r}; expected 0 or more")
        self._dims[name] = int(value)

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.NotImplemented(
            f"cannot load '{path}': such libraries are built for onnxruntime's C interface. Give each operator to "
            "gpu_ep.register_op, as a NumPy function or a CUDA kernel; see docs/custom-operators.md"
        )

    def add_session_config_entry(self, key: str, value: str) -> None:
        """As in onnxruntime, a key that means nothing here is kept and has no effect."""
        if not isinstance(key, str) or not key or not isinstance(value, str):
            raise errors.InvalidArgument(f"the config entry is {key!r}: {value!r}; expected a name and a string")
        self._config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if not isinstance(key, str) or key not in self._config:
            raise errors.InvalidArgument(f"the session options have no config entry {key!r}")
        return self._config[key]


@dataclass(frozen=True)
class CudaOptions:
    device: str
    device_id: int
    precision: str
    placement: str
    cpu: frozenset[str]


def partition_settings(options: SessionOptions, cuda: CudaOptions | None) -> Settings:
    try:
        level = GraphOptimizationLevel(int(options.graph_optimization_level))
    except (TypeError, ValueError):
        raise errors.InvalidArgument("graph_optimization_level must be a gpu_ep.GraphOptimizationLevel") from None
    return Settings(
        optimize=level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        half=cuda is not None and cuda.precision == "float16",
        greedy=cuda is not None and cuda.placement == "greedy",
        cpu=cuda.cpu if cuda else frozenset(),
        dims=dict(options._dims),
        debug_layout=options._config.get("session.debug_layout_transformation") == "1",
    )


def _one_of(what: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        spellings = {name.lower(): name for name in allowed}
        close = difflib.get_close_matches(str(value).lower(), spellings, n=1)
        hint = f" (did you mean '{spellings[close[0]]}'?)" if close else ""
        raise errors.InvalidArgument(f"unknown {what} {value!r}{hint}; expected one of {', '.join(allowed)}")
    return value


def parse_cuda_options(given: Mapping[str, Any]) -> CudaOptions:
    for name in given:
        if name not in _NO_EFFECT:
            _one_of(f"option of {CUDA}", name, _CUDA_OPTIONS)
    use_tf32 = _one_of("value of use_tf32", str(given.get("use_tf32", 0)), ("0", "1", "False", "True"))
    precision = given.get("precision", "tf32" if use_tf32 in ("1", "True") else "float32")
    if not (device_id := str(given.get("device_id", 0))).isdecimal():
        raise errors.InvalidArgument(f"device_id is '{device_id}'; expected 0 or more")
    cpu = given.get("cpu") or ()
    if not isinstance(cpu, Collection) or not all(isinstance(name, str) for name in cpu):
        raise errors.InvalidArgument(f"the option cpu is {cpu!r}; expected a list of operators or node names")
    return CudaOptions(
        device=_one_of("device", given.get("device") or os.environ.get("GPU_EP_DEVICE") or "cuda", DEVICES),
        device_id=int(device_id),
        precision=_one_of("precision", precision, PRECISIONS),
        placement=_one_of("placement", given.get("placement", PLACEMENTS[0]), PLACEMENTS),
        cpu=frozenset(filter(None, cpu.split(",") if isinstance(cpu, str) else cpu)),
    )


def parse_providers(
    providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> tuple[CudaOptions | None, bool]:
    """The CUDA provider's options if it comes first, and whether the CPU may stand in for it."""
    if isinstance(providers, str):
        raise errors.InvalidArgument(f"providers must be a list, such as ['{providers}']")
    if provider_options is not None and (
        not isinstance(provider_options, Sequence) or len(provider_options) != len(providers or ())
    ):
        raise errors.InvalidArgument("provider_options must be a list with one dict for each of the providers")
    chosen: dict[str, Mapping[str, Any]] = {}
    for index, entry in enumerate(providers or (CUDA, CPU)):
        name, options = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, {})
        extra = provider_options[index] if provider_options else {}
        if not isinstance(options, Mapping) or not isinstance(extra, Mapping):
            raise errors.InvalidArgument(f"the options of {name} must be a dict")
        chosen.setdefault(_one_of("provider", name, (CUDA, CPU)), {**options, **extra})
    return parse_cuda_options(chosen[CUDA]) if next(iter(chosen)) == CUDA else None, CPU in chosen
