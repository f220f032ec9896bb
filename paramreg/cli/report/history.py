"""Read a run's history from its folder, without importing any class that its config names."""

import array
import collections
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from paramreg.data.decoding import read_lines, read_text
from paramreg.errors import DataError
from paramreg.experiment.reader import read_yaml
from paramreg.experiment.sweeps import STUDY, TRIAL_FOLDERS
from paramreg.optim.explain import render
from paramreg.training.divergence.failure import Failure
from paramreg.training.loop.progress import direction_of
from paramreg.training.outputs import folder
from paramreg.training.outputs.folder import CONFIG

_GROUPS = (
    *("eval", "extras", "hyper", "update_ratio"),
    *("weight_norms", "grad_norms", "rule_weight_norms", "rule_grad_norms"),
)
_NUMBERS = ("loss", "lr", "grad_norm", "loss_scale", "active_share", "prodigy_d", "samples")
_NOT_METRICS = ("steps", "ended_in_stage", "format", "best_step", "best_value")


@attrs.define
class Series:
    steps: array.array = attrs.Factory(lambda: array.array("d"))
    values: array.array = attrs.Factory(lambda: array.array("d"))

    @classmethod
    def of(cls, by_step: dict[int, float]) -> "Series":
        return cls(array.array("d", by_step), array.array("d", by_step.values()))

    def add(self, step: int, value: float | None) -> None:
        self.values.append(math.nan if value is None else float(value))
        self.steps.append(step)


@attrs.define
class Run:
    """One run's history.

    Attributes:
        series: Series by group and name. Each mapping in a log record is a group, and the record's
            top-level numbers are in the group "".
        skipped: The gradient norm and the culprits of each skipped step.
    """

    name: str
    config: Any = None
    result: dict[str, Any] | None = None
    registry: str | None = None
    steps: int = 0
    skipped: dict[int, tuple[float, list[str]]] = attrs.Factory(dict)
    failure: Failure | None = None
    ranks: int | None = None
    stage_ends: dict[int, int] = attrs.Factory(dict)
    series: dict[str, dict[str, Series]] = attrs.Factory(
        lambda: {group: collections.defaultdict(Series) for group in ("", *_GROUPS)}
    )

    def metrics(self) -> dict[str, Any]:
        """Return the final metrics, or the latest ones if the run is unfinished."""
        latest = {name: series.values[-1] for name, series in self.series["eval"].items()}
        return {k: v for k, v in (self.result or latest).items() if k not in _NOT_METRICS}

    def setting(self, section: str, key: str) -> Any:
        values = (self.config or {}).get(section)
        return values.get(key) if isinstance(values, dict) else None

    def best(self) -> tuple[str, float, int] | None:
        """Return the name, best value and best step of ``train.keep_best``, or of the loss."""
        metric = str(self.setting("train", "keep_best") or "loss")
        series = self.series["eval"].get(metric, Series())
        values = {int(s): v for s, v in zip(series.steps, series.values, strict=True)}
        values = {step: value for step, value in values.items() if math.isfinite(value)}
        if not values:
            return None
        choose = min if direction_of(metric, self.setting("train", "best_is")) == "lowest" else max
        kept = (self.result or {}).get("best_step")
        step = (
            kept
            if isinstance(kept, int) and kept in values
            else choose(values, key=values.__getitem__)
        )
        return metric, values[step], step

    def total(self, name: str) -> float | None:
        """Return the "seconds" or "samples" of the whole run, if it recorded them."""
        series = self.series[""].get(name)
        is_whole = series is not None and series.steps[0] == 1 and math.isfinite(series.values[-1])
        return series.values[-1] if series and is_whole else None

    def positions(self, steps: Sequence[float], axis: str) -> np.ndarray:
        """Convert steps to positions on an axis: "step", "seconds" or "samples"."""
        if axis == "step" or not len(steps):
            return np.asarray(steps)
        known = self.series[""].get(axis)
        if known is None or known.steps[0] > 1:
            raise DataError(
                f"{self.name} has not recorded {axis} from its start, as older runs did not. "
                "Leave out that run, or --against."
            )
        return np.interp(steps, known.steps, known.values)

    def add(self, line: dict[str, Any]) -> None:
        self.steps = self.stage_ends[line.get("stage", 1)] = int(line["step"])
        if line.get("skipped"):
            norm = math.nan if line.get("grad_norm") is None else float(line["grad_norm"])
            self.skipped[self.steps] = norm, list(map(str, line.get("culprits", ())))
        groups = {group: line.get(group, {}) for group in _GROUPS}
        groups[""] = {name: line[name] for name in _NUMBERS if name in line}
        for group, numbers in groups.items():
            for name, value in numbers.items():
                self.series[group][name].add(self.steps, value)

    def add_time(self, line: dict[str, Any]) -> None:
        self.series[""]["seconds"].add(int(line["step"]), line["seconds"])
        self.ranks = int(line["ranks"])


def read_runs(paths: list[Path]) -> list[Run]:
    """Read run folders. Each run is named by its path relative to their common parent."""
    paths = [run for path in paths for run in _runs_in(path)]
    full = {Path(os.path.abspath(path)): path for path in paths}
    common = os.path.commonpath([path.parent for path in full])
    return [_read_run(given, str(path.relative_to(common))) for path, given in full.items()]


def _runs_in(path: Path) -> list[Path]:
    """Return the started trials if ``path`` is a sweep's folder, and otherwise ``path`` itself."""
    logs = sorted(path.glob(f"{TRIAL_FOLDERS}/{folder.METRICS}")) if (path / STUDY).exists() else []
    return [log.parent for log in logs] or [path]


def _read_run(path: Path, name: str) -> Run:
    if not (path / folder.METRICS).is_file():
        remedy = "Give the folder of a run that has begun."
        if any(path.glob(f"*/{folder.METRICS}")):
            remedy = f"For the runs in it, write {path / '*'}"
        raise DataError(f"{path} has no {folder.METRICS}. {remedy}")
    run = Run(name)
    _read_log(path / folder.METRICS, run.add)
    if (path / folder.CLOCK).exists():
        _read_log(path / folder.CLOCK, run.add_time)
    if (path / CONFIG).exists():
        run.config = read_yaml(path / CONFIG).untyped()
    run.result = _read_json(path / folder.RESULT, dict)
    run.failure = _read_json(path / folder.FAILURE, Failure.from_json)
    run.registry = _read_json(path / folder.REGISTRY, lambda rows: render(rows, width=120))
    return run


_PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


def _read_log(path: Path, add: Callable[[Any], None]) -> None:
    # A run that is in progress, or was killed, may have written half of its last line.
    damaged = None
    for number, text in enumerate(read_lines(path), 1):
        if not text.strip():
            continue
        if damaged is not None:
            raise DataError(f"{path}, line {damaged}: not the record of a step. Delete that line.")
        try:
            add(json.loads(text))
        except _PARSE_ERRORS:
            damaged = number


def _read_json(path: Path, convert: Any) -> Any:
    if not path.exists():
        return None
    try:
        return convert(json.loads(read_text(path)))
    except _PARSE_ERRORS as error:
        raise DataError(f"{path} is damaged ({error!r}). Restore or delete it.") from error
