"""Expand lists of paths and globs into files, and fingerprint the files' content."""

import errno
import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from paramreg.errors import DataError

_BYTES_READ = 2**24  # for one fingerprint, over all its files
_MAX_FILES_READ = 1024
_BLOCKS = 64


def matches(pattern: Path) -> list[Path]:
    """Return the path if it exists, or else its glob matches, with day-2 sorted before day-10."""
    if os.path.lexists(pattern):
        return [pattern]
    # Existing parent folders are taken literally, even if their names contain brackets.
    root = next((folder for folder in pattern.parents if os.path.isdir(folder)), Path())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return [root / name for name in sorted(found, key=_natural_order)]


def expand(patterns: Sequence[Path]) -> list[Path]:
    """Return the files that the patterns match, in order and without duplicates.

    A pattern that matches nothing raises a ``DataError``.
    """
    files: list[Path] = []
    for pattern in patterns:
        if not (found := matches(pattern)):
            missing = FileNotFoundError(errno.ENOENT, "No such file", str(pattern))
            raise DataError(f"{pattern} matches no file. Correct it or remove it.") from missing
        files += found
    return list(dict.fromkeys(files))


def fingerprint(patterns: Path | Sequence[Path]) -> str:
    """Return a digest of the files' sizes and content, or "" if there are no files.

    File names and dates do not affect it. At most 16 MiB is read, in evenly spaced blocks. For a
    folder, the files inside it are used, and their relative paths are included because they may be
    class labels.
    """
    files: list[tuple[str, Path]] = []
    for pattern in [patterns] if isinstance(patterns, Path) else patterns:
        for path in matches(pattern):
            inside = sorted(glob.glob("**", root_dir=path, recursive=True)) if path.is_dir() else []
            files += [(name, path / name) for name in inside or [""] if (path / name).is_file()]
    digest = hashlib.sha256()
    try:
        for name, path in files:
            digest.update(ascii((Path(name).parts, path.stat().st_size)).encode())
        sampled = files[:: len(files) // _MAX_FILES_READ + 1]
        for _, path in sampled:
            for block in _blocks(path, _BYTES_READ // len(sampled)):
                digest.update(block)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return digest.hexdigest()[:32] if files else ""


def _blocks(path: Path, max_bytes: int) -> Iterator[bytes]:
    """Yield the whole file, or ``max_bytes`` of it in evenly spaced blocks if it is larger."""
    size, length = path.stat().st_size, max_bytes // _BLOCKS
    with path.open("rb") as file:
        if size <= max_bytes:
            yield from iter(lambda: file.read(length), b"")
            return
        for block in range(_BLOCKS):
            file.seek((size - length) * block // (_BLOCKS - 1))
            yield file.read(length)


def _natural_order(name: str) -> tuple[list[int | str], str]:
    parts = re.split("([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
