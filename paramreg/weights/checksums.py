"""Check files against their SHA-256 checksums, and read the manifest of a checkpoint."""

import concurrent.futures
import functools
import hashlib
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from paramreg.errors import CheckpointError

FORMAT_VERSION = 2  # of a checkpoint folder
MANIFEST = "manifest.json"
STATE = "state.json"
_TIMESTAMP_STEP_NS = 2 * 10**9  # within this time, a second write may get the same timestamps


def file_stamp(path: Path) -> tuple[int, ...]:
    """Return numbers that change when the file is written to or replaced, or () if it is gone."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sha256(path: Path) -> str:
    """Return a file's checksum. It is remembered for as long as the file stays unchanged."""
    stamp = file_stamp(path)
    is_settled = bool(stamp) and time.time_ns() - stamp[-1] > _TIMESTAMP_STEP_NS
    return _remembered_sha256(path.resolve(), stamp) if is_settled else _read_sha256(path)


def _read_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.lru_cache(maxsize=4096)
def _remembered_sha256(path: Path, stamp: tuple[int, ...]) -> str:
    return _read_sha256(path)


def first_problem(folder: Path, expected: Mapping[str, str | None]) -> str | None:
    """Return what is wrong with the first of these files that lacks its checksum, or None."""

    def problem(name: str) -> str | None:
        try:
            if not (folder / name).is_file():  # this raises in a folder that may not be entered
                return f"{name} is missing"
            is_intact = sha256(folder / name) == expected[name]
        except OSError as error:
            return f"{name} cannot be read: {error.strerror}"
        return None if is_intact else f"{name} does not match its checksum"

    with concurrent.futures.ThreadPoolExecutor() as threads:
        return next(filter(None, threads.map(problem, expected)), None)


def read_manifest(checkpoint: Path) -> dict[str, str] | None:
    """Return a checkpoint's checksums by relative path, or None if they cannot be read."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        if manifest["format_version"] <= FORMAT_VERSION:
            return dict(manifest["sha256"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    raise CheckpointError(
        f"{checkpoint} has format version {manifest['format_version']}, and this paramreg "
        f"reads up to {FORMAT_VERSION}. Upgrade paramreg."
    )


def require_intact(folder: Path, is_needed: Callable[[str], bool]) -> None:
    """If the folder is a checkpoint, raise unless the files that are needed match its manifest."""
    if not ((folder / MANIFEST).exists() and (folder / STATE).exists()):
        return
    listed = read_manifest(folder)
    if listed is None:
        problem: str | None = f"{MANIFEST} is unreadable"
    else:
        problem = first_problem(folder, {name: listed[name] for name in filter(is_needed, listed)})
    if problem:
        raise CheckpointError(
            f"{folder} is damaged: {problem}. Use another checkpoint, or delete {MANIFEST} to "
            "load this one unchecked."
        )
