"""Atomic file writes, and the locations of the cache and the shipped configs."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def shipped_configs() -> dict[str, Path]:
    """Return each config's path by name. They are inside the package in a wheel, else beside it."""
    folder = (
        _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    )
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def cache_folder() -> Path:
    """Return ``$PARAMREG_CACHE`` if it is set, or ``paramreg`` in the user's cache folder."""
    if chosen := os.environ.get("PARAMREG_CACHE"):
        return Path(chosen).absolute()
    import platformdirs  # imported late, because tools/check-gpu may run without this package

    root = os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir()
    return Path(root, "paramreg").absolute()


@contextlib.contextmanager
def replacing(path: Path, *, only_writer: bool = False) -> Iterator[Path]:
    """Write a file or folder atomically: yield a temporary path, then sync and rename it.

    After a failure ``path`` is unchanged, and any ``OSError`` is passed on to the caller. Several
    processes may write the same file at once, since each gets a unique temporary name. With
    ``only_writer``, the name is always ``.NAME.partial``, which cleans up after a killed writer.
    """
    partial = path.parent / f".{path.name if only_writer else uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        yield partial
        for written in (*partial.rglob("*"), partial):
            sync(written)
        if partial.is_dir() and path.is_dir():
            remove(path)
        partial.replace(path)
        sync(path.parent)
    finally:
        with contextlib.suppress(OSError):
            remove(partial)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file or a folder's entries to the disk, if its file system can do that."""
    if os.name != "posix" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # as on CIFS and FUSE
            raise
    finally:
        os.close(descriptor)
