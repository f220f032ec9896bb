"""Averaged weights in the trainer, and the batch norm statistics that belong to them."""

import contextlib
import copy
from collections.abc import Generator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from paramreg.optim import RegistryOptimizer, has_averages
from paramreg.optim.batch_norm import batch_norm_statistics, replaced_buffers
from paramreg.registry import Registry
from paramreg.rules import Rule
from paramreg.rules.base import parts_of
from paramreg.rules.modifier import Modifier
from paramreg.training.inputs import datasets, streams
from paramreg.training.inputs.loading import StepData, StepSource, to_device, with_grad_if_needed
from paramreg.training.loop import hooks
from paramreg.training.loop.randomness import seed_all
from paramreg.training.loop.step import Learner
from paramreg.training.outputs import folder
from paramreg.training.recipe import StageRecipe
from paramreg.training.task import Dataset

STATISTICS_STEPS = 50  # the statistics come from the data of a stage's first steps


def keeps_average(rule: Rule | None) -> bool:
    """Whether a rule or one of its modifiers defines ``averaged_value``."""
    parts = parts_of(rule).values() if rule else ()
    return any(
        p.averaged_value not in (Rule.averaged_value, Modifier.averaged_value) for p in parts
    )


def compute_statistics(stage: StageRecipe, learner: Learner, data: Dataset) -> dict[str, Tensor]:
    """Return the batch norm statistics of the averaged weights. Every rank calls this."""
    job, recipe = learner.strategy.job, stage.recipe

    def forward(numbered: tuple[int, Any]) -> None:
        number, batch = numbered
        seed_all("statistics", recipe.seed, number, device=job.device)
        with hooks.autocast(recipe.precision, job.device):
            batch = to_device(batch, job.device)
            with_grad_if_needed(learner.task.loss, learner.model, batch)

    with (
        learner.optimizer.averaged(),
        job.failing_together(),
        contextlib.closing(_first_steps(stage, learner, data)) as steps,
    ):
        batches = (batch for step in steps for batch, _ in step.micro_batches)
        with learner.strategy.inference():
            statistics = batch_norm_statistics(learner.model, enumerate(batches), forward)
    return job.broadcast_object({name: value.cpu() for name, value in statistics.items()})


def _first_steps(
    stage: StageRecipe, learner: Learner, data: Dataset
) -> Generator[StepData, None, None]:
    """Yield rank 0's micro-batches on every rank, so that all ranks make the same model calls."""
    job, recipe = learner.strategy.job, stage.recipe
    if streams.is_stream(data):  # training is in the middle of reading this one
        data = datasets.open_training(copy.copy(learner.task), stage.data)[0]
    source = StepSource(
        task=learner.task,
        data=data,
        accumulation=recipe.train.accumulation,
        position=(recipe.seed, stage.index),
        rank=0,
        world_size=job.world_size,
    )
    if streams.is_stream(data):
        steps = range(STATISTICS_STEPS)
        return source.streamed(stage.stream_sampler(), streams.Position(), steps, 0, job)
    sampler = stage.sampler(len(data))
    steps = range(min(STATISTICS_STEPS, sampler.steps_per_epoch))
    return source.indexed(sampler, steps, recipe.train.workers)


def read_statistics(checkpoint: Path) -> dict[str, Tensor]:
    """Return the statistics that a checkpoint holds for its averaged weights, if any."""
    path = checkpoint / folder.AVERAGED_STATISTICS
    return safetensors.torch.load_file(path) if path.exists() else {}


def keep_averages(
    optimizer: RegistryOptimizer, model: nn.Module, statistics: dict[str, Tensor]
) -> None:
    """Permanently replace the weights by their averages, if the optimizer keeps any."""
    if has_averages(optimizer):
        with optimizer.averaged(), replaced_buffers(model, statistics):
            values = copy_values(optimizer.registry)
        set_values(optimizer.registry, values)


def copy_values(registry: Registry) -> dict[str, Tensor]:
    """Return a copy of every parameter and buffer, by name."""
    registry.refresh()  # a forward pass may assign a new tensor to a buffer
    places = {info: "cpu" if info.value.is_offloaded else info.param.device for info in registry}
    return {info.name: info.full_value().to(places[info], copy=True) for info in registry}


def set_values(registry: Registry, values: dict[str, Tensor]) -> None:
    registry.refresh()
    for info in registry:
        info.set_value(values[info.name])
