"""Files that are derived from users' data once and then reused."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from paramreg.errors import DataError
from paramreg.files import cache_folder, replacing


def cached_text(digest: str, pieces: Callable[[], Iterable[str]]) -> Path:
    """Return the UTF-8 file kept under ``digest``, first writing ``pieces()`` if there is none.

    The digest must determine the text, so that ranks can write the same file without a lock.
    """
    path = cache_folder("data") / "text-v1" / f"{digest}.txt"
    if os.path.isfile(path):
        return path
    try:
        with replacing(path) as partial, partial.open("x", encoding="utf-8", newline="") as file:
            file.writelines(pieces())
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache in {path.parent}: {error.strerror}. "
            "Set PARAMREG_CACHE to a folder that is writable and has room."
        ) from error
    return path
