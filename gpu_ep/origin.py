"""Where a session's model came from, so that it can be loaded again, here or in another process."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, replace

from cpu_ep import errors
from partitioner.loading.read import Source, read_bytes


@dataclass(frozen=True)
class Origin:
    source: str | bytes  # an absolute path, or the model itself
    stamp: tuple[int, int] | None = None  # the file's size and time when it was loaded
    digest: bytes | None = None  # which costs a second reading, so it is taken only when needed

    @classmethod
    def of(cls, source: Source) -> Origin:
        return cls(source) if isinstance(source, bytes) else cls(os.path.abspath(source), _stamp(source))

    def pinned(self, action: str) -> Origin:
        """With a digest of the model that was loaded."""
        if isinstance(self.source, bytes) or self.digest:
            return self
        digest = _digest(self.source)
        if _stamp(self.source) != self.stamp:
            raise self._changed(action)
        return replace(self, digest=digest)

    def verified(self, action: str) -> Source:
        """The source of a pinned origin, if it still holds the same model."""
        if isinstance(self.source, str) and _digest(self.source) != self.digest:
            raise self._changed(action)
        return self.source

    def _changed(self, action: str) -> errors.Fail:
        return errors.Fail(f"{action} loads the model again, but its file has changed: '{self.source!s}'")


def _stamp(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None  # reading it gives the error
    return status.st_size, status.st_mtime_ns


def _digest(path: str) -> bytes:
    return hashlib.sha256(read_bytes(path)).digest()
