"""The weights that a run ends with: the last or the best, and averaged if they were scored so."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from paramreg.errors import CheckpointError, ConfigError
from paramreg.optim import RegistryOptimizer, has_averages
from paramreg.registry import Registry
from paramreg.training import checkpoints
from paramreg.training.loop.progress import Progress
from paramreg.training.recipe import StageRecipe


def copy_values(registry: Registry) -> dict[str, Tensor]:
    """A copy of every value, by name. A run without a folder keeps its best weights so."""
    registry.refresh()  # a forward pass may assign a new tensor to a buffer
    return {info.name: info.full_value().detach().clone() for info in registry}


def set_values(registry: Registry, values: dict[str, Tensor]) -> None:
    registry.refresh()
    for info in registry:
        info.set_value(values[info.name])


def keep_averages(optimizer: RegistryOptimizer) -> None:
    """Replace the weights by their averages for good, where the optimizer keeps any."""
    if has_averages(optimizer):
        with optimizer.averaged():
            values = copy_values(optimizer.registry)
        set_values(optimizer.registry, values)


def load_best(
    out: Path, progress: Progress, stages: Sequence[StageRecipe], optimizer: RegistryOptimizer
) -> None:
    """Give the model the weights that were scored at the best checkpoint."""
    assert progress.best_step is not None
    path = checkpoints.path_of(out, progress.best_step)
    if problem := checkpoints.damage(path):
        raise CheckpointError(
            f"The best checkpoint, {path}, is damaged: {problem}. Restore it, or resume with "
            "train.final_weights=last."
        )
    then = checkpoints.read_progress(path)
    if then.stage != progress.stage:
        stage = stages[then.stage]
        if stage.task_settings != stages[progress.stage].task_settings:
            raise ConfigError(
                f"The best step, {then.step:,}, had other task settings than the run ends with. "
                f"Resume with train.final_weights=last, and find its weights in {path}.",
                key="train.final_weights",
            )
        steps = then.step - then.stage_first_step
        optimizer = stage.make_optimizer(optimizer.registry, then.stage_first_update, steps)
    checkpoints.load(path, optimizer)
    keep_averages(optimizer)
