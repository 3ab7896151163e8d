"""Launches a plan's steps one by one, straight from its table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cpu_ep import errors
from cpu_ep.dtypes import Array

from ...device.protocol import Convolution, Device, Product
from ...lowering.steps import launch_now
from ..plan.table import Stretch, Table

Prepared = Callable[..., Any] | None  # takes a call's addresses. None, or a result of False: the library refuses.


class Launcher:
    """Serves one run of one plan, whose table has been filled. The libraries are asked now, before any capture."""

    def __init__(self, device: Device, table: Table, problems: Sequence[Product | Convolution], vector: Array) -> None:
        self.device, self._problems = device, problems
        self.prepared = list(map(functools.partial(_prepare, device), problems))
        self._heads, self._addresses = table.heads.tolist(), table.addresses.of(vector).tolist()

    def launch(self, stretch: Stretch, launch: Callable[[Sequence[Sequence[int]]], None] | None = None) -> None:
        """`launch` stands in for the device's, for the table's own launches."""
        launch = launch or self.device.launch
        for rows, call in stretch.runs:
            if heads := self._heads[rows]:
                launch(heads)
            if call:
                number, operands, fallback, _ = call
                enqueue, addresses = self.prepared[number], self._addresses[operands]
                if enqueue is None or enqueue(*addresses) is False:  # it can refuse what it accepted when it was asked
                    product = self._problems[number]
                    assert fallback and isinstance(product, Product)
                    launch_now(self.device, fallback(product, addresses))


def _prepare(device: Device, problem: Product | Convolution) -> Prepared:
    if isinstance(problem, Product):
        return device.prepare_product(problem)
    if convolve := device.prepare_convolution(problem):
        return convolve.enqueue
    raise errors.Fail(f"cuDNN no longer takes {problem}")
