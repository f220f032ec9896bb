"""muP's coordinate check: how much a few steps change the output of each layer."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paramreg.errors import ConfigError, DataError
from paramreg.registry import Registry
from paramreg.training.distributed import ranks
from paramreg.training.distributed.job import Job
from paramreg.training.inputs import datasets, streams
from paramreg.training.loop import hooks
from paramreg.training.loop.randomness import seed_all
from paramreg.training.models import building
from paramreg.training.models.warm_start import show_sources_to_task
from paramreg.training.recipe import Recipe, stages_of

_MAX_ELEMENTS = 1 << 16  # of each output


class LayerOutputs(TorchFunctionMode):
    """Records the result of each operation that combines a parameter with other tensors.

    Unlike hooks on modules, this also sees the layers of a ``ModelHelper``, which are functions.

    Attributes:
        outputs: A sample of each result, by the parameter's name and the operation's.
    """

    def __init__(self, registry: Registry) -> None:
        super().__init__()
        self.outputs: dict[tuple[str, str], list[Tensor]] = {}
        # The parameters and what is computed from them alone, such as a transpose, by their ids.
        self._weights = {id(i.param): (i.param, i.name) for i in registry if not i.computed}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _tensors_in([*args, *(kwargs or {}).values()])
        weights = [self._weights[id(tensor)] for tensor in given if id(tensor) in self._weights]
        outputs = [tensor for tensor in _tensors_in([result]) if tensor.is_floating_point()]
        if not (weights and outputs):
            return result
        _, name = max(weights, key=lambda pair: pair[0].ndim)  # the matrix rather than the bias
        if len(weights) == len(given):
            self._weights.update({id(tensor): (tensor, name) for tensor in outputs})
        else:
            flat = outputs[0].detach().flatten()
            sample = flat[:: (len(flat) // _MAX_ELEMENTS) | 1].to("cpu", torch.float32, copy=True)
            self.outputs.setdefault((name, func.__name__), []).append(sample)
        return result


def _tensors_in(values: list[Any]) -> list[Tensor]:
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for items in nested for item in items if isinstance(item, Tensor)]


def layer_changes(recipe: Recipe, steps: int) -> dict[str, float]:
    """Train the first stage on its first batch, and return the RMS change of each layer's output.

    The model is built, initialized and trained as the recipe says, in one process.
    """
    if ranks.world_size() > 1:
        raise ConfigError("A coordinate check runs in one process. Start it without torchrun.")
    stage, job = stages_of(recipe)[0], Job(ranks.choose_device(recipe.train.device))
    task, precision = stage.task(recipe.task), recipe.precision
    show_sources_to_task(recipe.warm_start, task)
    seed_all("open", recipe.seed)
    data = datasets.open_data(task, stage.data).train
    with streams.rewinding(data):
        strategy, _ = building.first_strategy(
            stage, task, data, job, lambda event: None, resuming=False
        )
    model, registry = strategy.model.train(), strategy.registry
    optimizer = stage.make_optimizer(registry, 0, stage.steps(lambda: streams.size_of(data)))
    size = max(1, stage.batch_size // recipe.train.accumulation)
    batches = attrs.evolve(stage.batches(task, data, job.device), batch_size=size, workers=0)
    with contextlib.closing(batches.counted()) as first:
        batch, _ = next(first, (None, 0))

    def mean_loss() -> Tensor:
        seed_all("coordinate check", recipe.seed, device=job.device)  # the same dropout each time
        with hooks.autocast(precision, job.device):
            total, terms, _ = hooks.summed_loss(task, task.loss, model, batch, precision)
        if not (terms and total.requires_grad):
            raise DataError("The loss of the first batch depends on no trainable parameter.")
        return total / terms

    with LayerOutputs(registry) as before:
        mean_loss()
    for _ in range(steps):
        optimizer.backward(mean_loss())
        optimizer.step()
        optimizer.zero_grad()
    with LayerOutputs(registry) as after:
        mean_loss()
    return _changes(before.outputs, after.outputs)


def _changes(
    before: dict[tuple[str, str], list[Tensor]], after: dict[tuple[str, str], list[Tensor]]
) -> dict[str, float]:
    changes: dict[str, float] = {}
    for (name, operation), olds in before.items():
        # The inputs of an expert depend on the routing, so its outputs may not be comparable.
        pairs = zip(olds, after.get((name, operation), ()), strict=False)
        differences = [(new - old).double() for old, new in pairs if new.shape == old.shape]
        if count := sum(map(len, differences)):
            layer = name.removesuffix(".weight")
            layer = f"{layer} ({operation})" if layer in changes else layer  # a tied weight
            changes[layer] = math.sqrt(sum(float(d.square().sum()) for d in differences) / count)
    return changes
