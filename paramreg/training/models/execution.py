"""How a training pass is executed: ``train.compile`` and ``train.recompute``."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from paramreg import torch_private
from paramreg.errors import ConfigError
from paramreg.model import ModelHelper
from paramreg.registry.modules import Scope
from paramreg.training.distributed.units import find_units


def compiled(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a task's ``loss``. This covers everything it calls, and does not wrap the model."""
    fast = torch.compile(loss)

    def call(model: nn.Module, batch: Any) -> Any:
        try:
            return fast(model, batch)
        except torch_private.compiler_errors() as error:
            raise _cannot_compile(error) from error

    return call


def _cannot_compile(error: Exception) -> ConfigError:
    cause = str(error).strip().partition("\n\n")[0]
    return ConfigError(
        f"torch.compile failed: {cause} On a CPU it needs a C++ compiler. To train without it, "
        "set train.compile to false.",
        key="train.compile",
    )


@contextlib.contextmanager
def recomputing(model: nn.Module, patterns: Sequence[str]) -> Iterator[None]:
    """Apply activation checkpointing to the named modules and scopes, inside the block."""
    units = find_units(model, patterns, "train.recompute") if patterns else {}
    device = next(model.parameters()).device
    with contextlib.ExitStack() as stack:
        scopes = {unit for unit in units.values() if type(unit) is Scope}
        for helper in (module for module in model.modules() if isinstance(module, ModelHelper)):
            if names := frozenset(name for name, part in helper.named_modules() if part in scopes):
                stack.callback(setattr, helper._store, "recomputed", frozenset())
                helper._store.recomputed = names
        for name, unit in units.items():
            if unit in scopes:
                continue
            if type(unit).forward is nn.Module.forward:
                raise ConfigError(
                    f"{name!r} has no forward method to recompute. Name the modules inside it.",
                    key="train.recompute",
                )
            stack.callback(_restore_forward, unit, vars(unit).get("forward"))
            unit.forward = _recomputed(unit, device)
        yield


def _restore_forward(unit: nn.Module, own: Any) -> None:
    del unit.forward
    if own is not None:
        unit.forward = own


def _recomputed(unit: nn.Module, device: torch.device) -> Callable[..., Any]:
    forward = unit.forward
    # torch saves the random state of the devices that the positional tensors are on. Without this
    # one, a module that is called by keyword would draw another dropout mask in backward.
    on_device = torch.empty(0, device=device)
    options: dict[str, Any] = {"use_reentrant": False}
    # A compiled graph does not update buffers a second time, so only eager mode needs this.
    eager = options | {"context_fn": lambda: (contextlib.nullcontext(), PreservedBuffers(unit))}

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        chosen = options if torch.compiler.is_compiling() else eager
        return checkpoint(lambda _, *args: forward(*args, **kwargs), on_device, *args, **chosen)

    return run


class PreservedBuffers:
    """A context that discards updates to buffers, such as a batch norm's running statistics."""

    def __init__(self, unit: nn.Module) -> None:
        self._unit = unit
        self._kept: list[tuple[nn.Module, str, Tensor]] = []

    def __enter__(self) -> None:
        self._kept = [
            (module, name, buffer)
            for module in self._unit.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        for module, name, buffer in self._kept:
            torch_private.buffer_dict(module)[name] = buffer.clone()

    def __exit__(self, *error: object) -> None:
        for module, name, buffer in self._kept:
            torch_private.buffer_dict(module)[name] = buffer
