"""Wraps any ``torch.optim`` class that treats parameters independently as a rule."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

import attrs
import torch
from torch import Tensor

from paramreg.errors import ConfigError, suggest
from paramreg.rules import ops
from paramreg.rules.base import ADDED_FIELDS, Rule
from paramreg.rules.expression import Expr
from paramreg.rules.fields import ANY, checked_real
from paramreg.rules.hyperparameters import as_tuples, tidy_repr
from paramreg.schedules import is_number

_COMMON = tuple(attrs.fields_dict(Rule))
_OWN_LR = "own_lr"  # this key in `options` means that the class is passed lr=None
_ADAM_LIKE = ("Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SparseAdam")
_SCALES_LIKE = {"SGD": "sgd", "Muon": "muon"} | dict.fromkeys(_ADAM_LIKE, "adam")
_SMALL_EXAMPLES: dict[tuple[Any, ...], dict[str, Any]] = {}


@attrs.frozen(kw_only=True, repr=False, init=False)
class TorchRule(Rule):
    """Train with ``optimizer_class(params, **kwargs)``, one parameter at a time and unfused.

    Schedules, masters, clipping and capacity masks work as with any rule. The class must not need a
    closure. With ``lr=None`` the class chooses its own learning rate, and the rule's ``lr`` is then
    a factor on the step.
    """

    optimizer_class: type
    options: tuple[tuple[str, Any], ...]

    foreign_prefix: ClassVar[str] = "torch_"  # so that its "step" key does not clash with ours

    def __init__(self, optimizer_class: type, **kwargs: Any) -> None:
        defaults = _defaults_of(optimizer_class)
        ours = [key for key in _COMMON if not (key in ADDED_FIELDS and key in defaults)]
        common = {key: kwargs.pop(key) for key in ours if key in kwargs}
        if common.get("lr", defaults.get("lr", 0)) is None:
            common["lr"], kwargs[_OWN_LR] = 1.0, True
        elif is_number(defaults.get("lr")):
            common.setdefault("lr", defaults["lr"])
        options = {key: value for key, value in defaults.items() if key != "lr"} | kwargs
        options = {key: as_tuples(value) for key, value in options.items()}
        for key, value in options.items():
            if _is_float_option(defaults.get(key)):
                where = optimizer_class.__name__
                options[key] = checked_real(where, key, value, defaults[key], ANY)
        self.__attrs_init__(
            optimizer_class=optimizer_class, options=tuple(sorted(options.items())), **common
        )
        if self.at(0) is self:  # with schedules, the copy made by `at` has just been validated
            try:
                self._optimizer_for(torch.zeros(1, 1))
            except (TypeError, ValueError) as error:
                hints = [
                    suggest(key, defaults) for key in kwargs if key not in (*defaults, _OWN_LR)
                ]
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
        return super().reals() | {
            k: v for k, v in self.options if _is_float_option(defaults.get(k))
        }

    @property
    def scales_like(self) -> str | None:  # type: ignore[override]
        kind = self.optimizer_class
        known = (_SCALES_LIKE.get(base.__name__) for base in kind.__mro__)
        return getattr(kind, "scales_like", None) or next(filter(None, known), None)

    def state_family(self) -> type:
        return self.optimizer_class

    def example_state(self, like: Tensor) -> dict[str, Any]:
        return self.from_torch_state(self.at(0)._example(like))

    def _example(self, like: Tensor) -> dict[str, Any]:
        """Return the wrapped optimizer's state after one step with a zero gradient."""
        with contextlib.suppress(RuntimeError, ValueError):  # the actual step will raise it
            return self._step(torch.zeros_like(like), torch.zeros_like(like), {})
        return {}

    def from_torch_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {self.foreign_prefix + key: value for key, value in state.items()}

    @staticmethod
    def update(param: Expr, grad: Expr, state: Any, hyper: Any) -> Expr:
        return ops.on_matrices(TorchRule._matrix_stage, param, grad)

    def _matrix_stage(self, state: Any, param: Tensor, grad: Tensor) -> Tensor:
        prefix, stored = self.foreign_prefix, vars(state)
        own = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        value = param.reshape(state.shape)
        # Any state that exists before the first step is the placeholder from `example_state`.
        own = self._adapt_state(own, value) if state.step > 1 else {}
        before = value.clone() if _OWN_LR in dict(self.options) and self.lr != 1 else None
        stored.update(self.from_torch_state(self._step(value, grad.reshape(state.shape), own)))
        if before is not None:
            value = before + (value - before) * cast(float, self.lr)
        return value.reshape(param.shape)

    def _adapt_state(self, own: dict[str, Any], param: Tensor) -> dict[str, Any]:
        """Adapt the wrapped optimizer's state after its options or the dtype have changed."""
        switches = tuple(k for k, v in self.options if not isinstance(v, Tensor) and v)
        key = self.optimizer_class, switches, param.dtype, param.ndim
        if key not in _SMALL_EXAMPLES:
            _SMALL_EXAMPLES[key] = self._example(param.new_zeros((2,) * param.ndim))
        example = _SMALL_EXAMPLES[key]
        # State is normally cast along with its parameter, but 0-d state is taken for a step count.
        for name in own.keys() & example.keys() if not param.ndim else ():
            if isinstance(own[name], Tensor) and isinstance(example[name], Tensor):
                own[name] = own[name].to(example[name].dtype)
        if own and example.keys() - own.keys():
            try:  # some optimizers create missing state, and others raise KeyError
                self._step(param.clone(), torch.zeros_like(param), copy.deepcopy(own))
            except KeyError:
                return self._example(param) | own
        return own

    def _optimizer_for(self, param: Tensor) -> torch.optim.Optimizer:
        options = dict(self.options)
        lr = None if options.pop(_OWN_LR, False) else self.lr
        return self.optimizer_class([param], lr=lr, **options)

    def _step(self, param: Tensor, grad: Tensor, own: dict[str, Any]) -> dict[str, Any]:
        """Update ``param`` in place from the wrapped optimizer's state, and return that state."""
        needs_sparse = issubclass(self.optimizer_class, torch.optim.SparseAdam)
        param.grad = grad.to_sparse(1) if needs_sparse else grad
        optimizer = self._optimizer_for(param)
        optimizer.state[param] = own
        optimizer.step()
        return optimizer.state[param]


def _is_float_option(default: Any) -> bool:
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
            "time. Use it directly, without RegistryOptimizer."
        )
    parameters = inspect.signature(optimizer_class).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}
