"""Starting CUDA, and saying what is wrong when it does not start."""

from __future__ import annotations

from typing import Any

from cpu_ep import errors

from ...kernels import module
from ..protocol import Device

_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100
_INSTALL = 'in a clone of gpu-ep, run pip install ".[cuda13]", or ".[cuda12]" with a driver older than 580'


def open_cuda(index: int) -> Device:
    try:
        import cupy
    except ModuleNotFoundError:
        raise errors.EPFail(f"CuPy is not installed: {_INSTALL}") from None
    except (ImportError, OSError) as error:  # OSError: it cannot make its cache folder, CUPY_CACHE_DIR
        raise errors.EPFail(f"CuPy cannot be imported: {_one_line(error)}") from error

    count = _count_devices(cupy.cuda.runtime)
    if not 0 <= index < count:
        raise errors.EPFail(f"device_id is {index}; expected 0 to {count - 1}")
    try:
        from .device import CudaDevice

        device = CudaDevice(index)
        with device.activate():
            device.load([module("copy.cu")])  # every model needs it, and a missing library shows only now
    except errors.EPFail:
        raise
    except (ImportError, RuntimeError, errors.Fail) as error:
        raise errors.EPFail(f"CUDA's libraries do not work ({_one_line(error)}): {_INSTALL}") from error
    return device


def _count_devices(runtime: Any) -> int:
    try:
        return runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            cause = "no NVIDIA GPU is visible (see CUDA_VISIBLE_DEVICES)"
        elif error.status != _INSUFFICIENT_DRIVER:
            cause = _one_line(error)
        elif version := runtime.driverGetVersion():
            cause = f"the NVIDIA driver serves only CUDA {version // 1000}, which is too old for this CuPy: {_INSTALL}"
        else:
            cause = "there is no NVIDIA driver"
        raise errors.EPFail(cause) from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
