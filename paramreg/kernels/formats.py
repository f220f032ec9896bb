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
_TINY, _HUGE = 0x00800000, 0x7E800000  # the bits of 2**-126 and 2**126: the range of 8-bit codes
_OCTAVE = 1 << 7  # in the bits of a bfloat16
_SMALLEST_FLOAT16 = 2.0**-14  # that is normal


class Noise:
    """Random bits from a hash of the seed, the parameter's name, its step and the index.

    The hash is ``index * a + b``, with ``a`` and ``b`` drawn anew for each tensor and step. So an
    element's bits are uniform and independent over the steps, which is all that rounding needs.
    """

    def __init__(self) -> None:
        self._hash = element_index() * tensor_word("noise0") + tensor_word("noise1")

    def stream(self, number: int) -> Word:
        """The element's 16 bits for one use: 0 for its master, and from 1 for its state."""
        if number < 3:  # windows whose top bytes, which matter most, do not overlap
            return (self._hash >> (8, 16, 0)[number]) & 0xFFFF
        return (self._hash * (element_hash(number, 0x2545F491, 0x4F6CDD1D) | 1)) >> 16

    @staticmethod
    def words(keys: np.ndarray, steps: np.ndarray) -> dict[str, Any]:
        """The host's part of the hash, for tensors with these mask keys and step counts."""
        first, second = keys.T
        return {
            "noise0": element_hash(steps, second, first) | 1,
            "noise1": element_hash(steps, first ^ 0x5BD1E995, second),
        }


def from_bfloat16(stored: Word) -> Expr:
    return (stored << 16).as_float()


def to_bfloat16(value: Expr, noise: Word) -> Word:
    return choose(value != value, -1, bits_of(value) + noise) >> 16  # a NaN could carry into zero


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
    if dtype == torch.float16:
        subnormal = bits_of((place + bits_of(_SMALLEST_FLOAT16)).as_float() - _SMALLEST_FLOAT16)
        normal = place + choose(size < infinity, 112 << 23, 224 << 23)
        place = choose(place < 1 << 23, subnormal, normal) | (param & _SIGN)
    return place.as_float() if extra is None else place.as_decoded()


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
    return choose(value != value, -1, param), place >> dropped


class _Grid(NamedTuple):
    """The sizes that a block's codes stand for: ``start + level * spacing`` as float32 bits.

    Level 0 is zero, and level ``mask`` is anything not finite. A block that holds a negative value
    gives its codes' top bit to the sign, and stores ``size + offset``, so that its levels run
    evenly down to zero. Elsewhere level 1 is the smallest size, and only zero becomes zero: a
    second moment that rounded to it would make the step explode.
    """

    signed: Expr
    mask: Word
    offset: Expr
    start: Word
    spacing: Word

    @classmethod
    def of(cls, ends: Word) -> "_Grid":
        """``ends`` holds two bfloat16: the top of the grid, then its foot or minus its offset."""
        signed, low = (ends & 0x8000) > 0, (ends & 0x7FFF) << 16
        offset = ops.where(signed, low.as_float(), 0)
        span = (bits_of((ends & 0x7FFF0000).as_float() + offset) - low).to_real()
        # A little wide, so that rounding cannot carry the largest size past the last level.
        spacing = truncated(span * ops.where(signed, 1 / 125.999, 1 / 252.999)) + 1
        start = choose(signed, low, low - spacing)
        return cls(signed, choose(signed, 127, 255), offset, start, spacing)


def from_codes(codes: Word, ends: Word) -> Expr:
    """The value of an 8-bit code in a block with these ends."""
    grid = _Grid.of(ends)
    level = codes & grid.mask
    size = bits_of((level * grid.spacing + grid.start).as_float() - grid.offset)
    size = choose(level.equals(grid.mask), _INFINITY, choose(level.equals(0), 0, size))
    return (size | (codes & choose(grid.signed, _SIGN, 0))).as_decoded()


def to_codes(value: Expr, noise: Word) -> tuple[Word, Word]:
    """The 8-bit code of a value, and the ends of its block. Denormal numbers become zero."""
    size, is_negative = bits_of(abs(value)), value < 0
    # Each sum wraps around for the sizes that must not count: the huge, and the denormal.
    largest = (size + (_SIGN - _HUGE)).block_max() - (_SIGN - _HUGE)
    smallest = (size + (_SIGN - _TINY)).block_min() - (_SIGN - _TINY)
    signed = choose(is_negative, -1, 0).block_min() < 0
    high = choose((largest < _TINY) | (largest > _HUGE), 0, (largest + 0xFFFF) >> 16)
    # A second moment changes slowly, and each move of its grid would add an error to all of it.
    high = choose(signed, high, (high + _OCTAVE // 2 - 1) & -(_OCTAVE // 2))
    low = choose(signed, (smallest >> 16) + 3 * _OCTAVE, (smallest >> 16) & -(_OCTAVE // 2))
    low = choose(smallest < _TINY, high, low).at_most(high)
    low = low.at_least(high - choose(signed, 24 * _OCTAVE, 48 * _OCTAVE))
    ends = (high << 16) | low | choose(signed, 0x8000, 0)

    grid, unit = _Grid.of(ends), 1 << 16  # levels have 16 bits of fraction, to meet the noise
    above = (bits_of(abs(value) + grid.offset) - grid.start).to_real()
    level = above * (unit / grid.spacing.to_real())
    least, most = ops.where(signed, 0, unit), (grid.mask << 16).to_real()
    level = ops.where(level > least, level, least)
    code = (truncated(ops.where(level < most, level, most)) + noise) >> 16
    return choose(size < _TINY, 0, code) | choose(is_negative, 128, 0), ends
