"""Sparse gradients, kept in compact form on a table's record until the optimizer's step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class RowGradient(NamedTuple):
    """The gradient of one lookup: row ``indices[i]`` gets ``weights[i]`` times its bag's values.

    ``sizes`` counts the indices in each bag; without it every index is a bag of its own.
    """

    indices: Tensor
    values: Tensor
    sizes: Tensor | None = None
    weights: Tensor | None = None

    def bags(self) -> Tensor | None:
        """Return the bag of each index, or None if there are no bags."""
        if self.sizes is None:
            return None
        return torch.repeat_interleave(self.sizes, output_size=len(self.indices))

    def to_sparse(self, table: Tensor) -> Tensor:
        """Return the gradient as a sparse COO tensor, with one row of values for each index."""
        bags = self.bags()
        values = self.values if bags is None else self.values[bags]
        values = values.to(table.grad_dtype or table.dtype)
        if self.weights is not None:
            values = values * self.weights[:, None].to(values.dtype)
        return torch.sparse_coo_tensor(
            self.indices[None], values, table.shape, device=table.device, check_invariants=False
        )


class WaitingRows(list[RowGradient]):
    """A table's gradients since the last step. Like ``p.grad``, they are not copied or pickled.

    Attributes:
        applied_by: The optimizers that have applied them, while another still has to.
    """

    applied_by: frozenset[Any] = frozenset()

    def append(self, rows: RowGradient) -> None:
        if self.applied_by:  # a new backward pass has begun
            self.clear()
        super().append(rows)

    def clear(self) -> None:
        self.applied_by = frozenset()
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return WaitingRows, ()


def fold_row_gradients(param: Tensor, waiting: list[RowGradient]) -> None:
    """Add the row gradients to ``param.grad``, which stays sparse unless it was dense."""
    if waiting:
        total = param.grad
        for rows in waiting:
            sparse = rows.to_sparse(param)
            total = sparse if total is None else total + sparse
        assert total is not None
        param.grad = total.coalesce() if total.is_sparse else total
        waiting.clear()
