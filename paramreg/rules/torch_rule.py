"""Any per-parameter ``torch.optim`` class as a rule."""

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs
import torch
from torch import Tensor

from paramreg.errors import ConfigError, suggest
from paramreg.rules import ops
from paramreg.rules.base import ADDED_FIELDS, Rule
from paramreg.rules.expression import Expr
from paramreg.rules.fields import ANY, checked_real
from paramreg.rules.hyperparameters import tidy_repr
from paramreg.schedules import is_number

_COMMON = tuple(attrs.fields_dict(Rule))


@attrs.frozen(kw_only=True, repr=False, init=False)
class TorchRule(Rule):
    """Train with ``optimizer_class(params, **kwargs)``, one parameter at a time and unfused.

    Schedules, masters, clipping and capacity work as with any rule. The class must need no closure.
    """

    optimizer_class: type
    options: tuple[tuple[str, Any], ...]

    foreign_prefix: ClassVar[str] = "torch_"  # keeps the class's own "step" apart from ours

    def __init__(self, optimizer_class: type, **kwargs: Any) -> None:
        defaults = _defaults_of(optimizer_class)
        ours = [key for key in _COMMON if not (key in ADDED_FIELDS and key in defaults)]
        common = {key: kwargs.pop(key) for key in ours if key in kwargs}
        if is_number(defaults.get("lr")):
            common.setdefault("lr", defaults["lr"])
        options = {key: value for key, value in defaults.items() if key != "lr"} | kwargs
        for key, value in options.items():
            if _is_real(defaults.get(key)):
                where = optimizer_class.__name__
                options[key] = checked_real(where, key, value, defaults[key], ANY)
            elif isinstance(value, list):
                options[key] = tuple(value)
        self.__attrs_init__(
            optimizer_class=optimizer_class, options=tuple(sorted(options.items())), **common
        )
        if self.at(0) is self:  # else the copy that `at` made has been through here
            try:
                self._optimizer_for(torch.zeros(1, 1))
            except (TypeError, ValueError) as error:
                hints = [suggest(key, defaults) for key in kwargs if key not in defaults]
                raise ConfigError(" ".join([f"{self!r}: {error}.", *hints[:1]])) from error

    def __repr__(self) -> str:
        defaults = {f.name: f.default for f in attrs.fields(Rule)}
        defaults |= _defaults_of(self.optimizer_class) | {"lr": None}
        shown = [f"{k}={tidy_repr(v)}" for k, v in self.settings().items() if v != defaults.get(k)]
        return f"TorchRule({', '.join([self.optimizer_class.__name__, *shown])})"

    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _COMMON} | dict(self.options)

    def _with_settings(self, settings: dict[str, Any]) -> Self:
        return type(self)(self.optimizer_class, **settings)

    def reals(self) -> dict[str, Any]:
        defaults = _defaults_of(self.optimizer_class)
        return super().reals() | {k: v for k, v in self.options if _is_real(defaults.get(k))}

    def state_family(self) -> type:
        return self.optimizer_class

    def example_state(self, like: Tensor) -> dict[str, Any]:
        own: dict[str, Any] = {}
        with contextlib.suppress(RuntimeError, ValueError):  # the real step reports it
            own = self.at(0)._step(torch.zeros_like(like), torch.zeros_like(like), {})
        return self.from_torch_state(own)

    def from_torch_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {self.foreign_prefix + key: value for key, value in state.items()}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        return ops.on_matrices(TorchRule._stepped, param, grad)

    def _stepped(self, state: Any, param: Tensor, grad: Tensor) -> Tensor:
        prefix, stored = self.foreign_prefix, vars(state)
        own = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        value = param.reshape(state.shape)
        # Before the first step there is only the example.
        own = self._step(value, grad.reshape(state.shape), own if state.step > 1 else {})
        stored.update(self.from_torch_state(own))
        return value.reshape(param.shape)

    def _optimizer_for(self, param: Tensor) -> torch.optim.Optimizer:
        return self.optimizer_class([param], lr=self.lr, **dict(self.options))

    def _step(self, param: Tensor, grad: Tensor, own: dict[str, Any]) -> dict[str, Any]:
        """Update ``param`` from the class's ``own`` state, and return its new state."""
        needs_sparse = issubclass(self.optimizer_class, torch.optim.SparseAdam)
        param.grad = grad.to_sparse(1) if needs_sparse else grad
        optimizer = self._optimizer_for(param)
        optimizer.state[param] = own
        optimizer.step()
        return optimizer.state[param]


def _is_real(default: Any) -> bool:
    parts = default if isinstance(default, tuple) else (default,)
    return all(map(is_number, parts)) and (default == 0 or any(type(p) is float for p in parts))


@functools.cache
def _defaults_of(optimizer_class: type) -> dict[str, Any]:
    if not (
        isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.Optimizer)
    ):
        raise ConfigError(
            f"TorchRule needs a torch.optim.Optimizer class, got {optimizer_class!r}."
        )
    closure = inspect.signature(optimizer_class.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ConfigError(
            f"{optimizer_class.__name__} needs a closure, so it cannot train one parameter at a "
            "time. Use it as an optimizer of its own."
        )
    parameters = inspect.signature(optimizer_class).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}
