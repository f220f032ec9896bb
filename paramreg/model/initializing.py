"""``initialize``: give an existing model the initial values that policies ask for."""

import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paramreg.errors import ConfigError, RegistryError, list_names
from paramreg.model.values import draw
from paramreg.registry import ParamInfo, Registry, mup
from paramreg.registry.deciding import decide_initial_values
from paramreg.registry.init import Initializer
from paramreg.registry.modules import unwrap
from paramreg.registry.policies import AnyPolicy
from paramreg.registry.registry import registry_of, require_shapes, root_module
from paramreg.registry.tensors import full_tensor

# A measured standard deviation may be this many standard errors from the one it was drawn with.
_STANDARD_ERRORS = 4


def initialize(model: nn.Module | Registry, policies: Iterable[AnyPolicy], seed: int = 0) -> None:
    """Apply the ``init`` of each policy to the model, and then ``MuP``'s initial scale.

    A drawn value depends only on the seed and the parameter's name, so devices and shardings agree.
    Values that came from ``load_weights``, ``init.External`` or ``from_pretrained`` are kept.
    paramreg cannot see a plain module's ``load_state_dict``, so call this before that.
    """
    apply_initial_values(registry_of(model), policies, seed, "policies[{}]")


@torch.no_grad()
def apply_initial_values(
    registry: Registry, policies: Iterable[AnyPolicy], seed: int, labels: str | Sequence[str]
) -> None:
    """Do what ``initialize`` does, with these labels for the policies in errors."""
    if type(seed) is not int:
        raise ConfigError(f"seed must be an integer, got {seed!r}.")
    require_shapes(registry)
    initializers, bases = decide_initial_values(registry, policies, labels)
    if all(info.shape == base.shape for info, base in bases.items()):
        bases = {}
    if kept := [info.name for info in initializers if _is_loaded(info)]:
        warnings.warn(
            f"The loaded values of {list_names(kept)} are kept, despite an init.", stacklevel=3
        )
    chosen = [info for info in bases or initializers if not _is_loaded(info)]
    if on_meta := [info.name for info in chosen if info.param.is_meta]:
        raise RegistryError(
            f"{list_names(on_meta)} are on the meta device. Call to_empty(device=...) first."
        )
    by_name = {info.name: (info, base) for info, base in bases.items()}
    for info in chosen:
        initializer, value = initializers.get(info), None
        if initializer is not None:
            value = _draw(initializer, seed, info)
            _keep_padding_row(registry, info, value)
            info.declaration.rescaled = None
        if info in bases:
            weight = by_name.get(_weight_of_bias(info), (info, bases[info]))
            shapes = weight[0].shape, weight[1].shape
            value = _rescaled(info, bases[info], shapes, value, initializer, seed)
        if value is not None:
            info.set_value(value)


def _is_loaded(info: ParamInfo) -> bool:
    return info.declaration.is_loaded or "external" in info.declared_tags


def _draw(initializer: Initializer, seed: int, info: ParamInfo) -> Tensor:
    dtype = torch.promote_types(info.param.dtype, torch.float32)
    return draw(initializer, seed, info.name, tuple(info.shape), dtype)


def _keep_padding_row(registry: Registry, info: ParamInfo, value: Tensor) -> None:
    """An embedding's padding row gets no gradient, so it must start as zeros."""
    path = info.name.split(".")[:-1]  # a scripted module has no get_submodule
    owner = unwrap(functools.reduce(getattr, path, root_module(registry)))
    row = vars(owner).get("padding_idx", info.declaration.padding_row)
    if "embedding" in info.tags and value.ndim == 2 and isinstance(row, int):
        value[row] = 0


def _weight_of_bias(info: ParamInfo) -> str:
    """torch draws a bias by the shape of its layer's weight. Return that weight's name."""
    scope, dot, leaf = info.name.rpartition(".")
    return scope + dot + leaf.replace("bias", "weight") if "bias" in info.tags else info.name


class _Spread(NamedTuple):
    """The root mean square and the largest magnitude of ``size`` values."""

    rms: float
    largest: float
    size: int

    @staticmethod
    def of(value: Tensor) -> "_Spread":
        value, count = full_tensor(value), value.numel()
        dtype = torch.promote_types(value.dtype, torch.float32)
        # The norm of each row comes first, since one long sum in float32 would lose precision.
        rows = torch.linalg.vector_norm(value, dim=-1, dtype=dtype)
        rms = float(torch.linalg.vector_norm(rows.cpu().double())) / math.sqrt(count)
        largest = float(torch.linalg.vector_norm(value, math.inf))
        return _Spread(rms, largest, count)


def _rescaled(
    info: ParamInfo,
    base: ParamInfo,
    weight_shapes: tuple[torch.Size, torch.Size],
    drawn: Tensor | None,
    initializer: Initializer | None,
    seed: int,
) -> Tensor | None:
    """Return the value that ``MuP`` gives a parameter, or ``drawn`` if it changes nothing.

    The model's own initialization may already depend on the width. That is found and undone.
    """
    shape, base_shape = weight_shapes
    is_random = len(shape) > 1 and "norm" not in info.tags and info.param.is_floating_point()
    if not (is_random and shape != base_shape and shape.numel() and base_shape.numel()):
        return drawn
    value = info.full_value() if drawn is None else drawn
    own, applied = _Spread.of(value), 1.0
    if (earlier := info.declaration.rescaled) and math.isclose(earlier[1], own.rms, rel_tol=1e-3):
        applied = earlier[0]  # this is a second call, which must not scale the values again
        own = _Spread(own.rms / applied, own.largest / applied, own.size)
    if not 0 < own.rms < math.inf:
        return drawn
    stds = list(zip(_usual_stds(base_shape), _usual_stds(shape), strict=True))
    # A constant fits a formula only by chance, and it is measured without sampling error.
    is_constant = own.size > 1 and math.isclose(own.rms, own.largest, rel_tol=1e-4)
    candidates = stds[:1] if "bias" in info.tags else stds
    to_base = 1.0 if is_constant else _inferred_ratio(own, candidates)
    in_base = base.full_value() if initializer is None else _draw(initializer, seed, base)
    if not in_base.is_meta:
        usual = [to_base, 1.0, *(old / new for old, new in stds)]
        to_base = _measured_ratio(own, _Spread.of(in_base), usual, is_constant)
    factor = to_base * mup.widening(info, base).std_factor
    info.declaration.rescaled = factor, own.rms * factor
    return drawn if math.isclose(factor, applied) else value * (factor / applied)


def _usual_stds(shape: torch.Size) -> list[float]:
    """Return the standard deviations of torch's default, LeCun's, Kaiming's two, and Xavier's."""
    fan_in, fan_out = shape[1:].numel(), shape[0] * shape[2:].numel()
    variances = 1 / (3 * fan_in), 1 / fan_in, 2 / fan_in, 2 / fan_out, 2 / (fan_in + fan_out)
    return [math.sqrt(variance) for variance in variances]


def _tolerance(*counts: int) -> float:
    return _STANDARD_ERRORS * math.sqrt(sum(1 / (2 * count) for count in counts))


def _inferred_ratio(own: _Spread, stds: list[tuple[float, float]]) -> float:
    """Return the base's standard deviation over the model's, judging by the model's values alone.

    ``stds`` has each usual formula's value for the base and for the model. Values that fit none of
    them are taken not to depend on the width.
    """
    is_within_default = own.largest < 1.01 * math.sqrt(3) * stds[0][1]  # it is uniform
    for old, new in stds if is_within_default else stds[1:]:
        if abs(math.log(own.rms / new)) < _tolerance(own.size):
            return old / new
    return 1.0


def _measured_ratio(own: _Spread, base: _Spread, usual: list[float], is_constant: bool) -> float:
    """Return the same ratio as measured, or the first ``usual`` one within the sampling error."""
    if not 0 < base.rms < math.inf:
        return usual[0]
    measured = base.rms / own.rms
    tolerance = 1e-4 if is_constant else _tolerance(own.size, base.size)
    return next((ratio for ratio in usual if abs(math.log(measured / ratio)) < tolerance), measured)
