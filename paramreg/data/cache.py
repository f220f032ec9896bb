"""Files that are derived from users' data, and their removal when they are no longer used."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

from paramreg.errors import DataError
from paramreg.files import cache_folder, replacing

_DAY = 24 * 3600
_MOST_BYTES = 10**10
_MOST_IDLE = 30 * _DAY
_LEAST_IDLE = 2 * _DAY  # many systems note a read only once a day
_FOLDERS = {"text": "text-v1", "rows": "rows-v1"}


def cached_text(digest: str, pieces: Callable[[], Iterable[str]]) -> Path:
    """Return the UTF-8 file kept under ``digest``, first writing ``pieces()`` if there is none.

    The digest must determine the text, so that ranks can write the same file without a lock.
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
            file.writelines(pieces())
    return path


@contextlib.contextmanager
def writing(kind: Literal["text", "rows"]) -> Iterator[Path]:
    """Yield one of the cache's folders, and give the remedy if writing there fails."""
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
    """Delete files that have long been idle, and the least recently used beyond the size limit."""
    entries, total = [], 0
    for folder in _FOLDERS.values():
        for path in (cache_folder() / folder).glob("*"):
            with contextlib.suppress(OSError):  # another process may be evicting too
                status = path.stat()
                idle = time.time() - max(status.st_atime, status.st_mtime)
                entries.append((idle, status.st_size, path))
    for idle, size, path in sorted(entries):
        total += size
        if idle > _MOST_IDLE or (total > _MOST_BYTES and idle > _LEAST_IDLE):
            with contextlib.suppress(OSError):
                path.unlink()
                total -= size
