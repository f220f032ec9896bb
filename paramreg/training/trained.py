"""Rebuild a model from a run folder, for evaluation and inference."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import nn

from paramreg.errors import CheckpointError, ConfigError, DataError
from paramreg.model.values import skipping_external_files
from paramreg.registry import Registry
from paramreg.registry.tensors import HALF_DTYPES
from paramreg.training import checkpoints, events, exporting
from paramreg.training.distributed import ranks
from paramreg.training.inputs import datasets
from paramreg.training.inputs.loading import OrderedBatches, with_grad_if_needed
from paramreg.training.inputs.streams import size_of
from paramreg.training.loop import averages, hooks
from paramreg.training.loop.hooks import evaluating, measure
from paramreg.training.loop.randomness import seed_all
from paramreg.training.models import building
from paramreg.training.outputs import folder
from paramreg.training.recipe import Recipe, StageRecipe, stages_of
from paramreg.training.settings import Files
from paramreg.training.task import Dataset, Task
from paramreg.weights import load_weights


@attrs.frozen(kw_only=True)
class TrainedModel:
    """What ``Trainer.load`` returns: the task and the model as they were after ``step`` steps."""

    task: Task
    model: nn.Module
    step: int
    _stage: StageRecipe
    _device: torch.device

    def evaluate(self, path: str | Path | None = None) -> dict[str, float]:
        """Return the task's metrics on a file, or else on the run's test or validation data."""
        recipe = self._stage.recipe
        files = Path(path) if path else self._stage.data.test
        if files is None and self._stage.data.train is not None:
            files = self._stage.data.validation
        if files is not None:
            data: Dataset | None = self._open(files, "test")
        else:
            splits = datasets.open_data(self.task, self._stage.data)
            data = splits.validation if splits.test is None else splits.test
        if data is None or datasets.is_empty(data):
            raise DataError(
                f"{files} holds no samples." if files else "The run has no test data. Name a file."
            )
        return measure(self.model, self._batches(data), recipe.precision)

    def predict(self, path: str | Path) -> Iterator[dict[str, Any]]:
        """Yield one record for each sample of a file, in order, computed a batch at a time."""
        batches = self._apply(self.task.predict, hooks.checked_records, self._open(path, "predict"))
        return (record for records in batches for record in records)

    def encode(self, path: str | Path) -> tuple[int, Iterator[np.ndarray]]:
        """Return the number of samples in a file, and their float32 embeddings by batch."""
        data = self._open(path, "predict")
        return size_of(data), self._apply(self.task.encode, hooks.checked_embeddings, data)

    def export(
        self, folder: str | Path, *, merge: bool = False, data: str | Path | None = None
    ) -> None:
        """Write the model into an empty folder, for use without paramreg.

        This calls the task's ``export`` method if it has one. Otherwise it traces the model on a
        few samples of ``data``, which defaults to the run's own data.
        """
        Path(folder).mkdir(parents=True, exist_ok=True)
        if type(self.task).export is not Task.export:
            return self.task.export(self.model, Path(folder), merge)
        self.task.save(Path(folder))
        precision = self._stage.recipe.precision
        autocast = functools.partial(hooks.autocast, precision, self._device)
        exporting.export_recorded(self.model, self._record_calls(data), Path(folder), autocast)

    def _record_calls(self, path: str | Path | None) -> list[dict[str, exporting.Call]]:
        """Run batches of several sizes through the task, and return its calls to the model."""
        own = self._stage.data
        files = Path(path) if path else own.test or own.validation or own.train
        predicts = files is not None and type(self.task).predict is not Task.predict
        try:
            if files is None:
                data = datasets.open_training(self.task, own)[0]
            else:
                data = self._open(files, "predict" if predicts else "test")
        except (DataError, OSError) as error:
            hint = "" if path else " Export needs a few samples to trace. Name a file with --data."
            raise DataError(f"{error}{hint}") from error
        hook, recorded = self.task.predict if predicts else self.task.loss, []
        for size in (4, 1, 7):
            batches = attrs.evolve(self._batches(data), batch_size=size, workers=0).counted()
            with contextlib.closing(batches):
                batch, samples = next(batches, (None, 0))
            if samples < min(size, 2):
                raise DataError("Export needs two or more samples. Name a file with --data.")
            autocast = hooks.autocast(self._stage.recipe.precision, self._device)
            with evaluating(self.model), autocast, exporting.recording_calls(self.model) as calls:
                with_grad_if_needed(hook, self.model, batch)
            recorded.append(calls)
        return recorded

    def _open(self, path: str | Files, split: str) -> Dataset:
        data = datasets.open_split(
            self.task, path if isinstance(path, tuple) else Path(path), split
        )
        if data is None:
            raise DataError(f"{type(self.task).__name__} found no {split} data in {path}.")
        return data

    def _batches(self, data: Dataset) -> OrderedBatches:
        return self._stage.batches(self.task, data, self._device)

    def _apply(self, hook: Callable, check: Callable, data: Dataset) -> Iterator[Any]:
        precision = self._stage.recipe.precision
        for batch, samples in self._batches(data).counted():
            with evaluating(self.model), hooks.autocast(precision, self._device):
                result = with_grad_if_needed(hook, self.model, batch)
            yield check(result, self.task, samples)


def load_trained(
    recipe: Recipe,
    run: Path,
    report: Callable[[events.Event], None],
    device: str | torch.device | None = None,
) -> TrainedModel:
    """Rebuild a finished run's model, or else that of a checkpoint."""
    stages, device = stages_of(recipe), _choose_device(recipe, device)
    if (run / folder.RESULT).exists() and (run / folder.WEIGHTS).exists():
        result = folder.read_result(run)
        ended_in = result.get("ended_in_stage")
        stage = next((each for each in stages if each.index + 1 == ended_in), stages[-1])
        source, step = run, result["steps"]
        if recipe.train.final_weights == "best":
            step = result.get("best_step", step)
    else:
        source = _checkpoint_in(run, report)
        progress = checkpoints.read_progress(source)
        stage, step = stages[min(progress.stage, len(stages) - 1)], progress.step

    task = stage.task(recipe.task)
    task.restore(source / folder.TASK_FILES)
    seed_all("open", recipe.seed)
    train_data, missing = None, None
    if type(task).restore is Task.restore:  # it may need the training data to build the model
        try:
            train_data = datasets.open_training(task, stage.data)[0]
        except (DataError, OSError) as error:
            missing = error
    with _explaining_missing_data(missing, task), skipping_external_files():
        model = building.build(stage, task, train_data)
    _load_values(building.move_to_device(stage, model, device), stage, source)
    return TrainedModel(task=task, model=model.eval(), step=step, stage=stage, device=device)


def _choose_device(recipe: Recipe, requested: str | torch.device | None) -> torch.device:
    try:
        return ranks.choose_device(str(requested or recipe.train.device))
    except (ConfigError, RuntimeError) as error:
        if requested is None:  # the run was trained on another machine
            return ranks.choose_device("auto")
        raise ConfigError(
            f"torch finds no device {str(requested)!r}. Give one such as 'cpu' or 'cuda:1'."
        ) from error


def _load_values(model: nn.Module, stage: StageRecipe, source: Path) -> None:
    """Give the model the dtypes and values that the run evaluated, without master weights."""
    registry = Registry.from_module(model)
    building.cast(registry, stage.recipe.precision)
    halves = [info for info in registry if info.param.dtype in HALF_DTYPES]
    formats = stage.master_formats(registry) if halves else {}
    for info in halves:
        info.value.drop_master()
        if formats.get(info, "").startswith("extra"):  # these round ties differently from torch
            info.value.convert(formats[info])
    if (source / checkpoints.MANIFEST).exists() and _keeps_averages(stage, registry):
        _load_averages(model, registry, stage, source)
    else:
        load_weights(registry, source / folder.WEIGHTS)
    for info in halves:
        info.value.drop_master()


def _keeps_averages(stage: StageRecipe, registry: Registry) -> bool:
    decisions = stage.decisions(registry, 0, 1).values()
    return any(averages.keeps_average(decision.rule) for decision in decisions)


def _load_averages(
    model: nn.Module, registry: Registry, stage: StageRecipe, checkpoint: Path
) -> None:
    """A checkpoint holds the weights being trained. Their averages are in the optimizer's state."""
    progress = checkpoints.read_progress(checkpoint)
    steps = progress.step - progress.stage_first_step
    optimizer = stage.make_optimizer(registry, progress.stage_first_update, steps, backend="torch")
    checkpoints.load(checkpoint, optimizer)
    averages.keep_averages(optimizer, model, averages.read_statistics(checkpoint))


def _checkpoint_in(run: Path, report: Callable[[events.Event], None]) -> Path:
    if (run / checkpoints.MANIFEST).exists():
        if problem := checkpoints.damage(run):
            raise CheckpointError(f"{run} is damaged: {problem}.")
        return run
    checkpoint, damaged = checkpoints.newest_sound(run)
    for path, problem in damaged.items():
        report(events.Notice(text=f"{path} is damaged: {problem}.", warning=True))
    if checkpoint is None:
        raise CheckpointError(f"{run} holds no trained weights and no checkpoint yet.")
    return checkpoint


@contextlib.contextmanager
def _explaining_missing_data(missing: Exception | None, task: Task) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if missing is None:
            raise
        raise DataError(
            f"{type(task).__name__} needs its training data to rebuild the model, since it has "
            f"no save and restore methods: {missing}"
        ) from error
