"""Stopping a run from another thread. Work that is already on the device goes on to its end."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from cpu_ep import errors

SHOULD_STOP: ContextVar[Callable[[], bool] | None] = ContextVar("should_stop", default=None)


def stop_if_asked() -> None:
    if (should_stop := SHOULD_STOP.get()) and should_stop():
        raise errors.Fail("the run was stopped, since its RunOptions have the terminate flag set")
