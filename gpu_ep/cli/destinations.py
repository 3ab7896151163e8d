"""The files that commands write: none may be an input, and one that exists changes only in its contents."""

from __future__ import annotations

import os
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cpu_ep import errors
from partitioner.save import STAGES

_INPUT_FLAGS = ("--inputs", "--calibrate", "--validate", "--custom-ops")


def _inputs(arguments: Namespace) -> Iterator[tuple[str, str]]:
    for flag in _INPUT_FLAGS:
        given = vars(arguments).get(flag[2:].replace("-", "_")) or []
        yield from ((flag, name) for name in ([given] if isinstance(given, str) else given))


def _outputs(arguments: Namespace) -> list[str]:
    given = vars(arguments)
    names = [given[key] for key in ("output", "html") if given.get(key)]
    if folder := given.get("dump"):
        names += [os.path.join(folder, f"{number}_{stage}.onnx") for number, stage in enumerate(STAGES, 1)]
    models = names if arguments.command in ("optimize", "quantize") else []
    return names + [f"{each}.data" for name in models for each in (name, os.path.realpath(name))]


def protect_inputs(arguments: Namespace) -> None:
    """Before any work. The model's own files are known only once it is read, so `check_destination` has those."""
    for output in _outputs(arguments):
        for flag, name in _inputs(arguments):
            with suppress(OSError):  # whoever opens it will say what is wrong
                if os.path.samefile(os.path.realpath(output), name):
                    raise errors.InvalidArgument(f"'{output}' is being read, as {flag} '{name}'; choose another name")


@contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Gives a draft to write. Once that is whole, it becomes the file that `destination` leads to."""
    path = Path(os.path.realpath(destination))
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    with tempfile.TemporaryDirectory(prefix=".gpu-ep-", dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        if old and (old.st_nlink > 1 or not _take_owner(draft, old)):  # a rename would lose its other names, or owner
            shutil.copyfile(draft, path)
            return
        if old:
            shutil.copymode(path, draft)
        draft.replace(path)


def _take_owner(draft: Path, old: os.stat_result) -> bool:
    new = draft.stat()
    try:
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
    except OSError:
        return False
    return True
