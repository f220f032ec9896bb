"""The maximal update parametrization, as a policy."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs
from torch import nn

from paramreg.errors import ConfigError, list_names
from paramreg.registry.fans import fan_dims
from paramreg.registry.info import ParamInfo
from paramreg.registry.registry import Registry, require_shapes
from paramreg.rules import Rule
from paramreg.rules.muon import lr_adjustment_ratio

_ATTENTION = re.compile(r"attn|attention|(^|[._])(qkv|q_proj|query)", re.IGNORECASE)
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")


class Widening(NamedTuple):
    """How many times as many inputs and outputs a parameter has as in the base model."""

    inputs: float
    outputs: float

    @property
    def std_factor(self) -> float:
        """The initial standard deviation, relative to the base's. An output layer gets less."""
        return 1 / self.inputs if self.outputs == 1 else 1 / math.sqrt(self.inputs)


@attrs.frozen(repr=False)
class MuP:
    """Scale a model so that the best hyperparameters of a narrow one still hold (Yang et al. 2022).

    For a parameter with ``i`` times the inputs and ``o`` times the outputs that it has in the base:

        initial standard deviation   the base's, times 1 / sqrt(i), or times 1 / i if o is 1
        lr_scale, SGD-like rules     times o / i
        lr_scale, Adam-like rules    times 1 / i
        lr_scale, Muon-like rules    such that the step's spectral norm is times sqrt(o / i)

    ``weight_decay`` is adjusted to keep its effect. Embeddings, biases and norms have ``i = 1``.
    An optimizer applies the rules' factors and ``initialize`` the initial values, so give the
    policy to both. It acts after all the other policies, wherever it stands among them.

    Args:
        base: The model at the width that was tuned. It may be on the meta device. A ``Trainer``
            also takes the task settings that build it, such as ``{"width": 64}``.
        warn: Warn of what the model must do itself: scale attention and a tied head's logits.
    """

    base: nn.Module | Mapping[str, Any] = attrs.field(hash=False)
    warn: bool = attrs.field(default=True, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.base, nn.Module) or (isinstance(self.base, Mapping) and self.base)):
            raise ConfigError(
                "MuP: base must be the model at the tuned width, or the task settings that build "
                f"it, such as {{width: 64}}. Got {self.base!r}.",
                key="base",
            )

    def __repr__(self) -> str:
        is_model = isinstance(self.base, nn.Module)
        return f"MuP({type(self.base).__name__ if is_model else self.base})"

    def map_reals(self, change: Callable[[Any], Any]) -> "MuP":
        """Return this policy unchanged, since it has no schedules."""
        return self


def base_records(policy: MuP, records: Iterable[ParamInfo]) -> dict[ParamInfo, ParamInfo]:
    """Return the record in the base model for each parameter."""
    if not isinstance(policy.base, nn.Module):
        raise ConfigError(
            "only a Trainer can build the base from a task's settings. Pass the narrow model."
        )
    base = Registry.from_module(policy.base)
    require_shapes(base)
    params = [info for info in records if not info.computed]
    if missing := [info.name for info in params if info.name not in base]:
        raise ConfigError(
            f"the base has no {list_names(missing)}. It must be the same model, with as many "
            "layers, at another width."
        )
    for info in params:
        if len(base[info.name].shape) != len(info.shape):
            raise ConfigError(
                f"{info.name!r} has shape {tuple(info.shape)} in the model and "
                f"{tuple(base[info.name].shape)} in the base. Only sizes may differ, and not the "
                "number of dimensions."
            )
    return {info: base[info.name] for info in params}


def widening(info: ParamInfo, base: ParamInfo) -> Widening:
    """Compare a parameter's shape with its shape in the base."""
    ratios = [
        own / old if own and old else 1 for own, old in zip(info.shape, base.shape, strict=True)
    ]
    return Widening(*(math.prod(ratios[dim] for dim in dims) for dims in fan_dims(info)))


def rule_factors(rule: Rule, info: ParamInfo, base: ParamInfo) -> dict[str, float]:
    """Return the factor for each hyperparameter that must change for the wider parameter."""
    wider, lr_factor = widening(info, base), _lr_factor(rule, info, base)
    factors = {"lr_scale": lr_factor}
    if rule.reals().get("weight_decay"):
        # A decoupled decay must shrink the weights by the same fraction as in the base, and an L2
        # penalty must keep its size relative to the gradient. For SGD these are the same.
        penalty = wider.inputs / wider.outputs
        by_kind = {"decoupled": 1 / lr_factor, "l2": penalty, "fixed": 1}
        factors["weight_decay"] = by_kind[_kind_of_decay(rule)]
    return {name: factor for name, factor in factors.items() if not math.isclose(factor, 1)}


def _lr_factor(rule: Rule, info: ParamInfo, base: ParamInfo) -> float:
    wider = widening(info, base)
    if rule.scales_like == "sgd":
        return wider.outputs / wider.inputs
    if rule.scales_like == "adam":
        return 1 / wider.inputs
    if rule.scales_like == "muon":
        built_in = lr_adjustment_ratio(rule.for_parameter(info), info.shape, base.shape)
        return math.sqrt(wider.outputs / wider.inputs) / built_in
    raise ConfigError(
        f"it cannot scale {rule!r}, the rule of {info.name!r}. Use a rule such as SGD, AdamW or "
        "Muon, or give the rule's class an attribute scales_like of 'sgd', 'adam' or 'muon'."
    )


def _kind_of_decay(rule: Rule) -> str:
    """Tell from a rule's settings how its ``weight_decay`` acts. The usual way is AdamW's."""
    settings = rule.settings()
    is_decoupled = settings.get("decoupled_weight_decay", settings.get("weight_decouple"))
    if is_decoupled is None:
        classes = {kind.__name__ for kind in rule.state_family().__mro__}
        is_decoupled = classes.isdisjoint(("Adagrad", "Adamax", "RMSprop"))
    return "l2" if not is_decoupled else "fixed" if settings.get("fixed_decay") else "decoupled"


def warn_of_limits(policy: MuP, model: nn.Module, bases: Mapping[ParamInfo, ParamInfo]) -> None:
    """Warn of the factors that belong in the model's forward pass, where no policy can put them."""
    if not (policy.warn and isinstance(policy.base, nn.Module)):
        return
    wider = {info: widening(info, base) for info, base in bases.items()}
    limits = [
        f"If {info.name!r} is tied to the head, multiply the logits by {1 / each.outputs:.4g} or "
        "untie it."
        for info, each in wider.items()
        if each.outputs != 1 and _may_be_tied_head(info)
    ]
    attention = [
        info.name
        for info, each in wider.items()
        if each.outputs != 1 and _ATTENTION.search(info.name) and fan_dims(info).inputs
    ]
    sizes = _head_sizes(model)
    if attention and not (sizes and sizes == _head_sizes(policy.base)):
        limits.append(
            f"If the heads of {attention[0].rpartition('.')[0]!r} are larger than the base's, "
            "scale the attention logits by sqrt(base head size) / head size."
        )
    if limits:
        warnings.warn(
            f"MuP cannot change the model's forward pass. {' '.join(limits)} Once the model does "
            "this, set the policy's warn to false.",
            stacklevel=1,  # so that initialize and the optimizer do not both show it
        )


def _may_be_tied_head(info: ParamInfo) -> bool:
    """Whether this embedding is tied to a layer that is not itself an embedding table."""
    holders = info.keys.values()
    only_tables = all(not classes.isdisjoint(("Embedding", "EmbeddingBag")) for classes in holders)
    return {"embedding", "shared"} <= info.tags and not only_tables


def _head_sizes(model: nn.Module) -> set[int]:
    found = (vars(module).get(name) for module in model.modules() for name in _HEAD_SIZES)
    return {size for size in found if isinstance(size, int)}
