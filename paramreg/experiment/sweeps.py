"""Hyperparameter sweeps: an Optuna study in a folder, whose trials are ordinary runs."""

import contextlib
import math
import random
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from paramreg.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    ParamregError,
    TrainingError,
    import_extra,
    suggest,
)
from paramreg.experiment import runs
from paramreg.experiment.nodes import Place
from paramreg.experiment.plain import differences, show, to_yaml
from paramreg.experiment.reader import parse_yaml
from paramreg.experiment.sections import Config, ConfigFile
from paramreg.experiment.spaces import Range, parse_range
from paramreg.training import Interrupted, StopTraining, events
from paramreg.training.loop.progress import direction_of
from paramreg.training.outputs import folder
from paramreg.training.settings import HARMLESS_CHANGES

STUDY = "study.db"
BEST = "best.yaml"
TRIAL_FOLDERS = "trial-[0-9]*"

_RANDOM_TRIALS = 4  # after these, the sampler and the pruner use earlier results
_POINTS_TRIED = 30


@attrs.frozen
class Trial:
    """One trial. ``state`` is "running", "complete", "pruned" or "failed"."""

    folder: Path
    settings: dict[str, Any]
    state: str
    score: float | None
    steps: int | None
    problem: str


class Sweep:
    """A config and the ranges to search. ``arguments`` are ranges and ordinary overrides."""

    def __init__(self, config: Path, arguments: Sequence[str], out: Path) -> None:
        self._optuna = import_extra("optuna", "sweep")
        self._config, self.out = ConfigFile.read(config), out
        self._arguments = [parse_range(argument) or argument for argument in arguments]
        self.ranges = [argument for argument in self._arguments if isinstance(argument, Range)]
        keys = [each.key for each in self.ranges]
        if not keys:
            raise ConfigError("A sweep needs a range, as in 'optimizer.lr=log(1e-4,1e-2)'.")
        for key in keys:
            if sum(argument.partition("=")[0].strip() == key for argument in arguments) > 1:
                raise ConfigError(f"{key} is swept, and given again. Keep one.")
        self.example = self._valid_example()
        train = self.example.sections["train"]
        self.metric = train.keep_best or "loss"
        self.direction = direction_of(self.metric, train.best_is)
        self.combinations = math.prod(each.size for each in self.ranges)
        self._study: Any = None
        self._first_error: Exception | None = None

    @contextlib.contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        """Lock the folder and open its study. The study is removed again if no trial trains."""
        optuna, path = self._optuna, self.out / STUDY
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with folder.lock(self.out):
            self._check_folder(resume)
            storage = self._open_storage(path)
            try:
                self._study = optuna.create_study(
                    storage=storage,
                    study_name="sweep",
                    direction="minimize" if self.direction == "lowest" else "maximize",
                    pruner=optuna.pruners.MedianPruner(n_startup_trials=_RANDOM_TRIALS),
                    load_if_exists=True,
                )
                self._storage = storage
                self._check_settings_unchanged()
                yield
            finally:
                is_unused = self._study is not None and not self._has_begun()
                storage.remove_session()
                storage.engine.dispose()
                if is_unused:
                    for leftover in (*self.out.glob(TRIAL_FOLDERS), path):
                        folder.remove(leftover)

    def trials(self) -> list[Trial]:
        return [self._describe(trial) for trial in self._study.trials]

    def best(self) -> Trial | None:
        complete = any(trial.state == "complete" for trial in self.trials())
        return self._describe(self._study.best_trial) if complete else None

    def is_exhausted(self) -> bool:
        """Whether every combination of the ranges' values has been tried."""
        return len(self._tried()) >= self.combinations

    def next_trial(self) -> Trial:
        """Return the trial that was interrupted, or else start a new one."""
        running = [trial.number for trial in self._study.trials if not trial.state.is_finished()]
        number = running[0] if running else len(self._study.trials)
        # Each trial has its own seed, so that resuming a sweep does not change later trials.
        seed = (self.example.sections["seed"] * 1_000_003 + number) % 2**32
        sampler = self._optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        if self.combinations < math.inf:
            sampler = self._without_repeats(sampler, random.Random(seed))
        self._study.sampler = sampler
        if not running:
            self._study.ask()
        self._overrides(self._optuna_trial(number))
        return self.trials()[number]

    def run(self, trial: Trial, on_event: Callable[[events.Event], None]) -> Trial:
        """Train a trial, record its outcome, and update ``best.yaml``."""
        number, states = self.trials().index(trial), self._optuna.trial.TrialState
        live = self._optuna_trial(number)
        handler, trainer = _PruningHandler(self, live, on_event), None
        try:
            experiment = self._config.build(self._overrides(live))
            trainer = runs.configured_trainer(experiment, out=trial.folder, on_event=handler)
            with experiment.locating_errors():
                score = self._score(trainer.fit(resume=trial.folder.exists()))
        except Exception as error:
            if trainer is not None and _affects_every_trial(error):
                raise
            self._first_error = self._first_error or error
            named = "" if isinstance(error, ParamregError) else f"{type(error).__name__}: "
            live.set_user_attr("problem", f"{named}{error}")
            # The sampler ignores failed trials, but avoids settings that got the worst score.
            handler.report_worst()
            self._study.tell(number, state=states.PRUNED)
        else:
            live.set_user_attr("steps", handler.step)
            if handler.is_pruned:
                self._study.tell(number, state=states.PRUNED)
            else:
                self._study.tell(number, score)
        self.write_best()
        if trainer is not None and trainer.late_signal:
            raise Interrupted("The sweep was stopped by a signal.", trainer.late_signal)
        return self.trials()[number]

    def raise_if_nothing_trained(self) -> None:
        """Raise the first trial's error if all failed at once, which points to a shared mistake."""
        if self._first_error is not None and not self._has_begun():
            raise self._first_error

    def write_best(self) -> None:
        if (best := self.best()) is None:
            return
        overrides = self._overrides(self._optuna.trial.FixedTrial(best.settings))
        text = to_yaml(self._config.build(overrides).resolved)
        with folder.replacing(self.out / BEST) as partial:
            partial.write_text(f"# {best.folder.name}, the sweep's best.\n{text}", encoding="utf-8")

    def read_metric(self, metrics: dict[str, Any]) -> float:
        if self.metric not in metrics:
            raise ConfigError(
                f"The task has no metric {self.metric!r} to compare trials by. Name one in "
                f"train.keep_best. {suggest(self.metric, metrics)}",
                key="train.keep_best",
            )
        return metrics[self.metric]

    def _score(self, result: dict[str, Any]) -> float:
        score = result.get("best_value", result.get(f"validation_{self.metric}"))
        score = self.read_metric(result) if score is None else score
        if score is None or not math.isfinite(score):
            raise TrainingError(f"Its {self.metric} is {score}.")
        return score

    def _overrides(self, trial: Any) -> list[str]:
        return [each.draw(trial) if isinstance(each, Range) else each for each in self._arguments]

    def _tried(self) -> set[frozenset[tuple[str, Any]]]:
        finished = (trial for trial in self._study.trials if trial.state.is_finished())
        return {frozenset(trial.params.items()) for trial in finished}

    def _without_repeats(self, sampler: Any, generator: random.Random) -> Any:
        """Return a sampler that gives ``sampler``'s proposal if it is new, or else a new point."""
        optuna, tried = self._optuna, self._tried()
        scratch = optuna.create_study(direction=self._study.direction, sampler=sampler)
        scratch.add_trials(trial for trial in self._study.trials if trial.state.is_finished())
        proposal = scratch.ask()
        self._overrides(proposal)
        point = proposal.params
        while frozenset(point.items()) in tried and len(tried) < self.combinations:
            point = {each.key: each.example(generator) for each in self.ranges}
        with warnings.catch_warnings(action="ignore"):  # Optuna marks this class as experimental
            return optuna.samplers.PartialFixedSampler(point, optuna.samplers.RandomSampler())

    def _valid_example(self) -> Config:
        """Return the config at a valid point of the ranges, or raise the first point's error."""
        generator, errors = random.Random(0), []
        for _ in range(_POINTS_TRIED):
            point = self._optuna.trial.FixedTrial(
                {r.key: r.example(generator) for r in self.ranges}
            )
            try:
                example = self._config.build(self._overrides(point))
                runs.configured_trainer(example)
                return example
            except ConfigError as error:
                errors.append(error)
        raise errors[0]

    def _check_folder(self, resume: bool) -> None:
        if (self.out / STUDY).exists():
            if not resume:
                raise ConfigError(
                    f"{self.out} already holds a sweep. Add --resume to continue it, or give "
                    "--out another folder."
                )
        elif found := [*self.out.glob(BEST), *self.out.glob(TRIAL_FOLDERS)]:
            raise ConfigError(f"A sweep would replace {found[0]}. Give --out another folder.")

    def _open_storage(self, path: Path) -> Any:
        # The path stays out of the URL, whose quoting differs between SQLAlchemy's versions.
        engine = {"creator": lambda: sqlite3.connect(path, check_same_thread=False)}
        try:
            return self._optuna.storages.RDBStorage(f"sqlite:///{STUDY}", engine_kwargs=engine)
        except import_extra("sqlalchemy.exc", "sweep").DatabaseError as error:
            raise CheckpointError(
                f"Cannot open {path}: {error.orig}. Restore it, or give --out another folder."
            ) from error

    def _check_settings_unchanged(self) -> None:
        """Refuse to resume with changed settings, since the trials would not be comparable."""
        now = {"ranges": {each.key: str(each) for each in self.ranges}, **self.example.resolved}
        first = self._study.user_attrs.get("settings")
        if first is None:
            self._study.set_user_attr("settings", now)
            return
        changed = differences(self._with_new_defaults(first), now)
        if ranges := {key: pair for key, pair in changed.items() if key.startswith("ranges.")}:
            changed = {key.removeprefix("ranges."): pair for key, pair in ranges.items()}
        affect_scores = {"train.eval_every", "train.patience", "train.skip_spikes"}
        harmless = (HARMLESS_CHANGES | {"python_path"}) - affect_scores
        lines = [
            f"  {key}: was {show(old)}, now {show(new)}\n"
            for key, (old, new) in changed.items()
            if ranges or not (key in harmless or key.startswith("trackers"))
        ]
        if lines:
            raise ConfigError(
                f"Cannot resume, since the sweep in {self.out} was started with other settings:\n"
                f"{''.join(lines)}Undo that, or give --out another folder."
            )

    def _with_new_defaults(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Resolve stored settings again, since a later release may have added some."""
        sections = {name: value for name, value in stored.items() if name != "ranges"}
        document = parse_yaml(to_yaml(sections), Place(str(self.out / STUDY), self.out))
        config = ConfigFile(document, self._config.folders).build(())
        return {"ranges": stored["ranges"], **config.resolved}

    def _has_begun(self) -> bool:
        """Whether any trial has trained far enough to leave something worth keeping."""
        return any(
            runs.has_progress(trial.folder)
            if trial.state == "running"
            else trial.state != "failed" or folder.holds_run(trial.folder)
            for trial in self.trials()
        )

    def _optuna_trial(self, number: int) -> Any:
        study = self._storage.get_study_id_from_name("sweep")
        trial = self._storage.get_trial_id_from_study_id_trial_number(study, number)
        return self._optuna.Trial(self._study, trial)

    def _describe(self, trial: Any) -> Trial:
        problem = trial.user_attrs.get("problem", "")
        state = "failed" if problem and trial.state.is_finished() else trial.state.name.lower()
        return Trial(
            folder=self.out / f"trial-{trial.number + 1:03}",
            settings=trial.params,
            state=state,
            score=None if problem else trial.value,
            steps=trial.user_attrs.get("steps"),
            problem=problem,
        )


def _affects_every_trial(error: Exception) -> bool:
    """Whether other settings would not help, so that the sweep should stop."""
    if isinstance(error, DataError):
        return isinstance(error.__cause__, OSError)
    if isinstance(error, ConfigError):
        return error.key == "train.keep_best"
    return isinstance(error, Interrupted | CheckpointError | OSError)


@attrs.define
class _PruningHandler:
    """Reports a trial's evaluations to Optuna's pruner, and stops the run if it is pruned."""

    sweep: Sweep
    trial: Any
    on_event: Callable[[events.Event], None]
    step: int = 0
    is_pruned: bool = False
    _last_step: int = 0

    def __call__(self, event: events.Event) -> None:
        self.on_event(event)
        if isinstance(event, events.StageStarted | events.StepDone):
            self.step, self._last_step = event.step, event.total_steps
        elif isinstance(event, events.Evaluated) and not event.final:
            self._report(self.sweep.read_metric(event.metrics), event.step)
            if event.step < self._last_step and self.trial.should_prune():
                self.is_pruned = True
                raise StopTraining("it lags behind the median of earlier trials")

    def report_worst(self) -> None:
        self._report(math.inf if self.sweep.direction == "lowest" else -math.inf, self.step + 1)

    def _report(self, value: float, step: int) -> None:
        with warnings.catch_warnings(action="ignore"):  # a resumed trial repeats some steps
            self.trial.report(value, step)
