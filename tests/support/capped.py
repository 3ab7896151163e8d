"""Calls a function in a child process, under a cap on memory and processor time. It needs Linux."""

import os
import pickle
import resource
import signal
import traceback
import warnings
from pathlib import Path

import gpu_ep


def capped(function, *arguments, megabytes=1500, seconds=30):
    """Its result, or the gpu_ep.Error that it raised. Anything else, a crash included, is an AssertionError."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # about threads, which the child does not need
        child = os.fork()
    if not child:
        try:
            os.write(writing, pickle.dumps(_outcome(function, arguments, megabytes, seconds)))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    status = os.waitpid(child, 0)[1]
    assert not os.WIFSIGNALED(status), f"ended by {signal.Signals(os.WTERMSIG(status)).name}"
    assert answer, "ended without an answer"
    if isinstance(outcome := pickle.loads(answer), AssertionError):
        raise outcome
    return outcome


def _outcome(function, arguments, megabytes, seconds):
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for limit, value in ((resource.RLIMIT_AS, held + (megabytes << 20)), (resource.RLIMIT_CPU, seconds)):
        resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        return function(*arguments)
    except gpu_ep.Error as error:
        return error
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-3:]
        trail = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in place)
        return AssertionError(f"{type(error).__name__} at {trail}: {str(error)[:200]}")
