"""Name run folders, record ``config.yaml`` in them, and check a config before resuming."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from paramreg.data.file_lists import fingerprint
from paramreg.errors import ConfigError
from paramreg.experiment import overwriting
from paramreg.experiment.plain import differences, show, to_yaml
from paramreg.experiment.sections import Config, ConfigFile
from paramreg.training import Trainer, checkpoints
from paramreg.training.distributed import ranks
from paramreg.training.outputs import folder
from paramreg.training.outputs.folder import CONFIG

RUNS = Path("runs")

_DATA_KEYS = {"data.train", "data.validation", "data.test"}
_BEST_KEYS = {"train.keep_best", "train.best_is"}
_MARK = "# Written by paramreg"
_HEADER = f"{_MARK} (format 2): the run's config, with overrides, defaults and full paths.\n"


def config_of(run: Path) -> Path:
    """Return the path of a run folder's config file."""
    if not (run / CONFIG).is_file():
        problem = f"has no {CONFIG}" if run.is_dir() else "is not a folder"
        raise ConfigError(f"{run} {problem}. Give a folder that `paramreg train` wrote.")
    return run / CONFIG


@contextlib.contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """Create ``runs/name``, or ``runs/name-2`` and so on. Remove it if no run starts in it."""
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(max(_numbered(name), default=0) + 1):
        out = RUNS / (name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            out.mkdir()
            break
    try:
        yield out
    finally:
        if not folder.holds_run(out):
            folder.remove(out)


def latest_folder(name: str) -> Path:
    """Return the folder that ``new_folder`` last created for this name."""
    numbered = _numbered(name)
    return numbered[max(numbered)] if numbered else RUNS / name


def _numbered(name: str) -> dict[int, Path]:
    pattern = re.compile(rf"{re.escape(name)}(?:-([0-9]+))?")
    matches = {path: pattern.fullmatch(path.name) for path in RUNS.glob("*")}
    return {int(match[1] or 1): path for path, match in matches.items() if match}


@contextlib.contextmanager
def claim(
    out: Path, experiment: Config, *, resume: bool, overwrite: bool, allow_changed_data: bool
) -> Iterator[list[str]]:
    """Lock a run folder, prepare it for training, and write the config into it.

    Yields a description of each setting that a resumed run has changed.
    """
    config, changes, earlier = out / CONFIG, [], None
    with folder.lock(out), contextlib.ExitStack() as stack:
        overwriting.finish_or_undo(out)  # the last attempt may have been killed
        folder.refuse_foreign_files(out)
        if not folder.holds_run(out):
            _require_ours(config)
        elif overwrite:
            stack.callback(overwriting.finish_or_undo, out)
            overwriting.set_aside(out, experiment.resolved, config)
        elif not resume:
            raise ConfigError(
                f"{out} already holds a run. Add --resume to continue it or --overwrite to "
                "delete it, or give --out another folder."
            )
        elif has_progress(out):
            changes = _check_changes(config_of(out), experiment, allow_changed_data)
            earlier = config.read_bytes()
        _write(config, (_HEADER + to_yaml(experiment.resolved)).encode())
        step = _newest_step(out)
        try:
            yield changes
        except BaseException as error:
            # Undo settings that the trainer rejected, or that a finished run never got to use.
            # Once a step has been saved under them, they are the run's own.
            is_undone = isinstance(error, ConfigError) or (out / folder.RESULT).exists()
            if earlier is not None and is_undone and _newest_step(out) <= step:
                _write(config, earlier)
            raise


@attrs.define(eq=False)
class ConfiguredTrainer(Trainer):
    """A trainer that was made from a config, and writes that config into its run folder."""

    _experiment: Config = attrs.field(kw_only=True, repr=False)

    def fit(self, resume: bool = False, *, allow_changed_data: bool = False) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            if self.out is not None and ranks.rank() == 0 and self._may_record(self.out, resume):
                options = {"resume": resume, "allow_changed_data": allow_changed_data}
                stack.enter_context(claim(self.out, self._experiment, overwrite=False, **options))
            return Trainer.fit(self, resume, allow_changed_data=allow_changed_data)

    def _may_record(self, out: Path, resume: bool) -> bool:
        """Whether ``config.yaml`` may be written.

        It may not if code has replaced a section, if that would overwrite a user's file, or if the
        folder holds a run that has no config.
        """
        sections = self._experiment.sections
        if any(getattr(self, name) is not value for name, value in sections.items()):
            return False
        if (out / CONFIG).exists():
            return _is_ours(out / CONFIG) and (resume or not folder.holds_run(out))
        return not folder.holds_run(out)


def configured_trainer(experiment: Config, **arguments: Any) -> Trainer:
    """Make the trainer of a config. ``arguments`` are ``out`` and ``on_event``."""
    with experiment.locating_errors():
        return ConfiguredTrainer(**experiment.sections, **arguments, experiment=experiment)


def _write(path: Path, content: bytes) -> None:
    with folder.replacing(path) as partial:
        partial.write_bytes(content)


def _is_ours(config: Path) -> bool:
    return config.read_bytes().startswith(_MARK.encode())


def _require_ours(config: Path) -> None:
    if config.exists() and not _is_ours(config):
        raise ConfigError(
            f"{config} was not written by a run, and a run in {config.parent} would replace it. "
            "Give --out another folder."
        )


def _newest_step(out: Path) -> int:
    return max(checkpoints.saved_steps(out), default=0)


def has_progress(out: Path) -> bool:
    """Whether the folder holds final weights or a checkpoint."""
    return (out / folder.WEIGHTS).exists() or any((out / folder.CHECKPOINTS).glob("[!.]*"))


def _check_changes(config: Path, experiment: Config, allow_changed_data: bool) -> list[str]:
    """List how a config differs from the saved one. Raise if that would change the results."""
    saved = ConfigFile.read(config).build(()).resolved
    changed = differences(saved, experiment.resolved)
    changed.pop("python_path", None)
    if set(changed.get("precision.params", ())) == {None, "float32"}:
        del changed["precision.params"]
    lines = {key: f"{key}: was {show(old)}, now {show(new)}" for key, (old, new) in changed.items()}
    harmless = {key for key in changed if key.startswith("trackers") or key.endswith(".offload")}
    harmless |= configured_trainer(experiment).harmless_changes()
    if any(key.startswith("stages") for key in changed):
        harmless |= _changes_to_later_stages(config.parent, saved, experiment.resolved)
    if changed.keys() & (_DATA_KEYS | _BEST_KEYS):
        newest, _ = checkpoints.newest_sound(config.parent)
        progress = newest and checkpoints.read_progress(newest)
        if progress and progress.best_step is None:
            harmless |= _BEST_KEYS
        for key in changed.keys() & _DATA_KEYS:
            # If the checkpoint has a fingerprint of these files, the trainer checks their content.
            is_checked = progress and key.removeprefix("data.") in progress.fingerprints
            if all(changed[key]) and (
                allow_changed_data or is_checked or _has_moved(*changed[key])
            ):
                harmless.add(key)
    rejected = [line for key, line in lines.items() if key not in harmless]
    if rejected:
        remedy = "Undo that, or train in another folder and load these weights with warm_start."
        if any(all(changed[key]) for key in changed.keys() & (_DATA_KEYS - harmless)):
            remedy += " To continue with other data, add --allow-changed-data."
        listed = "".join(f"  {line}\n" for line in rejected)
        raise ConfigError(
            f"Cannot resume, since the config differs from {config}:\n{listed}{remedy}"
        )
    return list(lines.values())


def _changes_to_later_stages(
    run: Path, saved: Mapping[str, Any], new: Mapping[str, Any]
) -> set[str]:
    """Return the changed keys that concern only stages which have not begun, such as added ones."""
    newest, _ = checkpoints.newest_sound(run)
    if newest is None:
        return set()
    begun = checkpoints.read_progress(newest).stage + 1

    def begun_stages(config: Mapping[str, Any]) -> list[dict[str, Any]]:
        length = {key: config["train"].get(key) for key in ("steps", "epochs")}
        return [stage | {"name": None} for stage in config.get("stages") or [length]][:begun]

    changed = differences(saved, new).keys()
    if not differences(begun_stages(saved), begun_stages(new)):
        return {key for key in changed if key.startswith("stages")} | {
            "train.steps",
            "train.epochs",
        }
    numbers = {key: re.match(r"stages\[(\d+)]", key) for key in changed}
    return {key for key, number in numbers.items() if number and int(number[1]) >= begun}


def _has_moved(old: str | list[str], new: str | list[str]) -> bool:
    """Whether the new files are copies of the old ones, or the old ones are gone."""
    before, now = (fingerprint([*map(Path, [x] if isinstance(x, str) else x)]) for x in (old, new))
    return before in ("", now)
