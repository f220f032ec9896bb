"""Policies, which select parameters and say how to train them. ``deciding`` applies them."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from paramreg.errors import ConfigError
from paramreg.registry.init import External, Initializer
from paramreg.registry.layer_decay import LayerDecay
from paramreg.registry.mup import MuP
from paramreg.registry.names import as_tags
from paramreg.registry.selectors import Selector
from paramreg.rules import Rule
from paramreg.rules.hyperparameters import as_tuples
from paramreg.rules.modifier import Modifier
from paramreg.schedules import is_number


def check_rule(rule: object, what: str) -> None:
    """Raise ``ConfigError`` unless this is an instance of a rule."""
    if not isinstance(rule, Rule):
        raise ConfigError(
            f"{what} must be a rule such as AdamW(lr=1e-3), got {rule!r}. "
            "For a torch.optim class, use TorchRule(optimizer_class, ...)."
        )


def _as_settings(value: Any) -> dict[str, Any]:
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise ConfigError(f"set must map hyperparameters to values, got {value!r}.")
    return {key: as_tuples(setting) for key, setting in value.items()}


def _as_factors(value: Any) -> dict[str, float]:
    is_valid = isinstance(value, Mapping) and all(
        isinstance(key, str) and is_number(factor) and 0 <= factor < math.inf
        for key, factor in value.items()
    )
    if not is_valid:
        raise ConfigError(
            f"scale must map hyperparameters to finite numbers of at least 0, got {value!r}.",
            key="scale",
        )
    return dict(value)


def _check_init(policy: object, field: object, init: Any) -> None:
    if isinstance(init, External):
        raise ConfigError("init cannot be External. Use load_weights or a warm_start.", key="init")
    if not isinstance(init, Initializer | None):
        raise ConfigError(
            f"init must be an initializer such as init.Normal(0.02), got {init!r}.", key="init"
        )


@attrs.frozen(kw_only=True, repr=False)
class Policy(Selector):
    """A selector, and what to do with the parameters that it matches.

    Args:
        optimizer: Their new rule. It discards what earlier policies have ``set``.
        set: Hyperparameters to change in each parameter's current rule.
        scale: Factors to multiply hyperparameters by, after ``set``. They apply to schedules too.
        init: Draws their initial values. ``initialize`` applies it, and an optimizer never does.
        frozen: Freeze or unfreeze them.
        add_tags: Tags for later policies to select by.
        optional: Allow the selector to match nothing.
    """

    optimizer: Rule | None = None
    set: Mapping[str, Any] | None = attrs.field(
        default=None, converter=attrs.converters.optional(_as_settings), hash=False
    )
    scale: Mapping[str, float] | None = attrs.field(
        default=None, converter=attrs.converters.optional(_as_factors), hash=False
    )
    init: Initializer | None = attrs.field(default=None, validator=_check_init, hash=False)
    frozen: bool | None = None
    add_tags: tuple[str, ...] = attrs.field(default=(), converter=as_tags)
    optional: bool = False

    def __attrs_post_init__(self) -> None:
        if self.optimizer is not None:
            check_rule(self.optimizer, "Policy: optimizer")
        if not (isinstance(self.frozen, bool | None) and isinstance(self.optional, bool)):
            raise ConfigError(f"{self!r}: frozen and optional must be true or false.")
        if "computed" in self.add_tags:
            raise ConfigError(f"{self!r}: only the model can declare 'computed'. Use frozen.")
        if not (self._effects() or self.add_tags):
            raise ConfigError(
                f"{self!r} does nothing. Give optimizer, set, scale, init, frozen or add_tags."
            )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Supply the fields that a policy unpickled from an older release lacks."""
            return None if name in ("scale", "init") else object.__getattribute__(self, name)

    def _effects(self) -> dict[str, Any]:
        effects = {"optimizer": self.optimizer, "frozen": self.frozen, "init": self.init}
        given = {action: value for action, value in effects.items() if value is not None}
        factors = {scale_label(name): factor for name, factor in (self.scale or {}).items()}
        return given | dict(self.set or {}) | factors

    def map_reals(self, change: Callable[[Any], Any]) -> "Policy":
        """Return a copy with ``change`` applied to the schedules in its rule and its ``set``."""

        def visit(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(visit, value))
            if isinstance(value, Modifier):
                return value.map_reals(change)
            return change(value) if callable(value) else value

        return attrs.evolve(
            self,
            optimizer=self.optimizer and self.optimizer.map_reals(change),
            set=self.set and {field: visit(value) for field, value in self.set.items()},
        )


AnyPolicy: TypeAlias = Policy | LayerDecay | MuP


def scale_label(name: str) -> str:
    return f"the scale of {name}"


def as_policies(policies: Any) -> list[AnyPolicy]:
    """Return one policy or several as a list. Raise ``ConfigError`` for anything else."""
    listed = list(policies) if isinstance(policies, Iterable) else [policies]
    for index, policy in enumerate(listed):
        if not isinstance(policy, AnyPolicy):
            raise ConfigError(
                f"policies[{index}] must be a Policy, LayerDecay or MuP, got {policy!r}."
            )
    return listed
