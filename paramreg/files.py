"""Writes that cannot be left half done, and where the cache and shipped configs are."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def shipped_configs() -> dict[str, Path]:
    """Each config by name. A wheel has them in the package; a clone, beside it."""
    folder = (
        _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    )
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def cache_folder() -> Path:
    """``$PARAMREG_CACHE``, or else ``paramreg`` in the user's cache folder."""
    if chosen := os.environ.get("PARAMREG_CACHE"):
        return Path(chosen).absolute()
    import platformdirs  # tools/check-gpu sets the variable, and may run where this is missing

    root = os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir()
    return Path(root, "paramreg").absolute()


@contextlib.contextmanager
def replacing(path: Path, *, only_writer: bool = False) -> Iterator[Path]:
    """Yield a path at which to make a file or folder, which is then synced and renamed to ``path``.

    A failure leaves ``path`` as it was, and an ``OSError`` is left for the caller to word.
    Several processes may write one file at once, each under a temporary name of its own. The
    ``only_writer`` uses ``.NAME.partial`` instead, and so clears what a killed writer left.
    """
    partial = path.parent / f".{path.name if only_writer else uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        yield partial
        for written in (*partial.rglob("*"), partial):
            _sync(written)
        if partial.is_dir() and path.is_dir():
            remove(path)
        partial.replace(path)
        _sync(path.parent)
    finally:
        with contextlib.suppress(OSError):
            remove(partial)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if os.name != "posix" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
