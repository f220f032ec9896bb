"""Making one parameter's state, and keeping it in the form that its ``StateLayout`` describes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paramreg.errors import RegistryError
from paramreg.formats import possible_state_keys, state_format_of
from paramreg.kernels import convert
from paramreg.kernels.layout import (
    StateField,
    StateLayout,
    StoredTensor,
    compute_dtype,
)
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import (
    copy_full,
    is_sharded,
    laid_out_alike,
    like_shards,
    local,
    local_part,
    placed_alike,
)
from paramreg.rules import Rule


def count(steps: Any) -> Tensor:
    """A step count as ``optimizer.state`` holds it."""
    return torch.tensor(int(steps), device="cpu")


def fit_state(info: ParamInfo, rule: Rule, layout: StateLayout, state: dict[str, Any]) -> None:
    """Create what ``state`` lacks, and convert what has another format, device or sharding."""
    if "step" not in state:
        state["step"] = count(0)
        state.update(rule.example_state(info.full_value()) if rule.foreign_prefix else {})
    for field in layout.fields:
        found, stored = state.get(field.key), layout.tensors_of(field)
        if found is not None and found.shape != field.shape:
            raise RegistryError(
                f"{info.name!r} now has shape {tuple(info.shape)}, but its {field.key} has "
                f"{tuple(found.shape)}. Make a new optimizer after resizing a parameter."
            )
        if not all(_fits(state.get(key), each, info.param) for key, each in stored.items()):
            # State that was made on the meta device has no values to keep.
            is_new = found is None or found.is_meta
            fill_field(info, layout, field, state, None if is_new else dict(state))
    for key in [
        key for key in state if rule.foreign_prefix and key.startswith(rule.foreign_prefix)
    ]:
        state[key] = _moved(state[key], info.param)


def fill_field(
    info: ParamInfo,
    layout: StateLayout,
    field: StateField,
    state: dict[str, Any],
    source: Mapping[str, Any] | None,
) -> None:
    """Give a field the values that ``source`` has in any format, or else its first value.

    Tensors that are there already are filled in place.
    """
    param, stored = info.param.detach(), layout.tensors_of(field)
    for key in possible_state_keys(field.key) - layout.tensors.keys():
        state.pop(key, None)
    for key, each in stored.items():
        if not _fits(state.get(key), each, param):
            state[key] = _empty(each, param)
    target, targets = state[field.key], [local(state[key]) for key in stored]

    if source is None and field.first == 0:
        for key in stored:
            state[key].zero_()
    elif source is None:
        convert.write_state(field.format, targets, _first_value(info, field, target))
    elif all(_describes(each, source.get(key)) for key, each in stored.items()):
        for key in (key for key in stored if source[key] is not state[key]):
            copy_full(state[key], source[key])
    else:
        found = state_format_of(source[field.key])
        parts = [local_part(source[key], target).to(param.device) for key in found.keys(field.key)]
        convert.write_state(field.format, targets, convert.read_state(found, parts))


def misfit(layout: StateLayout, saved: Mapping[str, Any], required: bool) -> list[str]:
    """Say why ``fill_field`` could not take each field of the layout from ``saved``."""
    problems = []
    for field in layout.fields:
        value = saved.get(field.key)
        if value is None:
            problems += [f"has no {field.key}"] * required
        elif not (isinstance(value, Tensor) and value.shape == field.shape):
            found = tuple(value.shape) if isinstance(value, Tensor) else value
            problems.append(f"needs a {field.key} of shape {field.shape}, not {found}")
        elif problem := state_format_of(value).problem_with(field.key, saved):
            problems.append(problem)
    return problems


def _first_value(info: ParamInfo, field: StateField, target: Tensor) -> Tensor:
    if isinstance(field.first, str):
        return local(info.full_value())
    first = complex(field.first, field.first) if target.is_complex() else field.first
    dtype = torch.promote_types(target.dtype, torch.float32)
    return torch.full((), first, dtype=dtype, device=target.device)


def _describes(stored: StoredTensor, tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and (tensor.shape, tensor.dtype) == stored[:2]


def _fits(tensor: Any, stored: StoredTensor, param: Tensor) -> bool:
    if not _describes(stored, tensor) or tensor.device != param.device:
        return False
    if stored.by_rows and stored.shape == param.shape:
        return laid_out_alike(tensor, param)
    is_placed = placed_alike(tensor, param) if stored.by_rows else not is_sharded(tensor)
    return is_placed and tensor.is_contiguous()


def _empty(stored: StoredTensor, param: Tensor) -> Tensor:
    if not stored.by_rows:
        return torch.empty(stored.shape, dtype=stored.dtype, device=param.device)
    if stored.shape == param.shape:
        return torch.empty_like(param, dtype=stored.dtype)
    shape = (*local(param).shape[:1], *stored.shape[1:]) if is_sharded(param) else stored.shape
    part = torch.empty(shape, dtype=stored.dtype, device=param.device)
    return like_shards(param, part, stored.shape)


def _moved(value: Any, param: Tensor) -> Any:
    """A torch optimizer's own state, on the parameter's device and at its precision."""
    if not (isinstance(value, Tensor) and value.ndim):
        return value
    is_full = value.dtype in (torch.float32, torch.float64)
    dtype = compute_dtype(param.dtype) if is_full else value.dtype
    if value.is_meta and not param.is_meta:  # only the example, which no step reads
        return torch.zeros_like(value, dtype=dtype, device=param.device)
    return value.to(param.device, dtype)
