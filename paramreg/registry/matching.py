"""Fill a tensor from another whose rows stand for the same things, in another order."""

from typing import TypeAlias

import torch
from torch import Tensor

from paramreg.errors import CheckpointError

# For the first dimension, or for each of the leading ones: the source's index for each of ours,
# or -1 where the source has none.
Matches: TypeAlias = Tensor | tuple[Tensor, ...]


def matched(ours: Tensor, source: Tensor, matches: Matches) -> Tensor:
    """Return a copy of ``ours`` in which each matched row has the source's values."""
    indices = matches if isinstance(matches, tuple) else (matches,)
    fits = (
        source.ndim == ours.ndim
        and (*map(len, indices), *source.shape[len(indices) :]) == ours.shape
        and all((index < size).all() for index, size in zip(indices, source.shape, strict=False))
    )
    if not fits:
        raise CheckpointError(
            f"it has shape {tuple(ours.shape)} in the model and {tuple(source.shape)} in the "
            "source, which differ by more than the task's categories."
        )
    places = torch.meshgrid([(index >= 0).nonzero()[:, 0] for index in indices], indexing="ij")
    origins = tuple(index[place] for index, place in zip(indices, places, strict=True))
    result = ours.detach().to(torch.promote_types(ours.dtype, source.dtype), copy=True)
    result[places] = source[origins].to(result)
    return result
