"""Replicate the model on every rank, with DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from paramreg import torch_private
from paramreg.errors import TrainingError
from paramreg.optim import RegistryOptimizer
from paramreg.optim.for_trainers import share_matrix_work
from paramreg.registry import ParamInfo
from paramreg.training.distributed import collectives
from paramreg.training.distributed.strategy import Anchor, Parallel


class Replicated(Parallel):
    """The ``ddp`` strategy: a full copy of the model on each rank.

    DDP wraps a list of the parameters that it can reduce, not the model, so that tasks see the
    model they built. The wrapper is created at the stage's first backward pass, when it is known
    which parameters train. ``end_step`` reduces the half-precision and sparse gradients.
    """

    _ddp: DistributedDataParallel | None = None

    def backward(self, optimizer: RegistryOptimizer, loss: Tensor | None, last: bool) -> None:
        if self._ddp is None:
            self._ddp = self._wrap(loss)
            share_matrix_work(optimizer, dist.group.WORLD, with_state=True)
        try:
            # DDP reduces gradients only if the loss has passed through its forward.
            super().backward(optimizer, self._ddp(loss) if last else loss, last)
        except RuntimeError as error:
            for info in self._in_ddp:
                if info.param.grad is not None and info.param.grad.is_sparse:
                    raise TrainingError(
                        f"{info.name!r} got a sparse gradient, but not in the stage's first "
                        "batch. Declare it with brew.embedding or nn.Embedding, with sparse=True."
                    ) from error
            raise

    def _wrap(self, loss: Tensor | None) -> DistributedDataParallel:
        trainable = [info for info in self.registry if info.trainable]
        tables = _sparse_tables(loss)
        found = self.job.gather_objects(
            {info.name for info in trainable if id(info.param) in tables}
        )
        sparse = set().union(*found)
        self._in_ddp: list[ParamInfo] = []
        self._others: list[ParamInfo] = []
        for info in trainable:
            dtype = info.param.dtype
            plain = dtype in (torch.float32, torch.float64) and info.param.grad_dtype == dtype
            in_ddp = plain and not info.sparse and info.name not in sparse
            (self._in_ddp if in_ddp else self._others).append(info)
        # If every parameter were used, DDP would warn users to drop find_unused_parameters.
        spare = nn.Parameter(torch.zeros((), device=self.device))
        params = nn.ParameterList([spare, *(info.param for info in self._in_ddp)])
        return DistributedDataParallel(
            Anchor(self.device, params=params),
            init_sync=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )

    def end_step(self, numbers: list[float]) -> list[list[float]]:
        gathered = self.job.gather_numbers(
            [*numbers, *map(collectives.gradient_layout, self._others)]
        )
        layouts = zip(*(map(int, row[len(numbers) :]) for row in gathered), strict=True)
        collectives.average_gradients(self._others, list(layouts))
        self._sync_computed()
        return [row[: len(numbers)] for row in gathered]

    def unwrap(self) -> None:
        self.close()

    def close(self) -> None:
        if self._ddp is not None:
            # Its hooks on the parameters would otherwise last until it is garbage collected.
            torch_private.remove_ddp_hooks(self._ddp)
            self._ddp = None


def _sparse_tables(loss: Tensor | None) -> set[int]:
    """Return the ids of the tables that the loss has looked up with ``sparse=True``."""
    waiting = [] if loss is None or loss.grad_fn is None else [loss.grad_fn]
    seen, tables = set(waiting), set()
    while waiting:
        node = waiting.pop()
        inputs = [source for source, _ in node.next_functions if source is not None]
        if torch_private.saved_argument(node, "sparse") and hasattr(inputs[0], "variable"):
            tables.add(id(inputs[0].variable))
        waiting += set(inputs) - seen
        seen.update(inputs)
    return tables
