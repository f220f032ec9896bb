"""A run's checkpoint folders: their names, manifests and checksums, and which to keep."""

import json
import re
from pathlib import Path
from typing import Any

from paramreg import files
from paramreg.errors import CheckpointError
from paramreg.training.outputs import folder
from paramreg.weights.checksums import (
    FORMAT_VERSION,
    MANIFEST,
    STATE,
    first_problem,
    read_manifest,
    sha256,
)

INDEX = "index.json"
FROZEN = "frozen"  # beside the checkpoints, for frozen values that they have in common


def path_of(run: Path, step: int) -> Path:
    return run / folder.CHECKPOINTS / f"step-{step:08d}"


def saved_steps(run: Path) -> list[int]:
    """Return the steps that have a checkpoint, oldest first."""
    names = (path.name for path in (run / folder.CHECKPOINTS).glob("step-*"))
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))


def seal(partial: Path, step: int, index: dict[str, Any], checksums: dict[str, str]) -> None:
    """Write the index and the manifest. ``checksums`` has those that the ranks have computed."""
    (partial / INDEX).write_text(json.dumps(index) + "\n", encoding="utf-8")
    names = [path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file()]
    checksums = checksums | {
        name: sha256(partial / name) for name in names if name not in checksums
    }
    manifest = {"format_version": FORMAT_VERSION, "step": step, "sha256": checksums}
    text = json.dumps(manifest, indent=1, sort_keys=True)
    (partial / MANIFEST).write_text(text + "\n", encoding="utf-8")


def damage(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint's files, or None if they are intact."""
    listed = read_manifest(checkpoint)
    if listed is None:
        return f"{MANIFEST} is missing or unreadable"
    return first_problem(checkpoint, dict.fromkeys((STATE, folder.WEIGHTS)) | listed)


def newest_sound(run: Path) -> tuple[Path | None, dict[Path, str]]:
    """Return the newest intact checkpoint, and what is wrong with each newer one."""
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


def require_last_step(run: Path, newest: Path | None, damaged: dict[Path, str]) -> None:
    """Raise if resuming from ``newest`` would repeat steps of a finished run."""
    if newest is None or not (run / folder.RESULT).exists():
        return
    last = path_of(run, folder.read_result(run)["steps"])
    if newest.name < last.name:
        problem = f"is damaged: {damaged[last]}" if last in damaged else "is missing"
        raise CheckpointError(
            f"{run} holds a finished run, and its last checkpoint, {last.name}, {problem}. "
            f"Resuming from {newest.name} would replace the final weights. To do that, delete "
            f"{run / folder.RESULT}. To train on from the final weights, use a warm_start."
        )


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
                # Rename it first, so that a kill cannot leave half of a checkpoint.
                files.remove(old.rename(old.with_name(f".{old.name}.partial")))
        _prune_frozen(run / folder.CHECKPOINTS)


def _prune_frozen(checkpoints: Path) -> None:
    """Delete the files of frozen values that no checkpoint lists, not even a damaged one."""
    if stored := list((checkpoints / FROZEN).glob("*")):
        listed = (read_manifest(checkpoint) or () for checkpoint in checkpoints.glob("step-*"))
        needed = {Path(name).name for names in listed for name in names}
        for path in stored:
            if path.name not in needed:
                files.remove(path)
