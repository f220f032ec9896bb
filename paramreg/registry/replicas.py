"""Keeping replicas equal under a user's own ``DistributedDataParallel``.

DDP broadcasts the half parameters, but each rank would keep the low bits of its own masters, so
those are broadcast too. And DDP never reduces the gradient of a parameter that was frozen when it
wrapped the model, so releasing one is refused.
"""

import functools
import typing
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paramreg.errors import RegistryError, list_names
from paramreg.registry.attachment import attached
from paramreg.registry.info import ParamInfo
from paramreg.registry.records import Records


def watch_for_ddp(records: Records) -> None:
    """Arrange to notice DDP in the module's forward, if there are ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    hooks = records.module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Watch)]:
        del hooks[key]
    has_masters = any(map(_ddp_can_carry, records.by_tensor.values()))
    records.module.register_forward_pre_hook(_Watch(has_masters))


def _ddp_can_carry(info: ParamInfo) -> bool:
    return info.value.has_master and info.param.grad_dtype == info.param.dtype


class _Watch:
    """A forward pre-hook, which looks at each DDP wrapper once."""

    def __init__(self, has_masters: bool) -> None:
        self._must_broadcast = has_masters
        self._seen: weakref.ref[Any] | None = None
        self._unreduced: list[ParamInfo] = []

    def __call__(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() and not self._must_broadcast:
            return
        ddp, registry = DistributedDataParallel._get_active_ddp_module(), attached(module)
        if ddp is None or registry is None:
            return
        if self._seen is None or self._seen() is not ddp:
            self._meet(ddp, list(registry))
        if released := [info.name for info in self._unreduced if info.trainable]:
            raise RegistryError(
                f"{list_names(released)} were frozen when DistributedDataParallel wrapped the "
                "model, so their gradients are not reduced and the ranks would drift apart. Wrap "
                "the model again after unfreezing."
            )

    def _meet(self, ddp: Any, infos: list[ParamInfo]) -> None:
        replicated = set(map(id, ddp._module_parameters))
        infos = [info for info in infos if id(info.param) in replicated]
        buckets = ddp.reducer._get_zeros_like_grad_buckets() if hasattr(ddp, "reducer") else None
        reduced = {id(param) for bucket in buckets or () for param in bucket.parameters()}
        self._unreduced = [info for info in infos if buckets and id(info.param) not in reduced]
        for info in filter(_ddp_can_carry, infos if self._must_broadcast else ()):
            for master in info.value.tensors()[1:]:
                # As bytes, since gloo has no int16.
                sent = master.contiguous().view(-1).view(torch.uint8)
                dist.broadcast(sent, group=ddp.process_group, group_src=0)
                master.copy_(sent.view(master.dtype).view(master.shape))
        self._seen, self._must_broadcast = weakref.ref(ddp), False

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Watch":
        return _Watch(self._must_broadcast)

    def __reduce__(self) -> tuple[Any, ...]:
        """A hook that changes nothing, and that needs no paramreg to be unpickled."""
        return functools.partial, (typing.cast,)
