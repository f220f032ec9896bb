"""Creating one parameter's state, and keeping it in the form that its ``StateLayout`` describes."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paramreg import shards
from paramreg.errors import RegistryError
from paramreg.formats import BLOCK, possible_state_keys
from paramreg.formats.packed import saved_format_of
from paramreg.kernels import convert
from paramreg.kernels.layout import (
    StateField,
    StateLayout,
    StoredTensor,
    compute_dtype,
)
from paramreg.optim.offload.memory import is_offloaded
from paramreg.optim.saved_shards import local_values
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import (
    copy_full,
    empty_on_host,
    full_tensor,
    is_sharded,
    laid_out_alike,
    local,
)
from paramreg.rules import Rule
from paramreg.rules.expression import Per


def count(steps: Any) -> Tensor:
    """Return a step count in the form that ``optimizer.state`` holds."""
    return torch.scalar_tensor(int(steps), dtype=torch.int64, device="cpu")


def _template(info: ParamInfo) -> Tensor:
    """Return a tensor with the device, shards and strides that the state should have."""
    return empty_on_host(info.param) if is_offloaded(info) else info.param.detach()


def fit_state(
    info: ParamInfo,
    rule: Rule,
    layout: StateLayout,
    state: dict[str, Any],
    keeps_matrix_state: bool,
) -> None:
    """Create what ``state`` lacks, and convert what has another format, device or sharding.

    Unless this rank ``keeps_matrix_state``, the state of matrix stages is left out.
    """
    param, is_empty, foreign_prefix = _template(info), not state, rule.foreign_prefix
    if "step" not in state:
        state["step"] = count(0)
        if foreign_prefix and keeps_matrix_state:
            like = info.full_value()
            like = local(like).new_empty(like.shape) if is_sharded(like) else like
            state.update(rule.example_state(like))
    for field, stored in layout.tensors_by_field:
        if field.per is None and not keeps_matrix_state:
            continue
        if is_empty and field.first == 0:  # the usual case in a new optimizer
            for key, each in stored.items():
                state[key] = _zeros(each, param)
            continue
        found = state.get(field.key)
        if found is not None and not _has_shape_of(field, found):
            raise RegistryError(
                f"{info.name!r} now has shape {tuple(info.shape)}, but its {field.key} has "
                f"{tuple(found.shape)}. Make a new optimizer after resizing a parameter."
            )
        if not all(_fits(state.get(key), each, param) for key, each in stored.items()):
            # State that was made on the meta device has no values to keep.
            is_new = found is None or found.is_meta
            fill_field(info, layout, field, state, None if is_new else dict(state))
    for key in [key for key in state if key.startswith(foreign_prefix)] if foreign_prefix else ():
        state[key] = _moved(state[key], param)


def fill_field(
    info: ParamInfo,
    layout: StateLayout,
    field: StateField,
    state: dict[str, Any],
    source: Mapping[str, Any] | None,
) -> None:
    """Give a field the values that ``source`` has in any format, or else its initial value.

    Tensors that already exist are filled in place.
    """
    param, stored = _template(info), layout.tensors_of(field)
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
    elif _needs_no_decoding(field, stored, source):
        for key in (key for key in stored if source[key] is not state[key]):
            value, shape = source[key], stored[key].shape
            copy_full(
                state[key], value if value.shape == shape else full_tensor(value).reshape(shape)
            )
    else:
        convert.write_state(field.format, targets, local_values(source, field.key, target))


def misfit(layout: StateLayout, saved: Mapping[str, Any], required: bool) -> list[str]:
    """Return the reasons why ``fill_field`` could not load the layout's fields from ``saved``."""
    problems = []
    for field in layout.fields:
        value = saved.get(field.key)
        if value is None:
            problems += [f"has no {field.key}"] * required
        elif not (isinstance(value, Tensor) and value.shape == field.shape):
            found = tuple(value.shape) if isinstance(value, Tensor) else value
            problems.append(f"needs a {field.key} of shape {field.shape}, not {found}")
        elif problem := saved_format_of(value).problem_with(field.key, saved):
            problems.append(problem)
    return problems


def _first_value(info: ParamInfo, field: StateField, target: Tensor) -> Tensor:
    if isinstance(field.first, str):
        return local(info.full_value()).to(target.device)
    first = complex(field.first, field.first) if target.is_complex() else field.first
    dtype = torch.promote_types(target.dtype, torch.float32)
    return torch.full((), first, dtype=dtype, device=target.device)


def _has_shape_of(field: StateField, tensor: Tensor) -> bool:
    """Whether the tensor holds this field. Sharding may unflatten state that is kept by column."""
    is_reshaped = field.per == Per.COLUMN and tensor.numel() == math.prod(field.shape)
    return tensor.shape == field.shape or is_reshaped


def _needs_no_decoding(
    field: StateField, stored: Mapping[str, StoredTensor], source: Mapping[str, Any]
) -> bool:
    """Whether ``source`` has the field's tensors, at most in the shapes of another sharding."""
    for key, each in stored.items():
        found, size = source.get(key), math.prod(each.shape)
        if not isinstance(found, Tensor) or (found.dtype, found.numel()) != (each.dtype, size):
            return False
        # If all blocks are full, they are the same however the tensor is divided into rows.
        if (
            key != field.key
            and found.shape != each.shape
            and size * BLOCK != math.prod(field.shape)
        ):
            return False
    return True


def _fits(tensor: Any, stored: StoredTensor, param: Any) -> bool:
    """Whether kernels can use the tensor as it is."""
    if not isinstance(tensor, Tensor) or tensor.device != param.device:
        return False
    if (tensor.shape, tensor.dtype) != (stored.shape, stored.dtype):
        return False
    if stored.like_param:
        return laid_out_alike(tensor, param)
    if shards.splits_of(tensor) != stored.splits or not tensor.is_contiguous():
        return False
    return not stored.splits or tensor.device_mesh == param.device_mesh  # type: ignore[attr-defined]


def _empty(stored: StoredTensor, param: Any) -> Tensor:
    if stored.like_param:
        return torch.empty_like(param, dtype=stored.dtype)
    if not stored.splits:
        return torch.empty(stored.shape, dtype=stored.dtype, device=param.device)
    mesh, placements = param.device_mesh, shards.placements_for(stored.splits, param)
    region = shards.region_at(stored.shape, stored.splits, tuple(mesh.get_coordinate()))
    part = torch.empty(region.shape, dtype=stored.dtype, device=param.device)
    return shards.from_local(part, stored.shape, mesh, placements)


def _zeros(stored: StoredTensor, param: Any) -> Tensor:
    if stored.like_param:
        return torch.zeros_like(param, dtype=stored.dtype)
    return _empty(stored, param).zero_()


def _moved(value: Any, param: Tensor) -> Any:
    """Convert a wrapped torch optimizer's state to the parameter's device and compute dtype."""
    if not (isinstance(value, Tensor) and value.ndim):
        return value
    is_full = value.dtype in (torch.float32, torch.float64)
    dtype = compute_dtype(param.dtype) if is_full else value.dtype
    if value.is_meta and not param.is_meta:  # only a placeholder, which no step reads
        return torch.zeros_like(value, dtype=dtype, device=param.device)
    return value.to(param.device, dtype)
