"""Tells which dimensions of a parameter count its inputs, and which its outputs."""

from typing import NamedTuple

from paramreg.registry.info import ParamInfo


class FanDims(NamedTuple):
    """The dimensions that a layer sums over, and those that index its results.

    The first dimension of stacked matrices is in neither, and nor is that of an embedding.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def fan_dims(info: ParamInfo) -> FanDims:
    """Return a parameter's dimensions. A matrix is outputs by inputs, as in ``nn.Linear``."""
    tags, classes = info.tags, info.keys[info.name]
    dims = tuple(range(info.param.ndim))
    if len(dims) < 2 or not tags.isdisjoint(("norm", "bias")):
        return FanDims((), dims)
    if "embedding" in tags:
        return FanDims((), dims[1:])
    if len(dims) > 2 and "weight" not in tags and sum(size > 1 for size in info.param.shape) < 2:
        return FanDims((), dims)  # a vector shaped for broadcasting, such as (1, channels, 1, 1)
    if "_ConvTransposeNd" in classes or "Conv1D" in classes:  # the second is GPT-2's linear layer
        return FanDims((0, *dims[2:]), (1,))
    if "transposed" in tags:
        return FanDims(dims[-2:-1], dims[-1:])
    if len(dims) == 3 and "weight" in tags and "kernel" not in tags:  # stacked experts
        return FanDims((2,), (1,))
    return FanDims(dims[1:], (0,))
