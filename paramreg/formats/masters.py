"""The formats of master weights, which a rule's ``master`` chooses between.

A master holds the precision that a float16 or bfloat16 parameter lacks.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from paramreg.formats import halves
from paramreg.formats.halves import HALF_DTYPES
from paramreg.formats.int32 import Int32
from paramreg.rules import ops
from paramreg.rules.expression import Expr


@attrs.frozen
class MasterFormat(ABC):
    """One way to keep the full value of a half-precision parameter.

    Attributes:
        name: The value of ``master`` that selects the format.
        key: The key of the master's tensor in ``optimizer.state``, or None if it has no tensor.
        dtype: The dtype of that tensor.
        param_dtypes: The dtypes of the parameters that it can serve.
    """

    name: str
    key: str | None
    dtype: torch.dtype | None
    param_dtypes: tuple[torch.dtype, ...] = HALF_DTYPES

    @property
    def holds_value(self) -> bool:
        """Whether the tensor holds the full value, rather than a correction to the parameter."""
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def bytes_per_element(self) -> int:
        return 0 if self.dtype is None else self.dtype.itemsize

    def new_tensor(self, param: Tensor) -> Tensor | None:
        """Return a master that adds no precision to ``param`` yet."""
        if self.dtype is None:
            return None
        stored = torch.empty_like(param, dtype=self.dtype)
        return stored.copy_(param) if self.holds_value else stored.zero_()

    @abstractmethod
    def kernel_dtypes(self, dtype: torch.dtype) -> Sequence[torch.dtype]:
        """Return the dtypes as which kernels load a parameter of ``dtype``, and then its master."""

    @abstractmethod
    def decode(self, stored: Sequence[Expr], dtype: torch.dtype) -> Expr:
        """Return an element's full value, given what was loaded from those tensors."""

    @abstractmethod
    def encode(self, value: Expr, noise: Int32, dtype: torch.dtype) -> Sequence[Expr]:
        """Return what to store in those tensors."""

    def rounded(self, value: Expr, noise: Int32, dtype: torch.dtype) -> Expr:
        """Return the full value that those tensors will then hold."""
        return value


class _Copy(MasterFormat):
    """A float32 copy of the parameter."""

    def kernel_dtypes(self, dtype: torch.dtype) -> Sequence[torch.dtype]:
        return dtype, torch.float32

    def decode(self, stored: Sequence[Expr], dtype: torch.dtype) -> Expr:
        # If the parameter no longer equals its rounded master, other code wrote to it, and it wins.
        param, master = stored
        return ops.where(Expr("rounded", master, label=dtype) == param, master, param)

    def encode(self, value: Expr, noise: Int32, dtype: torch.dtype) -> Sequence[Expr]:
        return value, value


class _ExtraBits(MasterFormat):
    """Further mantissa bits, or none at all. What does not fit is rounded stochastically."""

    def kernel_dtypes(self, dtype: torch.dtype) -> Sequence[torch.dtype]:
        return (torch.int16,) if self.dtype is None else (torch.int16, self.dtype)

    def decode(self, stored: Sequence[Expr], dtype: torch.dtype) -> Expr:
        extra = None if self.dtype is None else Int32(stored[1])
        return halves.from_half(Int32(stored[0]), extra, dtype, 8 * self.bytes_per_element)

    def encode(self, value: Expr, noise: Int32, dtype: torch.dtype) -> Sequence[Expr]:
        param, extra = halves.to_half(value, noise, dtype, 8 * self.bytes_per_element)
        return (param.node,) if self.dtype is None else (param.node, extra.node)

    def rounded(self, value: Expr, noise: Int32, dtype: torch.dtype) -> Expr:
        return halves.rounded(value, noise, dtype, 8 * self.bytes_per_element)


MASTER_FORMATS: dict[str, MasterFormat] = {
    each.name: each
    for each in (
        _Copy("float32", "master", torch.float32),
        _ExtraBits("extra16", "master_extra", torch.int16, (torch.bfloat16,)),
        _ExtraBits("extra8", "master_extra", torch.int8),
        _ExtraBits("none", None, None),
    )
}
MASTER_KEYS = tuple(dict.fromkeys(each.key for each in MASTER_FORMATS.values() if each.key))


def saved_master(saved: Mapping[str, Any]) -> tuple[MasterFormat, Tensor] | None:
    """Find the master in a parameter's saved state, and recognise its format.

    A full value may have been saved in any dtype. Extra bits are told apart by theirs.
    """
    for each in MASTER_FORMATS.values():
        found = saved.get(each.key) if each.key else None
        if found is not None and (each.holds_value or found.dtype == each.dtype):
            return each, found
    return None
