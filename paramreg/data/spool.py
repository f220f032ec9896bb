"""An append-only byte buffer that moves from memory to disk when it gets large."""

import contextlib
import os
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path

from paramreg.data import cache
from paramreg.errors import DataError

_MAX_IN_MEMORY = 2**23


class Spool:
    """An append-only byte buffer with random access.

    No file stays open, so it can be pickled and forked. The file is deleted when the original
    object is garbage collected.
    """

    def __init__(self) -> None:
        self._memory = bytearray()
        self._file: Path | None = None
        self.size = 0

    def append(self, content: bytes) -> tuple[int, int]:
        """Append bytes, and return their (offset, length)."""
        self._memory += content
        self.size += len(content)
        if self.size > _MAX_IN_MEMORY:
            with cache.writing("rows") as folder:
                if self._file is None:
                    self._file = folder / uuid.uuid4().hex
                    weakref.finalize(self, _remove, self._file, os.getpid())
                    cache.evict()
                with self._file.open("ab") as file:
                    file.write(self._memory)
            self._memory = bytearray()
        return self.size - len(content), len(content)

    def read(self, spans: Iterable[tuple[int, int]]) -> bytes:
        """Return the concatenated bytes of the given (offset, length) spans."""
        if self._file is None:
            return b"".join(self._memory[start : start + count] for start, count in spans)
        parts = []
        try:
            with self._file.open("rb", buffering=0) as file:
                for start, count in spans:
                    file.seek(start)
                    parts.append(file.read(count))
        except OSError as error:
            raise DataError(
                f"{self._file} was lost while in use ({error}). Run the command again."
            ) from error
        return b"".join(parts)


def _remove(file: Path, owner: int) -> None:
    if os.getpid() == owner:  # not a forked worker
        with contextlib.suppress(OSError):
            file.unlink()
