"""A trace of runs, in the format that Perfetto and onnxruntime's tools read."""

import functools
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from cpu_ep import errors

from ...device.protocol import Device, Head
from ...lowering.steps import Bases
from ..plan.plan import Instance, Plan
from ..program.program import Operation
from .launching import PlanRun

MOST_EVENTS = 1_000_000
_GPU_TRACK = 0  # no thread has this number


class Profile:
    """Any thread may add to it. Times are in nanoseconds of `time.perf_counter_ns`."""

    def __init__(self, prefix: str) -> None:
        self.started_ns, self._origin, self._prefix = time.time_ns(), time.perf_counter_ns(), prefix
        self._events: list[dict[str, Any]] = []

    def add(self, category: str, name: str, start: float, end: float, track: int | None = None, **details: Any) -> None:
        if len(self._events) < MOST_EVENTS:
            where = {"pid": os.getpid(), "tid": threading.get_native_id() if track is None else track}
            when = {"ts": (start - self._origin) / 1e3, "dur": (end - start) / 1e3}
            self._events.append({"cat": category, "name": name, "ph": "X", **where, **when, "args": details})

    def add_cpu_node(self, operation: Operation, start: int) -> None:
        name, op_type = operation.node
        details = {"op_name": op_type, "provider": "CPUExecutionProvider"}
        self.add("Node", f"{name}_kernel_time", start, time.perf_counter_ns(), None, **details)

    def write(self) -> str:
        """Returns the file's name. It never replaces another file."""
        seconds, nanoseconds = divmod(self.started_ns, 10**9)
        stem = f"{self._prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S', time.localtime(seconds))}_{nanoseconds:09}"
        try:
            with open(f"{stem}.json", "x", encoding="utf-8") as file:
                file.write("[\n" + ",\n".join(map(json.dumps, self._events[:])) + "\n]\n")
        except OSError as error:
            raise errors.Fail(f"cannot write the profile '{stem}.json': {error.strerror}") from None
        return f"{stem}.json"


PROFILE: ContextVar[Profile | None] = ContextVar("profile", default=None)  # that the current run adds to


class Timeline:
    """Stands in for the device during one profiled run, and puts an event before and after each piece of work."""

    def __init__(self, device: Device, profile: Profile) -> None:
        self._device, self._profile = device, profile
        self._spans: list[tuple[str, str, object, object, dict[str, Any]]] = []
        self.values: Sequence[str] = ()  # that the next transfer carries
        self._origin = device.mark()
        device.wait()  # so that the two clocks agree at this point
        self._origin_ns = time.perf_counter_ns()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def _timed(self, category: str, name: str, work: Callable[[], object], **details: Any) -> None:
        before = self._device.mark()
        work()
        self._spans.append((category, name, before, self._device.mark(), details))

    def _transfer(self, op_type: str, copy: Callable[[int, int, int], None], to: int, source: int, nbytes: int) -> None:
        values, self.values = list(self.values), ()
        name = f"{op_type} {', '.join(values[:4])}".strip()
        self._timed("Memcpy", name, lambda: copy(to, source, nbytes), op_name=op_type, bytes=nbytes, values=values)

    def upload(self, to: int, host_address: int, nbytes: int) -> None:
        self._transfer("MemcpyFromHost", self._device.upload, to, host_address, nbytes)

    def download(self, host_address: int, source: int, nbytes: int) -> None:
        self._transfer("MemcpyToHost", self._device.download, host_address, source, nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        self._transfer("MemcpyOnDevice", self._device.copy, to, source, nbytes)

    def launch(self, heads: Sequence[Head]) -> None:
        """Outside a plan, where no node is at work."""
        for head in heads:
            kernel = self._device.kernel_names[head[0]]
            self._timed("Kernel", kernel, functools.partial(self._device.launch, [head]), kernel=kernel)

    def launch_plan(self, plan: Plan, instance: Instance, bases: Bases, first: int) -> None:
        table, run = plan.table, PlanRun(self._device, plan, instance, bases)
        for number in range(first, len(table.steps)):
            step, operation = table.steps[number], plan.owners[number]
            name, op_type = operation.node if operation else ("outputs", "Copy")
            if isinstance(step, int):
                kernel = self._device.kernel_names[int(table.heads[step, 0])]
            else:
                kernel = f"Library{type(instance.problems[step.problem]).__name__}"
            self._timed(
                "Node",
                f"{name}_kernel_time",
                functools.partial(run.launch, table.stretch(number, number + 1)),
                op_name=op_type,
                provider="CUDAExecutionProvider",
                kernel=kernel,
                node=operation.label if operation else "",
            )

    def finish(self) -> None:
        self._device.wait()
        for category, name, before, after, details in self._spans:
            start, end = (self._origin_ns + 1e9 * self._device.between(self._origin, x) for x in (before, after))
            self._profile.add(category, name, start, end, _GPU_TRACK, **details)
