"""Run ONNX models on NVIDIA GPUs. The names in `__all__` are the whole public interface."""

from cpu_ep.errors import (
    EPFail,
    Error,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
)

from .custom import register_op
from .executor.stats import RunStats
from .options import GraphOptimizationLevel, SessionOptions
from .quantization import QuantizationReport, quantize
from .session import InferenceSession, NodeArg
from .version import __version__

__all__ = [
    "EPFail",
    "Error",
    "Fail",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "QuantizationReport",
    "RunStats",
    "SessionOptions",
    "__version__",
    "quantize",
    "register_op",
]
