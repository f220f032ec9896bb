"""Each parameter's step count, master and rule state, kept in the shape of its parameter."""

from typing import Any

import torch
from torch import Tensor

from paramreg.errors import ConfigError, RegistryError
from paramreg.kernels.batch import compute_dtype
from paramreg.kernels.program import program_for
from paramreg.optim import sharding
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import (
    HALF_DTYPES,
    copy_full,
    full_tensor,
    is_sharded,
    set_grad_dtype,
)
from paramreg.rules import Rule, TorchRule


def kind_of(rule: Rule | None) -> type:
    """State survives a change of rule as long as this stays the same."""
    return rule.optimizer_class if isinstance(rule, TorchRule) else type(rule)


def check_trainable(info: ParamInfo, rule: Rule | None) -> None:
    """Raise, naming the parameter, unless the rule can train it."""
    if rule is None:
        raise ConfigError(
            f"{info.name!r} requires a gradient but has no rule. Give it one with "
            "optimizer.apply([Policy(name=..., optimizer=...)])."
        )
    try:
        rule.check_shape(info.shape)
    except ConfigError as error:
        raise ConfigError(f"{info.name!r}: {error}") from None
    if info.param.is_complex() or sharding.shard_groups(info.param):
        program = program_for(rule, has_master=False)
        by_position = rule.capacity_ratio != 1 or program.row_wise
        if info.param.is_complex():
            refused, why = by_position or bool(program.scratch), "is complex"
        else:
            cut_otherwise = by_position and sharding.first_index(info.param) is None
            refused = cut_otherwise or info.sparse or isinstance(rule, TorchRule)
            why = "is sharded and sparse" if info.sparse else "is sharded in this way"
        if refused:
            raise ConfigError(f"{rule!r} cannot train {info.name!r}, which {why}.")


def state_shapes(info: ParamInfo, rule: Rule) -> dict[str, torch.Size]:
    """The shape of each tensor that the rule declares."""
    by_row = dict.fromkeys(rule.initial_row_state(), info.shape[:1])
    return dict.fromkeys(rule.initial_state(), info.shape) | by_row


def conform(info: ParamInfo, state: dict[str, Any], training: bool) -> None:
    """Make ``state`` follow its parameter's device, dtype, layout and sharding.

    For a parameter that is ``training``, also create whatever its rule still lacks.
    """
    param, rule = info.param.detach(), info.optimizer
    if param.dtype not in HALF_DTYPES:
        if info.master is not None and info.param.grad_dtype != param.dtype:
            set_grad_dtype(info.param, param.dtype)
        info.master = None
    elif info.master is not None:
        info.master = _like(info, "master", info.master, param.shape)
    elif training:
        info.master = _empty(param, param.shape).copy_(param)
    if info.master is None:
        state.pop("master", None)
    else:
        state["master"] = info.master
    if rule is None or not (training or "step" in state):
        return
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.int64, device="cpu")
        if isinstance(rule, TorchRule):
            state.update(rule.example_state(param if info.master is None else info.master))
    first_values = rule.initial_state() | rule.initial_row_state()
    for key, shape in state_shapes(info, rule).items():
        if key in state:
            state[key] = _like(info, key, state[key], shape)
        else:
            state[key] = _empty(param, shape).fill_(first_values[key])
    if isinstance(rule, TorchRule):
        state.update({key: _moved(value, param) for key, value in state.items()})


def _moved(value: Any, param: Tensor) -> Any:
    """A torch optimizer's own state, on the parameter's device and at its precision."""
    if not (isinstance(value, Tensor) and value.ndim):
        return value
    is_full = value.dtype in (torch.float32, torch.float64)
    dtype = compute_dtype(param.dtype) if is_full else value.dtype
    if value.is_meta and not param.is_meta:  # only the example, which no step reads
        return torch.zeros_like(value, dtype=dtype, device=param.device)
    return value.to(param.device, dtype)


def _empty(param: Tensor, shape: torch.Size) -> Tensor:
    dtype = compute_dtype(param.dtype)
    if shape == param.shape:
        return torch.empty_like(param, dtype=dtype)
    rows = sharding.local(param).shape[:1]
    return sharding.like_shards(param, torch.empty(rows, dtype=dtype, device=param.device), shape)


def _like(info: ParamInfo, key: str, value: Tensor, shape: torch.Size) -> Tensor:
    """``value`` itself if it already fits the parameter, or else a copy that does."""
    param = info.param.detach()
    if value.shape != shape:
        raise RegistryError(
            f"{info.name!r} now has shape {tuple(param.shape)}, but its {key} has "
            f"{tuple(value.shape)}. Make a new optimizer after resizing a parameter."
        )
    alike = (
        value.dtype == compute_dtype(param.dtype)
        and value.device == param.device
        and getattr(value, "placements", None) == getattr(param, "placements", None)
    )
    if alike and (shape != param.shape or is_sharded(param) or _same_order(value, param)):
        return value
    fitted = _empty(param, shape)
    if value.is_meta:  # it was made before the model was given memory
        rule: Any = info.optimizer
        first = param if key == "master" else (rule.initial_state() | rule.initial_row_state())[key]
        return fitted.copy_(first) if isinstance(first, Tensor) else fitted.fill_(first)
    copy_full(fitted, full_tensor(value))
    return fitted


def _same_order(value: Tensor, param: Tensor) -> bool:
    if value.stride() == param.stride():
        return True
    return value.stride() == torch.empty_like(param, device="meta").stride()
