"""Shard parameters, masters and optimizer state over the ranks, with FSDP2."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paramreg.errors import ConfigError, list_names
from paramreg.registry import Registry
from paramreg.registry.tensors import HALF_DTYPES, full_tensor
from paramreg.training.distributed import ranks
from paramreg.training.distributed.strategy import Anchor, Parallel


def check_shardable(registry: Registry) -> None:
    """Refuse, by name, what FSDP2 cannot shard."""
    learnt = [info for info in registry if not info.computed]
    refused = {
        "sparse gradients": [i.name for i in learnt if i.sparse],
        "no dimensions": [i.name for i in learnt if i.param.ndim == 0],
        "a layout that is not contiguous": [i.name for i in learnt if not i.param.is_contiguous()],
    }
    reasons = [f"{list_names(names)} ({why})" for why, names in refused.items() if names]
    if reasons:
        raise ConfigError(
            f"train.strategy 'fsdp' cannot shard {'; '.join(reasons)}. Use 'ddp'.",
            key="train.strategy",
        )


class Sharded(Parallel):
    """Between steps, each rank holds a slice of every parameter.

    The model is gathered once a step, and its gradients are reduced and scattered once. In
    between it is an ordinary module, so a task may call any part of it, and the ranks need not
    use the same parameters or have the same number of micro-batches.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh  # slow imports
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__(model, device)
        self._units: list[Any] = []
        self._own_hooks = [
            (hooks, set(hooks))
            for module in model.modules()
            for hooks in (module._state_dict_pre_hooks, module._load_state_dict_pre_hooks)
        ]
        mesh = init_device_mesh(device.type, (ranks.world_size(),))
        # An FSDP2 unit holds one dtype.
        for dtype in dict.fromkeys(param.dtype for param in model.parameters()):
            unit = Anchor(device, model=model)
            others = {unit.zero, *(param for param in model.parameters() if param.dtype != dtype)}
            reduce_dtype = torch.float32 if dtype in HALF_DTYPES else None
            policy = MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
            fully_shard(
                unit,
                mesh=mesh,
                ignored_params=others,
                mp_policy=policy,
                reshard_after_forward=False,
            )
            self._units.append(unit)
        self.registry.refresh()

    def begin_step(self) -> None:
        for unit in self._units:
            unit.unshard()
        # On first use, FSDP2 makes ``state_dict`` reshard, which would outlast ``release``.
        while self._own_hooks:
            hooks, own = self._own_hooks.pop()
            for key in hooks.keys() - own:
                del hooks[key]
        self._gathered = list(self.model.parameters())
        for param in self._gathered:
            if param.dtype in HALF_DTYPES and param.grad_dtype != torch.float32:
                param.grad_dtype = torch.float32

    def end_step(self, numbers: list[float]) -> list[list[float]]:
        grads = [param.grad for param in self._gathered]
        if sparse := [n for n, grad in enumerate(grads) if grad is not None and grad.is_sparse]:
            name = list(dict(self.model.named_parameters()))[sparse[0]]
            raise ConfigError(
                f"train.strategy 'fsdp' cannot shard {name!r} (sparse gradients). Use 'ddp'.",
                key="train.strategy",
            )
        gathered = ranks.gather_numbers([*numbers, *(grad is not None for grad in grads)])
        users = zip(*(row[len(numbers) :] for row in gathered), strict=True)
        for param, used in zip(self._gathered, users, strict=True):
            if param.grad is None and any(used):
                param.grad = torch.zeros_like(param, dtype=param.grad_dtype)
        for unit in self._units:
            unit(None).backward()  # at its end, FSDP2 scatters whatever gradients it finds
        self.registry.refresh()  # a task may have asked it while the model was gathered
        self._sync_computed()
        return [row[: len(numbers)] for row in gathered]

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        self.begin_step()
        try:
            yield
        finally:
            for unit in self._units:
                unit.reshard()
            self.registry.refresh()

    def release(self) -> None:
        for info in self.registry:
            if info.master is not None:
                info.master = full_tensor(info.full_value())
        self.begin_step()  # the gathered parameters stay in the model
        self._units.clear()
        self.registry.refresh()
