"""Initializers. Each draws from a generator that depends only on the seed and parameter name."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import attrs
import torch
from torch import Generator, Tensor, nn

from paramreg.errors import ConfigError, suggest
from paramreg.registry.caffe2 import filler_advice
from paramreg.schedules import is_number

__all__ = [
    "Constant",
    "External",
    "Initializer",
    "KaimingUniform",
    "Normal",
    "Orthogonal",
    "Uniform",
    "XavierUniform",
]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"init has no {name!r}. {filler_advice(name) or suggest(name, __all__)}")


class Initializer:
    """The base class of initializers. To write your own, subclass it and define ``fill``."""

    def fill(self, tensor: Tensor, generator: Generator) -> None:
        """Set every element of a CPU tensor, taking any randomness from ``generator``."""
        raise NotImplementedError

    def _require(self, field: str, low: float = -math.inf) -> None:
        value = getattr(self, field)
        if not (is_number(value) and low <= value and abs(value) < math.inf):
            bound = f" of at least {low}" if low > -math.inf else ""
            raise ConfigError(
                f"{type(self).__name__}: {field} must be a finite number{bound}, got {value!r}."
            )


@attrs.define
class Constant(Initializer):
    """Every element is ``value``."""

    value: float

    def __attrs_post_init__(self) -> None:
        if not (is_number(self.value) or isinstance(self.value, bool)):
            raise ConfigError(
                f"Constant: value must be a number, got {self.value!r}. For a tensor, use External."
            )

    def fill(self, tensor: Tensor, generator: Generator) -> None:
        tensor.fill_(self.value)


@attrs.define
class Normal(Initializer):
    """A normal distribution with standard deviation ``std``."""

    std: float = 1.0
    mean: float = attrs.field(default=0.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        self._require("std", 0)
        self._require("mean")

    def fill(self, tensor: Tensor, generator: Generator) -> None:
        tensor.normal_(self.mean, self.std, generator=generator)


@attrs.define
class Uniform(Initializer):
    """Uniform between ``low`` and ``high``."""

    low: float = 0.0
    high: float = 1.0

    def __attrs_post_init__(self) -> None:
        self._require("low")
        self._require("high", self.low)

    def fill(self, tensor: Tensor, generator: Generator) -> None:
        tensor.uniform_(self.low, self.high, generator=generator)


@attrs.define
class _Scaled(Initializer):
    gain: float = 1.0

    def __attrs_post_init__(self) -> None:
        self._require("gain", 0)


@attrs.define
class XavierUniform(_Scaled):
    """Uniform within ``gain * sqrt(6 / (fan_in + fan_out))``."""

    def fill(self, tensor: Tensor, generator: Generator) -> None:
        nn.init.xavier_uniform_(tensor, self.gain, generator=generator)


@attrs.define
class KaimingUniform(_Scaled):
    """Uniform within ``gain * sqrt(3 / fan_in)``. The default gain is that of a ReLU."""

    gain: float = math.sqrt(2)

    def fill(self, tensor: Tensor, generator: Generator) -> None:
        if tensor.ndim < 2:
            raise ValueError("KaimingUniform needs a tensor with at least 2 dimensions.")
        bound = self.gain * math.sqrt(3 / math.prod(tensor.shape[1:]))
        tensor.uniform_(-bound, bound, generator=generator)


@attrs.define
class Orthogonal(_Scaled):
    """``gain`` times a matrix with orthonormal rows or columns; later dimensions are flattened."""

    def fill(self, tensor: Tensor, generator: Generator) -> None:
        nn.init.orthogonal_(tensor, self.gain, generator=generator)


@attrs.define(eq=False)
class External(Initializer):
    """Copies the value from a tensor or a file. The parameter is tagged ``external``.

    Args:
        source: A tensor, a mapping, or a safetensors, ``.npy``, ``.npz`` or weights-only ``.pt``
            file, of which only the tensor needed is read. With none, the parameter holds zeros
            until it is loaded, and stepping before then is an error.
        key: The name in the source, if not the parameter's own; or a mapping from scopes of the
            model to their names in the source.
    """

    source: Any = None
    key: str | Mapping[str, str] | None = None


def default_initializer(shape: tuple[int, ...], dtype: torch.dtype) -> Initializer:
    """Return ``nn.Linear``'s default initializer for matrices, and zeros for other tensors."""
    is_matrix = len(shape) > 1 and (dtype.is_floating_point or dtype.is_complex)
    return KaimingUniform(gain=math.sqrt(1 / 3)) if is_matrix else Constant(0)
