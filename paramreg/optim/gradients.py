"""Converting gradients to the forms that kernels take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from paramreg import torch_private
from paramreg.kernels.eager import summed_rows
from paramreg.kernels.launcher import Operands, SparseGradient
from paramreg.kernels.layout import compute_dtype
from paramreg.kernels.table import as_plain
from paramreg.registry.row_gradients import RowGradient


def sparse_rows(
    param: Tensor, waiting: Sequence[RowGradient], grad: Tensor | None
) -> SparseGradient:
    """Join the gradients of ``brew`` lookups with ``grad``, which is a COO tensor or None."""
    dtype, device, width = compute_dtype(param.dtype), param.device, math.prod(param.shape[1:])
    parts = [SparseGradient(r.indices, r.values, r.bags(), r.weights, True) for r in waiting]
    if grad is not None:
        parts.append(_rows_of_coo(grad))
    parts = [
        SparseGradient(
            as_plain(part.indices, device),
            as_plain(part.values, device).to(dtype).reshape(len(part.values), width),
            None if part.sources is None else as_plain(part.sources, device),
            None if part.weights is None else as_plain(part.weights, device).to(dtype),
            part.in_range,
        )
        for part in parts
    ]
    return parts[0] if len(parts) == 1 else _joined(parts)


def dense_sum(operands: Operands, grad: Tensor | None, rows: SparseGradient) -> Tensor:
    """Return a new dense tensor that holds ``rows`` plus ``grad``, if there is one."""
    operands.check_rows(rows)
    total = rows.values.new_zeros(operands.param.shape)
    if grad is not None:
        total.copy_(grad)
    if not total.is_cpu:  # on a GPU, index_add_ sums repeated rows in an arbitrary order
        rows = summed_rows(operands, rows)
    matrix = total.view(math.prod(total.shape[:1]), rows.values.shape[1])
    matrix.index_add_(0, rows.indices, rows.expanded())
    return total


def _rows_of_coo(grad: Tensor) -> SparseGradient:
    indices, values = torch_private.coo_parts(grad)
    if grad.sparse_dim() == 1:
        return SparseGradient(indices[0], values)
    if grad.sparse_dim() == 0:
        dense = torch.atleast_1d(grad.to_dense())
        return SparseGradient(torch.arange(len(dense), device=dense.device), dense, in_range=True)
    touched, position = indices[0].unique(return_inverse=True)
    rows = values.new_zeros(len(touched), *grad.shape[1:])
    return SparseGradient(
        touched, rows.index_put_((position, *indices[1:]), values, accumulate=True)
    )


def _joined(parts: list[SparseGradient]) -> SparseGradient:
    sources, weights, seen = [], [], 0
    for indices, values, source, weight, _ in parts:
        own = torch.arange(len(indices), device=indices.device) if source is None else source
        sources.append(own + seen)
        weights.append(values.new_ones(len(indices)) if weight is None else weight)
        seen += len(values)
    return SparseGradient(
        torch.cat([part.indices for part in parts]),
        torch.cat([part.values for part in parts]),
        torch.cat(sources),
        torch.cat(weights) if any(part.weights is not None for part in parts) else None,
        all(part.in_range for part in parts),
    )
