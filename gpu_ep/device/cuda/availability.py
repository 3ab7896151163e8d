"""Whether CUDA would start, found out without starting it: a process that has cannot fork workers that use it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys

from . import failures
from .diagnosis import Diagnosis
from .driver import driver_library

_MARK, _SECONDS = "gpu-ep problems: ", 120


def problems() -> str:
    """What stops CUDA from starting, with the cures. Empty if nothing is found. It starts the driver."""
    found = [each for each in Diagnosis().essentials() if each.status == "problem"]
    return ". Also, ".join(f"{each.detail}. To fix it: `{each.fix}`" for each in found)


def why_unavailable() -> str:
    """Empty if it is available."""
    if failures.Process.is_spoilt_child:
        return failures.FORKED
    return problems() if (answer := _ask_another_process()) is None else answer


def _ask_another_process() -> str | None:
    """None if there is nothing to keep from starting, or no Python to ask."""
    if failures.Process.started_cuda or not hasattr(os, "fork") or getattr(sys, "frozen", False):
        return None
    code = f"import json, {__name__} as x; print('\\n' + {_MARK!r} + json.dumps(x.problems()))"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        driver_library()
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable or "python3", "-P", "-c", code]
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
        for line in done.stdout.decode(errors="replace").splitlines():
            if line.startswith(_MARK):
                return json.loads(line.removeprefix(_MARK))
    return None
