"""Turning the sums that a step's kernels have left into each parameter's squared norms."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paramreg import torch_private
from paramreg.kernels import convert
from paramreg.kernels.kernel import Norm
from paramreg.optim.launch_group import LaunchGroup

REPORTED = Norm.WEIGHT + 1  # the columns of the gradient, the update and the weight
# A write through `.data` changes no version counter. So a table is also read again whenever its
# sparse updates add up to this many times its size, which keeps the cost in proportion to theirs.
_UPDATES_BETWEEN_READS = 16
_UNKNOWN = -1


class GroupNorms:
    """The squared norms of one launch group's local shards.

    A sparse update sees only the touched rows, and a skipped step sees no weight at all. For those,
    this keeps each weight's squared norm from step to step, and adds the change to it.
    """

    def __init__(self, group: LaunchGroup) -> None:
        self._group = group
        self._kept: Tensor | float = 0.0
        # For each kept norm, the parameter's version counter, and the rows updated since its read.
        self._versions = np.full(len(group.params), _UNKNOWN)
        self._rows_since_read = np.zeros(len(group.params), np.int64)
        self._heights = np.array([each.view[0] * each.view[1] for each in group.operands])

    def forget_outside_writes(self) -> None:
        group = self._group
        if self._versions.max() != _UNKNOWN:
            # A table's first update may also fill the rows that it does not touch.
            may_fill = (group.steps == 0) & group.key.has_mask
            self._versions[(self._versions != _versions_of(group.params)) | may_fill] = _UNKNOWN

    def squares(self, skipped: bool | Tensor) -> Tensor:
        """Return a row for each member. ``skipped`` is a tensor if only the device knows it."""
        group = self._group
        totals = group.inputs.totals[:, : len(Norm)]
        uses_kept = group.had_rows if skipped is False else group.had_gradient
        if not uses_kept.any():
            return totals[:, :REPORTED]
        if isinstance(skipped, Tensor):
            skipped = skipped.to(totals.device)
            totals = totals.masked_fill(skipped, 0)
        weights = totals[:, Norm.WEIGHT]
        followed = (self._kept + (weights - totals[:, Norm.OLD_WEIGHT])).clamp(min=0)
        weights.copy_(torch.where(_on(totals, group.had_rows) | skipped, followed, weights))

        self._rows_since_read += group.listed_rows
        is_due = self._rows_since_read > _UPDATES_BETWEEN_READS * self._heights
        for index in np.flatnonzero(uses_kept & ((self._versions == _UNKNOWN) | is_due)).tolist():
            buffers, self._rows_since_read[index] = group.operands[index].buffers, 0
            weights[index] = convert.squared_norm(group.program.storage, buffers, totals.device)
        self._kept = torch.where(_on(totals, uses_kept), weights, self._kept)
        self._versions[uses_kept] = _versions_of(group.params)[uses_kept]
        return totals[:, :REPORTED]


def _versions_of(params: Sequence[Tensor]) -> np.ndarray:
    return np.array(list(map(torch_private.version_of, params)))


def _on(like: Tensor, mask: np.ndarray) -> Tensor:
    return torch.from_numpy(mask).to(like.device, non_blocking=True)
