"""From an ONNX file to a graph whose every node and copy has a place and a reason. Internal to gpu-ep."""

from .partition import Partition, Settings, partition

__all__ = ["Partition", "Settings", "partition"]
