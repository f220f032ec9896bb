"""Recompute batch norm statistics for other weights than those being trained, such as averages."""

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from paramreg.errors import ConfigError

# Each function's argument that says whether it updates its running statistics.
_UPDATE_FLAGS = {F.batch_norm: "training", F.instance_norm: "use_input_stats"}


@contextlib.contextmanager
def recomputed_batch_norm(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object] | None = None
) -> Iterator[None]:
    """In this block, the model's batch norm statistics are those of its current weights.

    Running statistics belong to the weights that were trained, so averaged weights need their
    own. The trained statistics are restored when the block ends::

        with optimizer.averaged(), pr.recomputed_batch_norm(model, loader):
            evaluate(model)

    Args:
        model: If it is in training mode, norms that were put in eval mode keep their statistics.
        batches: Training data. A few dozen batches are usually enough.
        forward: Runs the model on one batch. The default calls the model with the batch, or with
            the first item of a list or tuple, as ``torch.optim.swa_utils.update_bn`` does.
    """

    def call_model(batch: Any) -> object:
        return model(batch[0] if isinstance(batch, list | tuple) else batch)

    with replaced_buffers(model, batch_norm_statistics(model, batches, forward or call_model)):
        yield


def has_batch_norm(model: nn.Module) -> bool:
    return any(name.endswith("running_mean") for name, _ in model.named_buffers())


@torch.no_grad()
def batch_norm_statistics(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object]
) -> dict[str, Tensor]:
    """Return each norm's statistics over the batches, by buffer name. The model is unchanged."""
    modes = {module: module.training for module in model.modules()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced_buffers(model, dict(model.named_buffers())))
        for module, training in modes.items():
            stack.callback(setattr, module, "training", training)
        if not model.training:
            model.train()
        averaging = stack.enter_context(_CumulativeAverage())
        for module in modes:
            # With several ranks, SyncBatchNorm does not call F.batch_norm.
            if isinstance(module, nn.SyncBatchNorm) and module.training:
                stack.callback(setattr, module, "momentum", module.momentum)
                module.momentum = None
                module.reset_running_stats()
                averaging.updated |= {id(module.running_mean), id(module.running_var)}
        count = 0
        for batch in batches:
            forward(batch)
            count += 1
        if not count:
            raise ConfigError("Batch norm statistics need at least one batch, and there was none.")
        buffers = model.named_buffers()
        return {name: value.clone() for name, value in buffers if id(value) in averaging.updated}


@contextlib.contextmanager
def replaced_buffers(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Write ``values`` into the buffers of those names, and restore the buffers afterwards."""
    buffers = {name: model.get_buffer(name) for name in values}
    originals = {name: buffer.detach().clone() for name, buffer in buffers.items()}
    try:
        with torch.no_grad():
            for name, buffer in buffers.items():
                buffer.copy_(values[name])
        yield
    finally:
        with torch.no_grad():
            for name, buffer in buffers.items():
                buffer.copy_(originals[name])
                if model.get_buffer(name) is not buffer:  # the forward pass assigned a new tensor
                    owner, _, attribute = name.rpartition(".")
                    setattr(model.get_submodule(owner), attribute, buffer)


class _CumulativeAverage(TorchFunctionMode):
    """Sets the momentum of each norm call, so that running statistics become a plain mean.

    Working on calls instead of modules covers ``brew.batch_norm`` and other functional code.
    """

    def __init__(self) -> None:
        super().__init__()
        self.updated: set[int] = set()  # the ids of the statistics
        self._elements: collections.Counter[int] = collections.Counter()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is not F.batch_norm and func is not F.instance_norm:
            return func(*args, **(kwargs or {}))
        call = inspect.signature(func).bind(*args, **(kwargs or {}))
        call.apply_defaults()
        arguments = call.arguments
        mean, elements = arguments["running_mean"], arguments["input"].numel()
        if (
            arguments[_UPDATE_FLAGS[func]]
            and mean is not None
            and elements
            and arguments["momentum"]
        ):
            self._elements[id(mean)] += elements
            arguments["momentum"] = elements / self._elements[id(mean)]
            self.updated |= {id(mean), id(arguments["running_var"])}
        return func(**arguments)
