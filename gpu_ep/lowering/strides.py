"""Walks over several strided tensors at once, in the form that layout.cuh reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod

from cpu_ep.dtypes import Shape
from cpu_ep.shapes.size import derived, gcd

from .structs import Padded, struct
from .tensor import Tensor

MAX_RANK, MAX_COORDINATES = 8, 32
BLOCK = 256  # threads, as in common.cuh

Axis = tuple[int, ...]  # its extent, then each tensor's stride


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


@struct("layout.cuh")
class Layout:
    count: int
    rank: int
    axes: Padded

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> Layout:
        return cls(count=count(axes), rank=len(axes), axes=Padded(axes, MAX_RANK))


def lanes_dividing(lanes: int, *sizes: int) -> int:
    """`lanes` if it divides all the sizes, and else 1."""
    return _all_or_one(lanes, gcd(lanes, *sizes))


@derived
def _all_or_one(lanes: int, divisor: int) -> int:
    return lanes if divisor == lanes else 1
