"""Session options, run options, provider lists and provider options, in onnxruntime's forms."""

from .enums import GraphOptimizationLevel
from .providers import CPU, CUDA, PLACEMENTS, PRECISIONS, CudaOptions, Providers, parse_cuda_options, parse_providers
from .run_options import RunOptions
from .session_options import SessionOptions, partition_settings

__all__ = [
    "CPU",
    "CUDA",
    "PLACEMENTS",
    "PRECISIONS",
    "CudaOptions",
    "GraphOptimizationLevel",
    "Providers",
    "RunOptions",
    "SessionOptions",
    "parse_cuda_options",
    "parse_providers",
    "partition_settings",
]
