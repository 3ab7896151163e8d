"""Inputs and outputs of the command line: .npz files, and random inputs."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cpu_ep import errors
from cpu_ep.dtypes import BFLOAT16, FLOAT32, FLOATS, INTEGERS, Array
from partitioner.signature import Port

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


def save_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    """np.savez would take some output names for its own parameters, and add to the file's name."""
    draft = Path(f"{path}.partial")
    try:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in outputs.items():
                storable = FLOAT32 if array.dtype == BFLOAT16 else str if array.dtype == object else array.dtype
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.astype(storable, copy=False))
        draft.replace(path)
    except OSError as error:
        if draft.is_file():
            draft.unlink()
        raise errors.Fail(f"cannot write '{path}': {error.strerror}") from None


def random_inputs(ports: Sequence[Port]) -> dict[str, Array]:
    """Seeded. An integer that indexes a table is within it; any other is 1, which suits a mask, length or size."""
    random, sizes, feeds = np.random.default_rng(0), dict[str, int](), {}
    for port in ports:
        if port.dims is None:
            raise errors.InvalidArgument(f"the model does not declare the shape of '{port.name}'; use --inputs")
        shape = []
        for axis, dim in enumerate(port.dims):
            free = 1 if axis == 0 else _FREE_IMAGE_SIDE if len(port.dims) > 3 else _FREE_LENGTH
            shape.append(dim if isinstance(dim, int) else sizes.setdefault(dim, free) if dim else free)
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
