"""A parameter's full-precision value: the parameter together with its master weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paramreg.formats import HALF_DTYPES, MASTER_FORMATS, MasterFormat, saved_master
from paramreg.formats import MASTER_KEYS as MASTER_KEYS
from paramreg.kernels import convert
from paramreg.registry.tensors import (
    can_offload,
    copy_full,
    empty_on_host,
    is_sharded,
    laid_out_alike,
    like_shards,
    local,
    local_part,
    set_grad_dtype,
)


class FullValue:
    """A parameter and, if it is in half precision, the master that holds the rest of its bits.

    Attributes:
        param: The tensor that the model computes with.
        format: The name that a rule's ``master`` gives it, or None if no master is needed yet.
        stored: The master's tensor: float32 values, the extra bits, or None.
        offload: Whether the master belongs in host memory while the parameter is on a device.
    """

    offload = False

    def __init__(self, param: Tensor) -> None:
        self.param = param
        self.format: str | None = None
        self.stored: Tensor | None = None
        self._half = param.dtype  # the dtype that the extra bits extend

    @property
    def _format(self) -> MasterFormat:
        assert self.format is not None
        return MASTER_FORMATS[self.format]

    @property
    def has_master(self) -> bool:
        return self.stored is not None and self.param.dtype in HALF_DTYPES

    @property
    def is_offloaded(self) -> bool:
        return self.offload and can_offload(self.param)

    @property
    def master_bytes(self) -> int:
        return 0 if self.stored is None else self.stored.numel() * self.stored.element_size()

    def tensors(self) -> list[Tensor]:
        """Return the stored tensors that make up the value, to be copied or sent as they are."""
        self.reconcile()
        return [self.param.detach(), *([] if self.stored is None else [self.stored])]

    @torch.no_grad()
    def read(self) -> Tensor:
        """Return the value on the parameter's device, in float32 if there is a master.

        Do not write to the result.
        """
        if self.has_master:
            self.reconcile()
        if self.stored is None or not self.has_master:
            return self.param.detach()
        return self._decoded(self._format, self.stored)

    def _decoded(self, master: MasterFormat, stored: Tensor) -> Tensor:
        param = self.param.detach()
        if master.holds_value:
            return stored.to(param.device)
        value = convert.read_master(master, local(param), local(stored).to(param.device))
        return like_shards(param, value)

    @torch.no_grad()
    def write(self, value: Tensor) -> None:
        """Set the value from a full tensor, or from one that is sharded like the parameter."""
        param = self.param.detach()
        if self.has_master:
            self.follow_param(keep_bits=False)
        if self.stored is None or not self.has_master:
            copy_full(param, value)
        elif self._format.holds_value:
            copy_full(self.stored, value)
            copy_full(param, self.stored)
        else:
            part = local_part(value, param).to(param.device).expand_as(local(param))
            extra_bits = local(self.stored).to(param.device)
            convert.write_master(self._format, local(param), extra_bits, part)
            local(self.stored).copy_(extra_bits)

    @torch.no_grad()
    def reconcile(self) -> None:
        """Update the master where other code has written to the parameter.

        Such an element no longer equals its rounded master. A master of extra bits needs no update,
        because it changes any value by at most half a unit in the last place.
        """
        if self.has_master:
            self.follow_param()
        if self.stored is not None and self._format.holds_value and not self.param.is_meta:
            master = local(self.stored)
            param = local(self.param.detach()).to(master.device)
            stale = param != master.to(param.dtype)
            if stale.any():
                torch.where(stale, param.to(master.dtype), master, out=master)

    @torch.no_grad()
    def follow_param(self, keep_bits: bool = True) -> None:
        """Convert the master to suit the parameter's dtype, device, sharding and strides."""
        param, old = self.param.detach(), self.stored
        if self.format is None:
            return
        if param.dtype not in HALF_DTYPES:
            if self.param.grad_dtype != param.dtype:
                set_grad_dtype(self.param, param.dtype)
            self.drop_master()
        elif old is None:
            return
        elif old.shape != param.shape or (
            not self._format.holds_value and param.dtype != self._half
        ):
            self.drop_master()
        elif not laid_out_alike(old, empty_on_host(param) if self.is_offloaded else param):
            self.stored = self._new_master()
            if self.stored is not None and keep_bits and not (old.is_meta or param.is_meta):
                copy_full(self.stored, old)

    def _new_master(self) -> Tensor | None:
        param = self.param.detach()
        if self.is_offloaded:
            copy_full(on_host := empty_on_host(param), param)
            param = on_host
        return self._format.new_tensor(param)

    def bind(self, param: Tensor) -> None:
        """Point this at the tensor that has replaced the parameter in the model."""
        old, self.param = self.param, param
        if self.format is None or param is old:
            return
        if param.shape != old.shape:
            self.drop_master()
        elif param.dtype == old.dtype and param.grad is None and not is_sharded(param):
            param.grad_dtype = old.grad_dtype
        if param.is_meta and self.has_master:
            self.follow_param()

    def drop_master(self) -> None:
        self.format = self.stored = None

    @torch.no_grad()
    def convert(self, master: str) -> None:
        """Store a half parameter's master in this format from now on."""
        if master == self.format:
            return
        value = self.read() if self.has_master else None
        self.format, self._half, self.stored = master, self.param.dtype, None
        self.stored = self._new_master()
        if self.stored is not None and value is not None:
            self.write(value)

    def adopt(self, value: Tensor | None) -> None:
        """Make ``value``, which rounds to the parameter, its float32 master. None drops it."""
        self.format, self.stored = None if value is None else "float32", value

    @torch.no_grad()
    def cast(self, dtype: torch.dtype, master: str = "float32") -> None:
        """Change the parameter's dtype, keeping the lost precision in a master of this format."""
        is_half = self.param.dtype in HALF_DTYPES and not self.has_master
        if is_half and (dtype == self.param.dtype or not self.param.requires_grad):
            self.param.data = self.param.data.to(dtype)
            return
        value = self.read().float()
        self.param.data = value.to(dtype)
        self.adopt(value if dtype in HALF_DTYPES else None)
        if dtype in HALF_DTYPES:
            self.convert(master)
            self.follow_param()

    def saved(self) -> dict[str, Tensor]:
        """Return the stored master under its key in ``optimizer.state``."""
        if self.stored is None:
            return {}
        return {str(self._format.key): self.stored}

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Any]) -> None:
        """Load the master from what ``saved`` returned, in any format, if it is there.

        The parameter itself is not changed, since the model's weights may be loaded before or
        after.
        """
        found, param = saved_master(saved), self.param.detach()
        if found is None or param.dtype not in HALF_DTYPES or found[1] is self.stored:
            return
        saved_format, source = found
        if self.format is None:
            self.convert(saved_format.name)
        if self.stored is None:
            return
        part = local_part(source, param)
        if saved_format is self._format:
            local(self.stored).copy_(part)
            return
        value = local(self._decoded(saved_format, like_shards(param, part.to(param.device))))
        unchanged = local(param).clone()
        self.write(like_shards(param, value))
        if saved_format.holds_value:
            is_master = value.to(param.dtype) == unchanged
            local(param).copy_(torch.where(is_master, local(param), unchanged))

    def misfit(self, saved: Mapping[str, Any]) -> str | None:
        """Return the reason why ``restore`` could not load this, or None."""
        for key in saved.keys() & MASTER_KEYS:
            found, shape = getattr(saved[key], "shape", saved[key]), tuple(self.param.shape)
            if found != shape:
                return f"needs a {key} of shape {shape}, not {_plain(found)}"
            master, dtype = saved_master({key: saved[key]}), self.param.dtype
            if master is None or (dtype in HALF_DTYPES and dtype not in master[0].param_dtypes):
                return f"is {dtype}, which a {key} of {saved[key].dtype} does not continue"
        return None


def _plain(shape: Any) -> Any:
    return tuple(shape) if isinstance(shape, torch.Size) else shape
