"""The narrow number formats, as symbolic arithmetic that every backend runs alike.

All of them are part of the checkpoint format, so none can change. ``noise`` is 16 random bits.
Narrowing adds it below the last bit that is kept and then truncates, which rounds without bias.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from paramreg.kernels.capacity import element_hash
from paramreg.kernels.words import (
    Word,
    bits_of,
    choose,
    constant,
    element_index,
    tensor_word,
    truncated,
)
from paramreg.rules import ops
from paramreg.rules.expression import Expr

EXTRA_DTYPES = {"extra16": torch.int16, "extra8": torch.int8}
NEAREST = constant(0x8000)  # in place of noise

_SIGN, _SIZE, _INFINITY = 0x80000000, 0x7FFFFFFF, 0x7F800000
_SMALLEST_FLOAT16 = 2.0**-14  # that is normal


class Noise:
    """Random bits from a hash of the seed, the parameter's name, its step and the index."""

    def __init__(self) -> None:
        mixed = (element_index() + tensor_word("noise0")) * 0x9E3779B1
        mixed = (mixed ^ (mixed >> 15) ^ tensor_word("noise1")) * 0x85EBCA6B
        self._hash = mixed ^ (mixed >> 13)

    def stream(self, number: int) -> Word:
        """The element's 16 bits for one use: 0 for its master, and from 1 for its state."""
        return (self._hash * (element_hash(number, 0x2545F491, 0x4F6CDD1D) | 1)) >> 16

    @staticmethod
    def words(keys: np.ndarray, steps: np.ndarray) -> dict[str, Any]:
        """The host's part of the hash, for tensors with these mask keys and step counts."""
        first, second = keys.T
        return {
            "noise0": element_hash(steps, second, first),
            "noise1": element_hash(steps, first ^ 0x5BD1E995, second),
        }


def from_bfloat16(stored: Word) -> Expr:
    return (stored << 16).as_float()


def to_bfloat16(value: Expr, noise: Word) -> Word:
    return choose(value != value, 0x7FC0, (bits_of(value) + noise) >> 16)


def from_half(param: Word, extra: Word | None, dtype: torch.dtype, extra_bits: int) -> Expr:
    """The value of a half parameter's bits, and of the signed ``extra`` bits below them.

    Zero, infinity and NaN ignore the extra bits, which an outside write may have left behind.
    """
    spare, infinity = (16, 0x7F80) if dtype == torch.bfloat16 else (13, 0x7C00)
    size = param & 0x7FFF
    place = (param if dtype == torch.bfloat16 else size) << spare
    if extra is not None:
        is_ordinary = (size > 0) & (size < infinity)
        place += choose(is_ordinary, extra << (spare - extra_bits), 0)
    if dtype == torch.bfloat16:
        return place.as_float()
    subnormal = bits_of((place + bits_of(_SMALLEST_FLOAT16)).as_float() - _SMALLEST_FLOAT16)
    normal = place + choose(size < infinity, 112 << 23, 224 << 23)
    return (choose(place < 1 << 23, subnormal, normal) | (param & _SIGN)).as_float()


def to_half(value: Expr, noise: Word, dtype: torch.dtype, extra_bits: int) -> tuple[Word, Word]:
    """A half parameter's bits, and the extra bits that lead from there to ``value``.

    With extra bits the parameter is the nearest half value, and ties round away from zero.
    """
    place, spare = bits_of(value), 16
    if dtype == torch.float16:
        # float16's bits with 13 more below them. Beside 2**-14, float32 is spaced evenly too.
        subnormal = bits_of(abs(value) + _SMALLEST_FLOAT16) - bits_of(_SMALLEST_FLOAT16)
        normal = (place & _SIZE) - (112 << 23)
        place, spare = choose(abs(value) < _SMALLEST_FLOAT16, subnormal, normal), 13
    dropped = spare - extra_bits
    if dropped:
        place += noise >> (16 - dropped)
    param = (place + (1 << (spare - 1)) if extra_bits else place) >> spare
    if dtype == torch.float16:
        param = param.at_most(0x7C00) | ((bits_of(value) >> 16) & 0x8000)
    return choose(value != value, 0x7FFF, param), place >> dropped


class _Grid(NamedTuple):
    """The sizes that a block's codes stand for, evenly spaced in their float32 bits.

    Code 0 is zero, codes 1 to ``mask - 1`` are the grid, and ``mask`` is anything not finite. A
    block that holds a negative value gives its codes' top bit to the sign.
    """

    signed: Expr
    mask: Word
    low: Word
    spacing: Word

    @classmethod
    def of(cls, ends: Word) -> "_Grid":
        """``ends`` holds two bfloat16: the largest size, and below it the smallest, with a sign."""
        signed, low = (ends & 0x8000) > 0, (ends & 0x7FFF) << 16
        span = ((ends & 0x7FFF0000) - low).to_real()
        spacing = truncated(span * ops.where(signed, 1 / 125, 1 / 253)).at_least(1)
        return cls(signed, choose(signed, 127, 255), low, spacing)


def from_codes(codes: Word, ends: Word) -> Expr:
    """The value of an 8-bit code in a block with these ends."""
    grid = _Grid.of(ends)
    level = codes & grid.mask
    size = level * grid.spacing + (grid.low - grid.spacing)
    size = choose(level.equals(grid.mask), _INFINITY, choose(level > 0, size, 0))
    return (size | ((codes ^ level) << 24)).as_float()


def to_codes(value: Expr, noise: Word) -> tuple[Word, Word]:
    """The 8-bit code of a value that is not denormal, and the ends of its block."""
    size = bits_of(value) & _SIZE
    is_finite, sign = size < _INFINITY, choose(value < 0, 128, 0)
    high = ((choose(is_finite, size, 0).block_max() + 0xFFFF) >> 16).at_most(0x7F7F)
    smallest = ((size - 1) & _SIZE).block_min() + 1  # zero wraps around, and so does not count
    signed = sign.block_max() > 0
    low = (smallest >> 16).at_most(high).at_least(high - choose(signed, 16 << 7, 40 << 7))
    ends = (high << 16) | low | choose(signed, 0x8000, 0)

    grid = _Grid.of(ends)
    on_grid = (size - grid.low).to_real() * (1 / grid.spacing.to_real()) + 1
    # A second moment must never become zero, or the step explodes. A first moment must be able to.
    share, least = size.as_float() * (1 / grid.low.as_float()), ops.where(signed, 0, 1)
    level = ops.where(size < grid.low, ops.where(share > least, share, least), on_grid)
    top = (grid.mask - 1).to_real()
    code = truncated(ops.where(level < top, level, top) + noise.to_real() * 2.0**-16)
    return choose(is_finite, choose(size > 0, code, 0), grid.mask) | sign, ends
