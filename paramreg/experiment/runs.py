"""The run folder's ``config.yaml``, and what may be done to a folder that holds a run."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from paramreg.errors import ConfigError
from paramreg.experiment import overwriting
from paramreg.experiment.config import Experiment, load_experiment
from paramreg.experiment.plain import differences, show, to_yaml
from paramreg.training import checkpoints, folder

CONFIG = "config.yaml"
RUNS = Path("runs")

_DATA_KEYS = {"data.train", "data.test"}
_BEST_KEYS = {"train.keep_best", "train.best_is"}
_MARK = "# Written by paramreg"
_HEADER = f"{_MARK} (format 1): the run's config, with overrides, defaults and full paths.\n"


def config_of(run: Path) -> Path:
    """The config file of a run folder."""
    if not (run / CONFIG).is_file():
        problem = f"has no {CONFIG}" if run.is_dir() else "is not a folder"
        raise ConfigError(f"{run} {problem}. Give a folder that `paramreg train` wrote.")
    return run / CONFIG


@contextlib.contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """Make ``runs/name``, or ``runs/name-2`` and so on. It goes again if no run starts in it."""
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
    """The folder that ``new_folder`` last made for this name."""
    numbered = _numbered(name)
    return numbered[max(numbered)] if numbered else RUNS / name


def _numbered(name: str) -> dict[int, Path]:
    pattern = re.compile(rf"{re.escape(name)}(?:-([0-9]+))?")
    matches = {path: pattern.fullmatch(path.name) for path in RUNS.glob("*")}
    return {int(match[1] or 1): path for path, match in matches.items() if match}


@contextlib.contextmanager
def claim(
    out: Path, experiment: Experiment, *, resume: bool, overwrite: bool
) -> Iterator[list[str]]:
    """Lock a folder and make it ready to train in. Yields the harmless changes of a resumed run."""
    config, changes, earlier = out / CONFIG, [], None
    with folder.lock(out), contextlib.ExitStack() as stack:
        overwriting.settle(out)  # the last attempt may have been killed
        folder.refuse_strangers(out)
        if not folder.holds_run(out):
            _require_ours(config)
        elif overwrite:
            stack.callback(overwriting.settle, out)
            overwriting.set_aside(out, experiment, config)
        elif not resume:
            raise ConfigError(
                f"{out} already holds a run. Add --resume to go on with it or --overwrite to "
                "delete it, or give --out another folder."
            )
        elif _has_progress(out):
            changes, earlier = _check_changes(config_of(out), experiment), config.read_bytes()
        _write(config, (_HEADER + to_yaml(experiment.resolved)).encode())
        try:
            yield changes
        except ConfigError:
            if earlier is not None:  # the changes were refused after all
                _write(config, earlier)
            raise


def _write(path: Path, content: bytes) -> None:
    with folder.replacing(path) as partial:
        partial.write_bytes(content)


def _require_ours(config: Path) -> None:
    if config.exists() and not config.read_bytes().startswith(_MARK.encode()):
        raise ConfigError(
            f"{config} was not written by a run, and a run in {config.parent} would replace it. "
            "Give --out another folder."
        )


def _has_progress(out: Path) -> bool:
    return (out / folder.WEIGHTS).exists() or any((out / folder.CHECKPOINTS).glob("[!.]*"))


def _check_changes(config: Path, experiment: Experiment) -> list[str]:
    changed = differences(load_experiment(config).resolved, experiment.resolved)
    changed.pop("python_path", None)
    lines = {key: f"{key}: was {show(old)}, now {show(new)}" for key, (old, new) in changed.items()}
    harmless = set(experiment.trainer().harmless_changes())
    for key in changed.keys() & _DATA_KEYS:
        # The data has moved. The trainer checks that it is as long as it was.
        if all(changed[key]) and not Path(changed[key][0]).exists():
            harmless.add(key)
    if changed.keys() & _BEST_KEYS:
        newest, _ = checkpoints.newest_sound(config.parent)
        if newest and checkpoints.read_progress(newest).best_step is None:
            harmless |= _BEST_KEYS
    harmful = [line for key, line in lines.items() if key not in harmless]
    if harmful:
        remedy = "Undo that, or train in another folder, where warm_start can take these weights."
        if changed.keys() & (_DATA_KEYS - harmless):
            remedy += f" If a file is only a copy of the earlier one, correct its path in {config}."
        listed = "".join(f"  {line}\n" for line in harmful)
        raise ConfigError(
            f"Cannot resume, since the config differs from {config}:\n{listed}{remedy}"
        )
    return list(lines.values())
