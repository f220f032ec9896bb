"""What the two forms of the ``fsdp`` strategy have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paramreg import torch_private
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.tensors import HALF_DTYPES, full_tensor, local
from paramreg.shards import from_rows
from paramreg.training.distributed.job import Job
from paramreg.training.distributed.strategy import Parallel
from paramreg.weights.sources import WeightSource

# At the end of a run, a larger model is mapped from its weight file instead of being gathered.
GATHERED_AT_END_BYTES = 1 << 26


class Sharded(Parallel):
    """Each rank holds some rows of every parameter, gradient and state.

    Between steps, the model's parameters are DTensors. Scalar parameters are replicated.
    A subclass decides when the full parameters are gathered.

    Args:
        model: Its parameters are on the meta device, except for the scalars.
        mesh: Its last dimension shards. If there is one before that, it replicates.
    """

    def __init__(self, model: nn.Module, job: Job, mesh: Any) -> None:
        super().__init__(model, job)
        self.mesh = mesh
        self._scalars = [i for i in self.registry if not i.computed and not i.param.ndim]
        # On a GPU, an RNN moves its weights into a new buffer whenever it sees new ones. They
        # would then no longer be the memory that FSDP2 gathers into, and would stop changing.
        self._rnns = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        for rnn in self._rnns:
            vars(rnn)["flatten_parameters"] = lambda: None

    def _load_rows(self, shards: Mapping[ParamInfo, nn.Parameter], rows: dict[str, Tensor]) -> None:
        """Put the shards into the model, and move their values out of ``rows``."""
        replace_parameters(self.model, shards)
        for info in shards:
            awaits_value = info.declaration.awaits_value
            own = rows.pop(info.name).to(self.device)
            info.set_value(from_rows(own, len(info.param), self.mesh))
            info.unfilled = awaits_value

    def _detach(self) -> None:
        """Undo what sharding did to the modules. The parameters are about to be replaced."""
        for rnn in self._rnns:
            vars(rnn).pop("flatten_parameters", None)

    def unwrap(self) -> None:
        values = {info: full_tensor(info.full_value()) for info in shardable(self.registry)}
        self._detach()
        to_meta(self.model, list(values))
        replace_parameters(
            self.model,
            {info: _parameter(info, value.to(info.param.dtype)) for info, value in values.items()},
        )
        for info, value in values.items():
            info.set_value(value)

    def finish(self, weights: Path | None) -> None:
        """Map a large model's parameters from the file, on the CPU, instead of gathering them."""
        infos = shardable(self.registry)
        is_large = sum(info.param.nbytes for info in infos) > GATHERED_AT_END_BYTES
        self.job.barrier()  # rank 0 has written the file by the time it gets here
        if weights is None or not is_large or not all(self.job.gather_objects(weights.exists())):
            self.unwrap()
            return
        source = WeightSource(weights)
        mapped = {info: _parameter(info, source.read(info.name)) for info in infos}
        self._detach()
        for info in mapped:
            info.value.drop_master()
        replace_parameters(self.model, mapped)
        self.model.cpu()


def shardable(registry: Registry) -> list[ParamInfo]:
    """Return the records of the parameters that get sharded: all but the scalars."""
    return [info for info in registry if not info.computed and info.param.ndim]


def is_sparse_table(info: ParamInfo) -> bool:
    return info.sparse and info.param.ndim == 2


def innermost_unit(names: Sequence[str], units: Sequence[str]) -> str:
    """Return the innermost unit that contains all of these parameter names, or "" if none does."""
    around = (unit for unit in units if all(name.startswith(f"{unit}.") for name in names))
    return max(around, key=len, default="")


def replace_parameters(model: nn.Module, new: Mapping[ParamInfo, nn.Parameter]) -> None:
    """Put new tensors in place of these records' parameters, under all of their names."""
    for info, param in new.items():
        if param.dtype in HALF_DTYPES and param.dtype == info.param.dtype:
            param.grad_dtype = info.param.grad_dtype
    set_parameters(model, {id(info.param): param for info, param in new.items()})
    Registry.from_module(model)


def set_parameters(model: nn.Module, by_old_id: Mapping[int, nn.Parameter]) -> None:
    """Replace parameters in the modules, without telling the registry."""
    for module in model.modules():
        for name, old in list(torch_private.parameter_dict(module).items()):
            if id(old) in by_old_id:
                setattr(module, name, by_old_id[id(old)])


def to_meta(model: nn.Module, infos: list[ParamInfo]) -> None:
    """Move these parameters to the meta device, which frees their values and masters."""
    stubs = {i: torch.empty(i.shape, dtype=i.param.dtype, device="meta") for i in infos}
    replace_parameters(model, {info: _parameter(info, stub) for info, stub in stubs.items()})


def allocate_wide_gradient(shard: Any) -> None:
    """Give a half-precision shard a zero gradient, if its gradients are accumulated in float32.

    FSDP2 adds to a gradient that exists, but would create a new one in the parameter's dtype.
    """
    if shard.grad is None and shard.grad_dtype != shard.dtype:
        zeros = torch.zeros_like(local(shard), dtype=shard.grad_dtype)
        shard.grad = from_rows(zeros, len(shard), shard.device_mesh)


def _parameter(info: ParamInfo, value: Tensor) -> nn.Parameter:
    return nn.Parameter(value, info.param.requires_grad)
