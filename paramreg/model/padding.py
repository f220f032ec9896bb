"""Support for an embedding table's ``padding_idx``."""

from typing import Any

import attrs
import torch
from torch import Generator, Tensor

from paramreg.errors import ConfigError, RegistryError
from paramreg.model.values import as_initializer
from paramreg.registry.init import External, Initializer
from paramreg.schedules import is_whole


def padding_row(name: str, padding_idx: int | None, rows: int) -> int | None:
    """Return the index of the padding row. As in torch, a negative one counts from the end."""
    if padding_idx is None:
        return None
    if not (is_whole(padding_idx, -rows) and padding_idx < rows):
        raise ConfigError(
            f"The table {name!r} has {rows} rows, so padding_idx cannot be {padding_idx!r}."
        )
    return padding_idx % rows


@attrs.define
class WithZeroRow(Initializer):
    initializer: Initializer
    row: int

    def fill(self, tensor: Tensor, generator: Generator) -> None:
        self.initializer.fill(tensor, generator)
        tensor[self.row] = 0


def zeroing(row: int, name: str, given: Any) -> Initializer | None:
    """Wrap an initializer so that it zeroes one row. ``External`` values are left unchanged."""
    initializer = as_initializer(name, given)
    is_drawn = initializer is not None and not isinstance(initializer, External)
    return WithZeroRow(initializer, row) if initializer and is_drawn else initializer


def without_padding(
    name: str, row: int, indices: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Remove the padding row from bags, and return their indices, offsets and weights."""
    if weights is not None and weights.shape != indices.shape:
        raise RegistryError(f"{name!r}: per_sample_weights must have the shape of the indices.")
    if indices.ndim == 2 and offsets is None:
        offsets = torch.arange(len(indices), device=indices.device) * indices.shape[1]
    elif indices.ndim != 1 or offsets is None:
        raise RegistryError(f"{name!r}: give either 1-D indices and offsets, or 2-D indices alone.")
    elif len(offsets) and (offsets[0] or offsets[-1] > len(indices) or (offsets.diff() < 0).any()):
        raise RegistryError(
            f"{name!r}: offsets must start at 0, never decrease, and not exceed len(indices)."
        )
    is_real = indices != row
    kept_before = torch.cat([is_real.new_zeros(1), is_real.flatten()]).cumsum(0)
    starts = kept_before[offsets].to(indices.dtype)
    return indices[is_real], starts, None if weights is None else weights[is_real]
