"""Where programs written for onnxruntime look for its exception classes."""

from . import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
