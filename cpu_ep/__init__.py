"""NumPy kernels for ONNX operators. Internal to gpu-ep: use `gpu_ep`."""

from . import ops as ops
from .registry import KERNELS, Kernel

__all__ = ["KERNELS", "Kernel"]
