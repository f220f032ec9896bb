"""A run's checkpoint folders: their names, manifests and checksums, and which to keep."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from paramreg import files
from paramreg.errors import CheckpointError
from paramreg.training import folder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STATE = "state.json"


def path_of(run: Path, step: int) -> Path:
    return run / folder.CHECKPOINTS / f"step-{step:08d}"


def saved_steps(run: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    names = (path.name for path in (run / folder.CHECKPOINTS).glob("step-*"))
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksums(checkpoint: Path) -> dict[str, str]:
    paths = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    return {path.relative_to(checkpoint).as_posix(): _sha256(path) for path in paths}


@contextlib.contextmanager
def writing(run: Path, step: int) -> Iterator[Path]:
    """Yield a folder to fill, which gets a manifest and then becomes the step's checkpoint."""
    with folder.replacing(path_of(run, step)) as partial:
        partial.mkdir()
        yield partial
        manifest = {"format_version": FORMAT_VERSION, "step": step, "sha256": _checksums(partial)}
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def damage(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint's files, or None if they are sound."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        is_newer = manifest["format_version"] > FORMAT_VERSION
        listed = {} if is_newer else dict(manifest["sha256"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return f"{MANIFEST} is missing or unreadable"
    if is_newer:
        raise CheckpointError(
            f"{checkpoint} has format version {manifest['format_version']}, and this paramreg "
            f"reads up to {FORMAT_VERSION}. Upgrade paramreg."
        )
    try:
        found = _checksums(checkpoint)
    except OSError as error:
        return f"{error.filename} cannot be read: {error.strerror}"
    for name in (STATE, folder.WEIGHTS, *listed):
        if name not in found:
            return f"{name} is missing"
        if found[name] != listed.get(name):
            return f"{name} does not match its checksum"
    return None


def newest_sound(run: Path) -> tuple[Path | None, dict[Path, str]]:
    """Return the newest sound checkpoint, and what is wrong with each newer one."""
    damaged: dict[Path, str] = {}
    for step in reversed(saved_steps(run)):
        checkpoint = path_of(run, step)
        problem = damage(checkpoint)
        if problem is None:
            return checkpoint, damaged
        damaged[checkpoint] = problem
    if damaged:
        problems = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
        raise CheckpointError(
            f"Every checkpoint in {run / folder.CHECKPOINTS} is damaged ({problems}). Restore "
            "one from a backup, or remove them to start from the beginning."
        )
    return None, damaged


def set_aside(checkpoint: Path) -> Path:
    """Rename a checkpoint so that it is neither resumed from nor counted among those to keep."""
    aside = checkpoint.with_name(f"{checkpoint.name}.damaged")
    with folder.naming_failures(aside):
        files.remove(aside)
        return checkpoint.rename(aside)


def prune(run: Path, keep: int, best: int | None) -> None:
    """Delete all but the newest checkpoints and the best, and what killed runs left behind."""
    with folder.naming_failures(run / folder.CHECKPOINTS):
        for leftover in (run / folder.CHECKPOINTS).glob(".step-*.partial"):
            files.remove(leftover)
        for step in saved_steps(run)[:-keep]:
            if step != best:
                old = path_of(run, step)
                # Renamed first, so that a kill leaves no half of a checkpoint.
                files.remove(old.rename(old.with_name(f".{old.name}.partial")))
