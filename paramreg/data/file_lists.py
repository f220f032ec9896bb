"""The files that a list of paths and globs stands for, and a fingerprint of their content."""

import errno
import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from paramreg.errors import DataError

_BYTES_READ = 2**24  # for a fingerprint, shared between its files
_MOST_FILES_READ = 1024
_BLOCKS = 64


def matches(pattern: Path) -> list[Path]:
    """The path itself if it exists, or else what it matches as a glob: day-2 before day-10."""
    if os.path.lexists(pattern):
        return [pattern]
    # The folders that exist are taken as they are, whatever brackets their names hold.
    root = next((folder for folder in pattern.parents if os.path.isdir(folder)), Path())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return [root / name for name in sorted(found, key=_natural_order)]


def expand(patterns: Sequence[Path]) -> list[Path]:
    """Each file that the patterns match, once, in their order. Every pattern must match."""
    files: list[Path] = []
    for pattern in patterns:
        if not (found := matches(pattern)):
            missing = FileNotFoundError(errno.ENOENT, "No such file", str(pattern))
            raise DataError(f"{pattern} matches no file. Correct it or remove it.") from missing
        files += found
    return list(dict.fromkeys(files))


def fingerprint(patterns: Path | Sequence[Path]) -> str:
    """A digest of the files' sizes and content, which their names and dates do not affect.

    Up to 16 MiB is read, in evenly spaced blocks. A folder stands for the files within it, and
    their names inside it count, since they may be labels. It is "" if there is no file.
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
        sampled = files[:: len(files) // _MOST_FILES_READ + 1]
        for _, path in sampled:
            for block in _blocks(path, _BYTES_READ // len(sampled)):
                digest.update(block)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return digest.hexdigest()[:32] if files else ""


def _blocks(path: Path, most: int) -> Iterator[bytes]:
    """The whole file if it has at most ``most`` bytes, and else that many, evenly spread."""
    size, length = path.stat().st_size, most // _BLOCKS
    with path.open("rb") as file:
        if size <= most:
            yield from iter(lambda: file.read(length), b"")
            return
        for block in range(_BLOCKS):
            file.seek((size - length) * block // (_BLOCKS - 1))
            yield file.read(length)


def _natural_order(name: str) -> tuple[list[int | str], str]:
    parts = re.split("([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
