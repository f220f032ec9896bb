"""Replicate the model on every rank, with DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from paramreg.errors import TrainingError
from paramreg.optim import RegistryOptimizer
from paramreg.optim.for_trainers import share_matrix_work
from paramreg.registry import ParamInfo
from paramreg.training.distributed import collectives
from paramreg.training.distributed.strategy import Anchor, Parallel


class Replicated(Parallel):
    """The ``ddp`` strategy: a full copy of the model on each rank.

    DDP is given the parameters that it can carry, rather than the model, so tasks see the model
    they built. It is made at the stage's first backward pass, when it is known what trains.
    """

    _ddp: DistributedDataParallel | None = None

    def backward(self, optimizer: RegistryOptimizer, loss: Tensor | None, last: bool) -> None:
        if self._ddp is None:
            self._ddp = self._wrap(loss)
            share_matrix_work(optimizer, dist.group.WORLD)
        try:
            # DDP reduces only in a backward pass that began with its forward.
            super().backward(optimizer, self._ddp(loss) if last else loss, last)
        except RuntimeError as error:
            for info in self._carried:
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
        self._carried: list[ParamInfo] = []
        self._others: list[ParamInfo] = []
        for info in trainable:
            dtype = info.param.dtype
            plain = dtype in (torch.float32, torch.float64) and info.param.grad_dtype == dtype
            carried = plain and not info.sparse and info.name not in sparse
            (self._carried if carried else self._others).append(info)
        # Without one unused parameter, DDP would advise users to drop find_unused_parameters.
        spare = nn.Parameter(torch.zeros((), device=self.device))
        params = nn.ParameterList([spare, *(info.param for info in self._carried)])
        return DistributedDataParallel(
            Anchor(self.device, carried=params),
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

    def release(self) -> None:
        self.close()

    def close(self) -> None:
        if self._ddp is not None:
            # Its hooks on the parameters would otherwise last until it is garbage collected.
            self._ddp._remove_autograd_hooks()
            self._ddp = None


def _sparse_tables(loss: Tensor | None) -> set[int]:
    """The ids of the parameters that ``F.embedding`` or its bags look up with ``sparse=True``."""
    waiting = [] if loss is None or loss.grad_fn is None else [loss.grad_fn]
    seen, tables = set(waiting), set()
    while waiting:
        node = waiting.pop()
        inputs = [source for source, _ in node.next_functions if source is not None]
        if getattr(node, "_saved_sparse", False) and hasattr(inputs[0], "variable"):
            tables.add(id(inputs[0].variable))
        waiting += set(inputs) - seen
        seen.update(inputs)
    return tables
