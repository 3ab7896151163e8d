"""What is known of a value's size before a run, in words."""

import functools
from math import prod

import onnx_ir as ir

from cpu_ep.dtypes import PLAIN

from .nodes import dtype, static_size

_name = functools.cache(str)  # NumPy works a type's name out each time


def describe_type(value: ir.Value) -> str:
    """Such as "float32[batch, ?, 8]"."""
    if (element := dtype(value)) is None:
        return "unknown" if value.type is None else str(value.type)
    dims = ["..."] if value.shape is None else [str(x) if isinstance(x, int) else _symbol(x) for x in value.shape]
    return f"{_name(element)}[{', '.join(dims)}]"


def _symbol(dim: ir.SymbolicDim) -> str:
    return "?" if not dim.value or dim.value.startswith("unk__") else dim.value


def known_bytes(value: ir.Value) -> int | None:
    size, element = static_size(value), dtype(value)
    return size * element.itemsize if size is not None and element is not None and element in PLAIN else None


def describe_bytes(count: int) -> str:
    scale, unit = next(each for each in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if max(count, 1) >= each[0])
    return f"{round(count / scale, 1):g} {unit}"


def describe_size(value: ir.Value) -> str:
    """Such as "32 B * batch, float32[batch, 8]"."""
    element = dtype(value)
    if element is None or element not in PLAIN or value.shape is None:
        return describe_type(value)
    count = element.itemsize * prod(dim for dim in value.shape if isinstance(dim, int))
    factors = "".join(f" * {_symbol(dim)}" for dim in value.shape if not isinstance(dim, int))
    return f"{describe_bytes(count)}{factors}, {describe_type(value)}"
