"""Checks what the caller feeds against what the model declares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import FLOATS, Array, DType
from partitioner.signature import Port


def format_dims(dims: Iterable[int | str | None] | None) -> str:
    return "any shape" if dims is None else f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"


class FeedChecker:
    def __init__(self, ports: Sequence[Port]) -> None:
        self.names = [port.name for port in ports]
        self._expected = [
            (port, port.dtype, [(axis, dim) for axis, dim in enumerate(port.dims or ()) if isinstance(dim, int)])
            for port in ports
        ]

    def check(self, feeds: Mapping[str, Any]) -> list[Array]:
        """The arrays, in the model's order. Dimension names are not compared: exporters reuse them carelessly."""
        arrays = []
        for port, dtype, fixed in self._expected:
            array = feeds.get(port.name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                array = _convert(port, dtype, array)
            shape = array.shape
            if port.dims is not None and (len(shape) != len(port.dims) or any(shape[at] != n for at, n in fixed)):
                raise errors.InvalidArgument(
                    f"input '{port.name}' has shape {list(shape)}; expected {format_dims(port.dims)}"
                )
            arrays.append(array)
        return arrays


def _convert(port: Port, dtype: DType, feed: Any) -> Array:
    """Python lists and numbers take the input's type if that keeps their values. An array must have it already."""
    if feed is None:
        raise errors.MissingInput(f"input '{port.name}' is missing; expected {dtype} {format_dims(port.dims)}")
    try:
        array = np.asarray(feed)
        if dtype.kind == "O" and array.dtype.kind in "OU":
            return array.astype(object)
        if isinstance(feed, np.generic) or not isinstance(feed, (list, tuple, int, float)):
            if array.dtype.newbyteorder("=") == dtype:
                return array.astype(dtype, copy=False)
        elif array.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                converted = array.astype(dtype)
            if dtype in FLOATS or np.array_equal(converted, array):
                return converted
    except (ValueError, TypeError) as error:
        raise errors.InvalidArgument(f"input '{port.name}' is not an array ({error}); expected {dtype}") from None
    raise errors.InvalidArgument(f"input '{port.name}' has type {array.dtype}; expected {dtype}")
