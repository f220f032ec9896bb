"""Keeps replicas equal when the user wraps the model in ``DistributedDataParallel``.

DDP broadcasts half parameters but not their masters, so the masters are broadcast here. DDP also
never reduces the gradient of a parameter that was frozen when it wrapped the model, so unfreezing
one is an error.
"""

import functools
import typing
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paramreg import communication, torch_private
from paramreg.errors import RegistryError, list_names
from paramreg.registry.attachment import attached
from paramreg.registry.info import ParamInfo
from paramreg.registry.records import Records


def watch_for_ddp(records: Records) -> None:
    """In a distributed job, add a forward hook that detects a DDP wrapper."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    hooks = torch_private.forward_pre_hooks(records.module)
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Watch)]:
        del hooks[key]
    has_masters = any(map(_has_master_to_broadcast, records.by_tensor.values()))
    records.module.register_forward_pre_hook(_Watch(has_masters))


def _has_master_to_broadcast(info: ParamInfo) -> bool:
    return info.value.has_master and info.param.grad_dtype == info.param.dtype


class _Watch:
    """A forward pre-hook that checks each DDP wrapper the first time it runs the module."""

    def __init__(self, has_masters: bool) -> None:
        self._must_broadcast = has_masters
        self._seen: weakref.ref[Any] | None = None
        self._unreduced: list[ParamInfo] = []

    def __call__(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() and not self._must_broadcast:
            return
        ddp, registry = torch_private.running_ddp(), attached(module)
        if ddp is None or registry is None:
            return
        if self._seen is None or self._seen() is not ddp:
            self._on_new_wrapper(ddp, list(registry))
        if unfrozen := [info.name for info in self._unreduced if info.trainable]:
            raise RegistryError(
                f"{list_names(unfrozen)} were frozen when DistributedDataParallel wrapped the "
                "model, so their gradients are not reduced and the ranks would drift apart. Wrap "
                "the model again after unfreezing."
            )

    def _on_new_wrapper(self, ddp: Any, infos: list[ParamInfo]) -> None:
        replicated = set(map(id, torch_private.ddp_parameters(ddp)))
        infos = [info for info in infos if id(info.param) in replicated]
        reduced = set(map(id, torch_private.ddp_reduced_parameters(ddp)))
        self._unreduced = [info for info in infos if reduced and id(info.param) not in reduced]
        for info in filter(_has_master_to_broadcast, infos if self._must_broadcast else ()):
            for master in info.value.tensors()[1:]:
                communication.broadcast(master, ddp.process_group, 0)
        self._seen, self._must_broadcast = weakref.ref(ddp), False

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Watch":
        return _Watch(self._must_broadcast)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a hook that does nothing, so the module can be loaded without paramreg."""
        return functools.partial, (typing.cast,)
