"""The interface between the training loop and the ways to spread a model over ranks."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paramreg.optim import RegistryOptimizer
from paramreg.registry import Registry
from paramreg.training.distributed import collectives
from paramreg.training.distributed.job import Job


class Strategy:
    """Training in one process, and the base of the other strategies.

    A step calls ``begin_step``, then ``backward`` for each micro-batch, then ``end_step``. After
    that, each gradient is the mean of the ranks' gradients, or None if no rank had one.
    """

    mesh: Any = None  # the device mesh, if the model is sharded
    # Whether every rank must run the same number of forward and backward passes. A rank with too
    # few batches then repeats one, and its result is discarded.
    needs_equal_batches = False

    def __init__(self, model: nn.Module, job: Job) -> None:
        self.model, self.job, self.device = model, job, job.device
        self.registry = Registry.from_module(model)

    def wrap_loss(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function to call in place of ``loss(model, batch)`` during training."""
        return loss

    def begin_step(self) -> None:
        """Make the model ready to run."""

    def backward(self, optimizer: RegistryOptimizer, loss: Tensor | None, last: bool) -> None:
        """Accumulate gradients. ``loss`` is None on a rank that has nothing to learn from."""
        if loss is not None:
            optimizer.backward(loss)

    def end_step(self, numbers: list[float]) -> list[list[float]]:
        """Finish reducing the gradients, and return every rank's ``numbers``."""
        return [numbers]

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """Return a context in which the model can run without gradients."""
        yield

    def unwrap(self) -> None:
        """Turn the model back into an ordinary module. Every rank calls this."""

    def finish(self, weights: Path | None) -> None:
        """Unwrap the model at the end of a run. ``weights`` is the file with its final values."""
        self.unwrap()

    def close(self) -> None:
        """Remove hooks, without communication. This is called after an error too."""


class Parallel(Strategy):
    """The base for several ranks. They start from rank 0's values, and keep their buffers equal."""

    def __init__(self, model: nn.Module, job: Job) -> None:
        super().__init__(model, job)
        self.registry.refresh()
        replicated = [info for info in self.registry if not info.param.is_meta]
        collectives.broadcast(tensor for info in replicated for tensor in info.value.tensors())
        self._computed = [info for info in self.registry if info.computed]

    def _sync_computed(self) -> None:
        if self._computed:
            self.registry.refresh()  # a forward pass may assign a new tensor to a buffer
            collectives.sync_computed(self._computed)


class Anchor(nn.Module):
    """Adds zero times a parameter to the loss, so that a rank with no loss can run backward."""

    def __init__(self, device: torch.device, **children: nn.Module) -> None:
        super().__init__()
        self.zero = nn.Parameter(torch.zeros((), device=device))
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, loss: Tensor | None) -> Tensor:
        return self.zero * 0 if loss is None else loss + self.zero * 0
