"""The on-disk cache of files derived from users' data, and its eviction."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

from paramreg.errors import DataError
from paramreg.files import cache_folder, replacing

_DAY = 24 * 3600
_MAX_BYTES = 10**10
_MAX_IDLE = 30 * _DAY
_MIN_IDLE = 2 * _DAY  # many file systems update the access time only once a day
_FOLDERS = {"text": "text-v1", "rows": "rows-v1"}


def cached_text(digest: str, chunks: Callable[[], Iterable[str]]) -> Path:
    """Return the cached UTF-8 file for ``digest``, creating it from ``chunks()`` if needed.

    The same digest must always mean the same text, so that several ranks can write the file without
    a lock.
    """
    path = cache_folder() / _FOLDERS["text"] / f"{digest}.txt"
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    if not os.path.isfile(path):
        evict()
        with (
            writing("text"),
            replacing(path) as partial,
            partial.open("x", encoding="utf-8", newline="") as file,
        ):
            file.writelines(chunks())
    return path


@contextlib.contextmanager
def writing(kind: Literal["text", "rows"]) -> Iterator[Path]:
    """Yield one of the cache's folders, and turn a failed write into a ``DataError``."""
    folder = cache_folder() / _FOLDERS[kind]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache in {folder}: {error.strerror}. "
            "Set PARAMREG_CACHE to a folder that is writable and has room."
        ) from error


def evict() -> None:
    """Delete files unused for a long time, and the least recently used ones over the size limit."""
    entries, total = [], 0
    for folder in _FOLDERS.values():
        for path in (cache_folder() / folder).glob("*"):
            with contextlib.suppress(OSError):  # another process may be evicting too
                status = path.stat()
                idle = time.time() - max(status.st_atime, status.st_mtime)
                entries.append((idle, status.st_size, path))
    for idle, size, path in sorted(entries):
        total += size
        if idle > _MAX_IDLE or (total > _MAX_BYTES and idle > _MIN_IDLE):
            with contextlib.suppress(OSError):
                path.unlink()
                total -= size
