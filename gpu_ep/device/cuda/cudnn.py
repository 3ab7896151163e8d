"""Convolutions on cuDNN, through NVIDIA's Python frontend."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from math import prod
from typing import Any

from cpu_ep import errors
from cpu_ep.dtypes import FLOAT32, FLOAT64, Shape
from cpu_ep.shapes.windows import Sweep

from ..protocol import Convolution, Convolve, channels_last_strides

log = logging.getLogger("gpu_ep")

_DATA_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT", "float64": "DOUBLE"}
_CACHED_CONVOLUTIONS = 256
_LARGEST_WORKSPACE = 1 << 30
_MOST_ELEMENTS = 2**31 - 1  # of one tensor: cuDNN's documented limit


@functools.cache
def frontend() -> Any:
    """Raises ImportError, OSError or RuntimeError if it cannot be loaded."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    load_nvidia_dynamic_lib("cudart")  # the frontend opens it by its bare name, and CuPy's own is linked statically
    import cudnn

    return cudnn


class _Handle:
    """Kept alive by every plan that was built with it."""

    raw: Any = None

    def __init__(self, stream: int) -> None:
        self._destroy, self.raw = frontend().destroy_handle, frontend().create_handle()
        frontend().set_stream(handle=self.raw, stream=stream)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.raw is not None and not exiting():
            self._destroy(self.raw)


def _describe(graph: Any, problem: Convolution) -> list[Any]:
    """Adds the operations, in the one order with precompiled kernels. Returns y, x, w, the residual and the bias."""
    if len(problem.window) == 1:  # cuDNN needs a height
        problem = problem._replace(window=(Sweep(1, 1, 1, 1, 0, 0, 1), *problem.window))

    def tensor(shape: Shape) -> Any:
        return graph.tensor(dim=list(shape), stride=channels_last_strides(shape))

    x_shape, w_shape, y_shape = problem.shapes
    _, _, strides, dilations, before, after, _ = map(list, zip(*problem.window))
    x, w, convolve = tensor(x_shape), tensor(w_shape), graph.conv_dgrad if problem.transposed else graph.conv_fprop
    y = convolve(x, w, pre_padding=before, post_padding=after, stride=strides, dilation=dilations)
    y.set_dim(list(y_shape))
    residual = tensor(y_shape) if problem.residual else None
    bias = tensor((1, y_shape[1], *[1] * len(strides))) if problem.bias else None
    for addend in (residual, bias):
        y = y if addend is None else graph.add(y, addend)
    y = graph.relu(y) if problem.relu else y
    y.set_output(True).set_dim(list(y_shape)).set_stride(channels_last_strides(y_shape))
    return [y, x, w, residual, bias]


def _build(handle: _Handle, problem: Convolution) -> Convolve:
    cudnn = frontend()
    note, sums = cudnn.numerical_note, cudnn.data_type.DOUBLE if problem.dtype == FLOAT64 else cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=getattr(cudnn.data_type, _DATA_TYPES[problem.dtype.name]),
        intermediate_data_type=sums,
        compute_data_type=sums,
        handle=handle.raw,
    )
    tensors = _describe(graph, problem)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    # float32 runs as TF32 on tensor cores, whatever the compute type says.
    exact = [note.TENSOR_CORE] if problem.dtype == FLOAT32 and not problem.tf32 else []
    graph.deselect_numeric_notes([note.DOWN_CONVERT_INPUTS, note.NONDETERMINISTIC, *exact])
    graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])  # seconds for each new shape
    graph.deselect_workspace_greater_than(_LARGEST_WORKSPACE)
    graph.check_support()
    graph.build_plans()
    places = [(place, tensor.get_uid()) for place, tensor in enumerate(tensors) if tensor is not None]

    def enqueue(*addresses: int) -> None:
        try:
            graph.execute({uid: addresses[place] for place, uid in places}, addresses[-1], handle=handle.raw)
        except (RuntimeError, cudnn.cudnnGraphNotSupportedError) as error:
            raise errors.Fail(f"cuDNN failed on {problem}: {error}") from error

    return Convolve(enqueue, graph.get_workspace_size())


def _prepare(handle: _Handle, problem: Convolution) -> Convolve | None:
    if max(map(prod, problem.shapes)) > _MOST_ELEMENTS:
        return None
    try:
        return _build(handle, problem)
    except (RuntimeError, frontend().cudnnGraphNotSupportedError) as refusal:  # it can come from any step
        log.info("cuDNN refuses %s: %s", problem, refusal)
        return None


class Cudnn:
    """A handle and its plans, for one stream."""

    def __init__(self, stream: int) -> None:
        prepare = functools.partial(_prepare, _Handle(stream))
        self.prepare: Callable[[Convolution], Convolve | None] = functools.lru_cache(_CACHED_CONVOLUTIONS)(prepare)


def open_cudnn(stream: int) -> Cudnn | None:
    try:
        return Cudnn(stream)
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        log.warning("cuDNN cannot be loaded, so convolutions are slower; see gpu-ep doctor (%s)", cause)
        return None
