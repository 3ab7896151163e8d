"""Walks over several strided tensors at once, in the form that kernels/layout.cuh reads."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from math import prod

from cpu_ep.dtypes import Shape

from .tensor import Tensor

MAX_RANK, MAX_COORDINATES = 8, 32
BLOCK = 256  # threads, as in kernels/common.cuh

Axis = tuple[int, ...]  # its extent, then each tensor's stride


@functools.lru_cache(512)
def collapse(shape: Shape, *strides: Shape) -> Sequence[Axis]:
    """The fewest axes that visit the same elements in the same order, innermost first. There is always one."""
    axes: list[Axis] = []
    for axis in reversed(list(zip(shape, *strides))):
        if axis[0] == 1:
            continue
        if axes and axis[1:] == tuple([axes[-1][0] * stride for stride in axes[-1][1:]]):
            axes[-1] = (axes[-1][0] * axis[0], *axes[-1][1:])
        else:
            axes.append(axis)
    return tuple(axes) or ((1,) + (0,) * len(strides),)


def count(axes: Sequence[Axis]) -> int:
    return prod([axis[0] for axis in axes])


def pieces(axes: Sequence[Axis], tensors: Sequence[Tensor]) -> Iterator[tuple[Sequence[Axis], Sequence[Tensor]]]:
    """One walk; or, with more axes than a kernel takes, one for each position along the outer ones, in order."""
    if len(axes) <= MAX_RANK:
        yield axes, tensors
        return
    outer = axes[MAX_RANK:][::-1]
    for position in itertools.product(*(range(axis[0]) for axis in outer)):
        skips = [sum(at * axis[1 + n] for at, axis in zip(position, outer)) for n in range(len(tensors))]
        yield axes[:MAX_RANK], [tensor.view((), (), skip) for tensor, skip in zip(tensors, skips)]


@functools.cache
def _words(length: int) -> struct.Struct:
    return struct.Struct(f"{length}q")


def words(*values: int) -> bytes:
    """A C struct of i64 fields."""
    return _words(len(values)).pack(*values)


def encode(axes: Sequence[Axis]) -> bytes:
    used = words(count(axes), len(axes), *itertools.chain(*axes))
    return used.ljust(8 * (2 + MAX_RANK * len(axes[0])), b"\0")


def ceil_div(threads: int, per_block: int) -> int:
    return -(-threads // per_block)


def power_of_two_above(number: int) -> int:
    """The smallest power of two that is not below `number`."""
    return 1 << max(number - 1, 0).bit_length()
