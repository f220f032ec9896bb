"""How a module comes to see full parameters where it holds shards."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


class GatheredOnRead(dict):
    """Stands in for a module's ``_parameters``, and gives full tensors for the sharded ones."""

    def __init__(self, shards: dict[str, Any], getters: dict[str, Callable[[], Tensor]]) -> None:
        super().__init__(shards)
        self._getters = getters

    @torch._disable_dynamo
    def __getitem__(self, name: str) -> Any:
        return self._getters[name]() if name in self._getters else super().__getitem__(name)

    def items(self) -> Any:
        return ((name, self[name]) for name in self)


@contextlib.contextmanager
def gathered_on_call(unit: nn.Module) -> Iterator[None]:
    """Read all of a unit's parameters before each call, so that it compiles as one graph."""
    outer: list[list[tuple[nn.Module, Any]]] = []

    @torch._disable_dynamo
    def enter(*_: object) -> None:
        lazy = [m for m in unit.modules() if isinstance(m._parameters, GatheredOnRead)]
        outer.append([(module, module._parameters) for module in lazy])
        for module in lazy:
            module._parameters = dict(module._parameters.items())

    @torch._disable_dynamo
    def leave(*_: object) -> None:
        for module, parameters in outer.pop():
            module._parameters = parameters

    with (
        unit.register_forward_pre_hook(enter, prepend=True),
        unit.register_forward_hook(leave, always_call=True),
    ):
        yield
