"""Inputs and outputs of the command line: .npz files, and random inputs."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import FLOAT32, FLOATS, INT8, INTEGERS, Array, DType
from partitioner.signature import Port
from partitioner.types import type_name

_FREE_LENGTH, _FREE_IMAGE_SIDE = 16, 64


def load_inputs(path: str) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a zip archive")
            file.seek(0)
            return dict(np.load(file))
    except OSError as error:
        raise errors.NoSuchFile(f"cannot read '{path}': {error.strerror}; expected an .npz file of inputs") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise errors.InvalidArgument(f"cannot load '{path}': {error}; expected an .npz file of inputs") from None


def as_arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """A sequence gives NAME.0, NAME.1 and so on, and maps give NAME.keys and NAME.values."""
    if isinstance(value, dict):
        yield from as_arrays(name, [value])
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield f"{name}.keys", np.array([list(each) for each in value])
        yield f"{name}.values", np.array([list(each.values()) for each in value])
    elif isinstance(value, list):
        yield from ((f"{name}.{position}", item) for position, item in enumerate(value))
    elif value is not None:
        yield name, value


def _numpys_own(dtype: DType) -> DType:
    """A file cannot name the types of ml_dtypes."""
    return dtype if dtype.type.__module__ == "numpy" else INT8 if "int" in dtype.name else FLOAT32


def save_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    """np.savez would take some output names for its own parameters, and add to the file's name."""
    draft = Path(f"{path}.partial")
    try:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in outputs.items():
                storable = str if array.dtype == object else _numpys_own(array.dtype)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.astype(storable, copy=False))
        draft.replace(path)
    except OSError as error:
        if draft.is_file():
            draft.unlink()
        raise errors.Fail(f"cannot write '{path}': {error.strerror}") from None


def free_axes(port: Port, ports: Sequence[Port]) -> list[str]:
    """What each axis is taken for: "fixed", "batch", "length", "side" of an image, or the "past" of a decoder."""
    has_tokens = any(each.dtype in INTEGERS and len(each.dims or ()) == 2 for each in ports)
    dims, kinds = port.dims or (), []
    for axis, dim in enumerate(dims):
        is_cache = has_tokens and len(dims) > 3 and axis == len(dims) - 2 and isinstance(dims[-1], int)
        free = "batch" if axis == 0 else "past" if is_cache else "side" if len(dims) > 3 else "length"
        kinds.append("fixed" if isinstance(dim, int) else free)
    return kinds


def random_inputs(ports: Sequence[Port], batch: int | None = None, length: int | None = None) -> dict[str, Array]:
    """Seeded. An integer that indexes a table is within it; any other is 1, which suits a mask, length or size."""
    random, sizes, feeds = np.random.default_rng(0), dict[str, int](), {}
    free = {"batch": batch or 1, "length": length or _FREE_LENGTH, "side": _FREE_IMAGE_SIDE, "past": 0}
    for port in ports:
        if not (kind_name := type_name(port.type)).startswith(("tensor", "optional(tensor")):
            raise errors.InvalidArgument(f"input '{port.name}' is a {kind_name}, which only the Python API can feed")
        if port.dims is None:
            raise errors.InvalidArgument(f"the model does not declare the shape of '{port.name}'; use --inputs")
        shape = []
        for dim, kind in zip(port.dims, free_axes(port, ports)):
            shape.append(dim if isinstance(dim, int) else sizes.setdefault(dim, free[kind]) if dim else free[kind])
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
