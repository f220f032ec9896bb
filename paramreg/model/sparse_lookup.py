"""Embedding lookups whose backward pass keeps only the indices and the output's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from paramreg import torch_private
from paramreg.errors import RegistryError
from paramreg.registry import ParamInfo
from paramreg.registry.row_gradients import RowGradient


class RowIndexError(RegistryError, IndexError):
    """An index is out of range for its table."""


def lookup_rows(info: ParamInfo, indices: Tensor) -> Tensor:
    """Like ``F.embedding`` on the record's table, with a sparse gradient."""
    rows = _Lookup.apply(info.param, None, info, checked_indices(info, indices), None, "sum")
    return rows.view(*indices.shape, *info.param.shape[1:])


def lookup_bags(
    info: ParamInfo,
    indices: Tensor,
    offsets: Tensor | None,
    mode: str = "sum",
    per_sample_weights: Tensor | None = None,
) -> Tensor:
    """Like ``F.embedding_bag`` on the record's table, with a sparse gradient.

    Unlike in torch, ``mean`` accepts weights. The weighted sum is divided by the size of the bag.
    """
    if per_sample_weights is not None:
        if per_sample_weights.shape != indices.shape:
            raise RegistryError(
                f"{info.name!r}: per_sample_weights has shape {tuple(per_sample_weights.shape)}, "
                f"but the indices have {tuple(indices.shape)}."
            )
        per_sample_weights = per_sample_weights.reshape(-1)
    sizes = bag_sizes(info, indices, offsets)
    flat = checked_indices(info, indices)
    return _Lookup.apply(info.param, per_sample_weights, info, flat, sizes, mode)


def checked_indices(info: ParamInfo, indices: Tensor) -> Tensor:
    """Check the indices and return a flat copy, so that the caller may reuse its buffer."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise RegistryError(f"{info.name!r}: indices must be int32 or int64, got {indices.dtype}.")
    if indices.numel() and not indices.is_meta:
        for index in map(int, torch.aminmax(indices)):
            if not 0 <= index < len(info.param):
                raise RowIndexError(
                    f"Index {index} is out of range for the table {info.name!r}, which has "
                    f"{len(info.param)} rows."
                )
    return indices.reshape(-1).to(torch.int64, copy=True)


def bag_sizes(info: ParamInfo, indices: Tensor, offsets: Tensor | None) -> Tensor:
    if indices.ndim == 2 and offsets is None:
        return torch.full(indices.shape[:1], indices.shape[1], device=indices.device)
    if indices.ndim != 1 or offsets is None or offsets.ndim != 1 or offsets.is_floating_point():
        raise RegistryError(
            f"{info.name!r}: give either 1-D indices and 1-D integer offsets, or 2-D indices alone."
        )
    offsets = offsets.long()
    sizes = torch.diff(offsets, append=offsets.new_full((1,), len(indices)))
    if sizes.is_meta or not (len(offsets) or len(indices)):
        return sizes
    if not len(offsets) or int(offsets[0]) != 0 or int(sizes.min()) < 0:
        raise RegistryError(
            f"{info.name!r}: offsets must start at 0 and never decrease or exceed the number of "
            f"indices, {len(indices)}."
        )
    return sizes


def _refuse_ddp(info: ParamInfo) -> None:
    """Raise under DDP, which would wait for a gradient that never reaches ``param.grad``."""
    ddp = torch_private.running_ddp()
    if ddp is not None and any(param is info.param for param in torch_private.ddp_parameters(ddp)):
        raise RegistryError(
            f"DistributedDataParallel cannot reduce the sparse gradient of {info.name!r}. Train "
            "with paramreg's Trainer, which exchanges the touched rows, or pass sparse=False."
        )


def _accumulates(node: Any) -> bool:
    """Whether this backward pass accumulates the table's gradient. ``autograd.grad`` does not."""
    try:
        return torch_private.will_backward_run(node)
    except RuntimeError:  # autograd.grad was asked for this very table
        return False


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        weights: Tensor | None,
        info: ParamInfo,
        indices: Tensor,
        sizes: Tensor | None,
        mode: str,
    ) -> Tensor:
        if ctx.needs_input_grad[0]:
            _refuse_ddp(info)
        ctx.info, ctx.mode = info, mode
        ctx.save_for_backward(table, weights, indices, sizes)
        if sizes is None:
            return table.index_select(0, indices)
        # Detached, so that torch takes the path that records nothing for a backward pass.
        weights = None if weights is None else weights.detach().to(table.dtype)
        starts = sizes.cumsum(0) - sizes
        sums = F.embedding_bag(
            indices, table.detach(), starts, mode="sum", per_sample_weights=weights
        )
        return sums.div_(sizes.clamp(min=1)[:, None]) if mode == "mean" else sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, weights, indices, sizes = ctx.saved_tensors
        dtype = torch.promote_types(table.dtype, torch.float32)
        values = grad.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if ctx.mode == "mean":
            values /= sizes.clamp(min=1)[:, None]
        kept_weights = None if weights is None else weights.detach().to(dtype, copy=True)
        rows = RowGradient(indices, values, sizes, kept_weights)
        table_grad = weights_grad = None
        if ctx.needs_input_grad[1]:
            weights_grad = (table[indices] * values[rows.bags()]).sum(1).to(weights.dtype)
        if ctx.needs_input_grad[0]:
            if ctx.info.has_optimizer and _accumulates(ctx.next_functions[0][0]):
                ctx.info.row_gradients.append(rows)
            else:  # for torch.autograd.grad, or another optimizer, which looks in table.grad
                table_grad = rows.to_sparse(table)
        return table_grad, weights_grad, None, None, None, None
