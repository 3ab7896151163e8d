"""Inputs that a model will probably take, for when the user gives none."""

from collections.abc import Sequence

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import FLOATS, INTEGERS, Array
from partitioner.graph.signature import Port
from partitioner.graph.types import type_name

_FREE_LENGTH, _FREE_IMAGE_SIDE = 16, 64


def _dims(port: Port) -> list[int | str | None]:
    dims = list(port.dims or ())
    if len(dims) == 4:
        dims[2] = dims[2] if isinstance(dims[2], int) else port.window or dims[2]
        dims[3] = port.head_size or dims[3]
    return dims


def free_axes(port: Port, ports: Sequence[Port]) -> list[str]:
    """What each axis is taken for: "fixed", "batch", "length", "side" of an image, or the "past" of a decoder."""
    has_tokens = any(each.dtype in INTEGERS and len(each.dims or ()) == 2 for each in ports)
    dims, kinds = _dims(port), []
    for axis, dim in enumerate(dims):
        is_cache = (
            (has_tokens or port.head_size) and len(dims) > 3 and axis == len(dims) - 2 and isinstance(dims[-1], int)
        )
        free = "batch" if axis == 0 else "past" if is_cache else "side" if len(dims) > 3 else "length"
        kinds.append("fixed" if isinstance(dim, int) else free)
    return kinds


def assumed_shape(
    port: Port, ports: Sequence[Port], sizes: dict[str, int], batch: int | None = None, length: int | None = None
) -> list[int]:
    """`sizes` holds what has been assumed for each named dimension so far, and gains this port's."""
    free = {"batch": batch or 1, "length": length or _FREE_LENGTH, "side": _FREE_IMAGE_SIDE, "past": 0}
    return [
        dim if isinstance(dim, int) else sizes.setdefault(dim, free[kind]) if dim else free[kind]
        for dim, kind in zip(_dims(port), free_axes(port, ports))
    ]


def random_inputs(ports: Sequence[Port], batch: int | None = None, length: int | None = None) -> dict[str, Array]:
    """Seeded. An integer that indexes a table is within it; any other is 1, which suits a mask, length or size."""
    random, sizes, feeds = np.random.default_rng(0), dict[str, int](), {}
    for port in ports:
        if not (kind_name := type_name(port.type)).startswith(("tensor", "optional(tensor")):
            raise errors.InvalidArgument(f"input '{port.name}' is a {kind_name}, which only the Python API can feed")
        if port.dims is None:
            raise errors.InvalidArgument(f"the model does not declare the shape of '{port.name}'; use --inputs")
        shape = assumed_shape(port, ports, sizes, batch, length)
        values: Array
        try:
            if port.dtype in FLOATS:
                values = random.standard_normal(shape, np.float32)
            elif port.dtype in INTEGERS and port.index_limit:
                values = random.integers(min(port.index_limit, np.iinfo(port.dtype).max), size=shape)
            else:
                values = np.full(shape, "1" if port.dtype == object else 1)
            feeds[port.name] = np.asarray(values).astype(port.dtype)
        except (MemoryError, ValueError):
            raise errors.InvalidArgument(f"input '{port.name}' of shape {shape} does not fit in memory") from None
    return feeds
