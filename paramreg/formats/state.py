"""The formats of optimizer state, which a rule's ``state_bits`` chooses between."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramreg.formats import block_codes, halves
from paramreg.formats.block_codes import BLOCK
from paramreg.formats.int32 import Int32
from paramreg.rules import ops
from paramreg.rules.expression import Expr, Per


class Part(NamedTuple):
    """One of the tensors that store a piece of state.

    Attributes:
        suffix: What its key in ``optimizer.state`` adds to the key of the state.
        dtype: The tensor's dtype. None means the dtype of the arithmetic.
        kernel_dtype: The dtype as which kernels load and store it. None means the same.
        per: What it has a value for. None means the same as the state itself.
    """

    suffix: str
    dtype: torch.dtype | None
    kernel_dtype: torch.dtype | None
    per: Per | None = None


class StateFormat:
    """State in full precision, and the base class of the narrow formats.

    Attributes:
        bits: The value of ``state_bits`` that selects the format.
        parts: Its tensors. The first has the shape of the state.
        is_lossless: Whether decoding returns the value that was encoded, denormal numbers apart.
        holds_floats: Whether torch can use the first tensor as it is, without decoding.
    """

    bits = 32
    parts: tuple[Part, ...] = (Part("", None, None),)
    is_lossless = True
    holds_floats = True

    def __repr__(self) -> str:
        return f"<{self.bits}-bit state>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).with_bits, (self.bits,)

    @staticmethod
    def with_bits(bits: int) -> "StateFormat":
        """Return the one object of a format, so that copies still compare equal."""
        return STATE_FORMATS[bits]

    def keys(self, key: str) -> list[str]:
        """Return the key of each part, for the state that is stored under ``key``."""
        return [key + part.suffix for part in self.parts]

    def for_rows_of(self, width: int) -> "StateFormat":
        """Return the format to use for rows of this many elements: this one, or a wider one."""
        return self

    def without_blocks(self) -> "StateFormat":
        """Return the format to use where blocks cannot be kept whole: this one, or a wider one."""
        return self

    def decode(self, stored: Sequence[Expr], non_negative: bool = False) -> Expr:
        """Return an element's value, given what was loaded from each part.

        ``non_negative`` says that negative values are not expected. It affects only the speed.
        """
        return stored[0]

    def encode(
        self, value: Expr, noise: Int32, dtype: torch.dtype, non_negative: bool = False
    ) -> Sequence[Expr]:
        """Return what to store in each part, for a value that was computed in ``dtype``."""
        # Moments that decayed into denormal numbers would slow every step down.
        return (ops.where(abs(value) < torch.finfo(dtype).tiny, 0, value),)

    def problem_with(self, key: str, saved: Mapping[str, Any]) -> str | None:
        """Say what is wrong with the other parts of the saved state ``key``, if anything is."""
        return None


class _BFloat16(StateFormat):
    """bfloat16 values with stochastic rounding."""

    bits = 16
    parts = (Part("", torch.bfloat16, torch.int16),)
    is_lossless = False

    def decode(self, stored: Sequence[Expr], non_negative: bool = False) -> Expr:
        return halves.from_bfloat16(Int32(stored[0]))

    def encode(
        self, value: Expr, noise: Int32, dtype: torch.dtype, non_negative: bool = False
    ) -> Sequence[Expr]:
        return (halves.to_bfloat16(value, noise).node,)


class _BlockCodes(StateFormat):
    """An 8-bit code for each element, and the bounds of each block. See ``block_codes``."""

    bits = 8
    parts = (Part("", torch.int8, torch.int8), Part("_ends", torch.int32, torch.int32, Per.BLOCK))
    is_lossless = False
    holds_floats = False

    def for_rows_of(self, width: int) -> StateFormat:
        # On shorter rows, the bounds would take most of the memory that the codes save.
        return self if width >= 8 else self.without_blocks()

    def without_blocks(self) -> StateFormat:
        return STATE_FORMATS[16]

    def decode(self, stored: Sequence[Expr], non_negative: bool = False) -> Expr:
        codes, bounds = map(Int32, stored)
        return block_codes.decode(codes, bounds, non_negative)

    def encode(
        self, value: Expr, noise: Int32, dtype: torch.dtype, non_negative: bool = False
    ) -> Sequence[Expr]:
        return [part.node for part in block_codes.encode(value, noise, non_negative)]

    def problem_with(self, key: str, saved: Mapping[str, Any]) -> str | None:
        bounds_key = self.keys(key)[1]
        codes, bounds = saved[key], saved.get(bounds_key)
        if isinstance(bounds, Tensor) and bounds.dtype == torch.int32 and bounds.ndim:
            # The saved rule may have divided the tensor into rows at any dimension.
            rows, row = codes.shape[: bounds.ndim - 1], codes.shape[bounds.ndim - 1 :]
            if bounds.shape == (*rows, -(-math.prod(row) // BLOCK)):
                return None
        return f"has 8-bit {key} without a {bounds_key} of the right shape and dtype"


FULL_PRECISION = StateFormat()
STATE_FORMATS = {each.bits: each for each in (FULL_PRECISION, _BFloat16(), _BlockCodes())}


def state_format_of(stored: Tensor) -> StateFormat:
    """Recognise the format of saved state from its first tensor."""
    matches = (each for each in STATE_FORMATS.values() if each.parts[0].dtype == stored.dtype)
    return next(matches, FULL_PRECISION)


def possible_state_keys(key: str) -> set[str]:
    """Return every key that the state ``key`` uses in any format."""
    return {name for each in STATE_FORMATS.values() for name in each.keys(key)}
