"""The narrow number formats, as symbolic arithmetic that every backend runs alike.

All of them are part of the checkpoint format, so none can change. ``noise`` is 16 random bits.
Narrowing adds it below the last bit that is kept and then truncates, which rounds without bias.
"""

from typing import NamedTuple

import torch

from paramreg.formats.int32 import (
    Int32,
    bits_of,
    constant,
    select,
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


def from_bfloat16(stored: Int32) -> Expr:
    return (stored << 16).as_float()


def to_bfloat16(value: Expr, noise: Int32) -> Int32:
    return select(value != value, -1, bits_of(value) + noise) >> 16  # a NaN could carry into zero


def from_half(param: Int32, extra: Int32 | None, dtype: torch.dtype, extra_bits: int) -> Expr:
    """The value of a half parameter's bits, and of the signed ``extra`` bits below them.

    Zero, infinity and NaN ignore the extra bits, which an outside write may have left behind.
    """
    spare, infinity = (16, 0x7F80) if dtype == torch.bfloat16 else (13, 0x7C00)
    size = param & 0x7FFF
    place = (param if dtype == torch.bfloat16 else size) << spare
    if extra is not None:
        is_ordinary = (size > 0) & (size < infinity)
        place += select(is_ordinary, extra << (spare - extra_bits), 0)
    if dtype == torch.float16:
        subnormal = bits_of((place + bits_of(_SMALLEST_FLOAT16)).as_float() - _SMALLEST_FLOAT16)
        normal = place + select(size < infinity, 112 << 23, 224 << 23)
        place = select(place < 1 << 23, subnormal, normal) | (param & _SIGN)
    return place.as_float() if extra is None else place.as_decoded()


def to_half(value: Expr, noise: Int32, dtype: torch.dtype, extra_bits: int) -> tuple[Int32, Int32]:
    """A half parameter's bits, and the extra bits that lead from there to ``value``.

    With extra bits the parameter is the nearest half value, and ties round away from zero.
    """
    place, spare = bits_of(value), 16
    if dtype == torch.float16:
        # float16's bits with 13 more below them. Beside 2**-14, float32 is spaced evenly too.
        subnormal = bits_of(abs(value) + _SMALLEST_FLOAT16) - bits_of(_SMALLEST_FLOAT16)
        normal = (place & _SIZE) - (112 << 23)
        place, spare = select(abs(value) < _SMALLEST_FLOAT16, subnormal, normal), 13
    dropped = spare - extra_bits
    if dropped:
        place += noise >> (16 - dropped)
    param = (place + (1 << (spare - 1)) if extra_bits else place) >> spare
    if dtype == torch.float16:
        param = param.clamp_max(0x7C00) | ((bits_of(value) >> 16) & 0x8000)
    return select(value != value, -1, param), place >> dropped


class _Grid(NamedTuple):
    """The sizes that a block's codes stand for: ``start + level * spacing`` as float32 bits.

    Level 0 is zero, and level ``mask`` is anything not finite. A block that holds a negative value
    gives its codes' top bit to the sign, and stores ``size + offset``, so that its levels run
    evenly down to zero. Elsewhere level 1 is the smallest size, and only zero becomes zero: a
    second moment that rounded to it would make the step explode.
    """

    signed: Expr
    mask: Int32
    offset: Expr
    start: Int32
    spacing: Int32

    @classmethod
    def of(cls, ends: Int32) -> "_Grid":
        """``ends`` holds two bfloat16: the top of the grid, then its foot or minus its offset."""
        signed, low = (ends & 0x8000) > 0, (ends & 0x7FFF) << 16
        offset = ops.where(signed, low.as_float(), 0)
        span = (bits_of((ends & 0x7FFF0000).as_float() + offset) - low).to_float()
        # A little wide, so that rounding cannot carry the largest size past the last level.
        spacing = truncated(span * ops.where(signed, 1 / 125.999, 1 / 252.999)) + 1
        start = select(signed, low, low - spacing)
        return cls(signed, select(signed, 127, 255), offset, start, spacing)


def from_codes(codes: Int32, ends: Int32) -> Expr:
    """The value of an 8-bit code in a block with these ends."""
    grid = _Grid.of(ends)
    level = codes & grid.mask
    size = bits_of((level * grid.spacing + grid.start).as_float() - grid.offset)
    size = select(level.equals(grid.mask), _INFINITY, select(level.equals(0), 0, size))
    return (size | (codes & select(grid.signed, _SIGN, 0))).as_decoded()


def to_codes(value: Expr, noise: Int32) -> tuple[Int32, Int32]:
    """The 8-bit code of a value, and the ends of its block. Denormal numbers become zero."""
    size, is_negative = bits_of(abs(value)), value < 0
    # Each sum wraps around for the sizes that must not count: the huge, and the denormal.
    largest = (size + (_SIGN - _HUGE)).block_max() - (_SIGN - _HUGE)
    smallest = (size + (_SIGN - _TINY)).block_min() - (_SIGN - _TINY)
    signed = select(is_negative, -1, 0).block_min() < 0
    high = select((largest < _TINY) | (largest > _HUGE), 0, (largest + 0xFFFF) >> 16)
    # A second moment changes slowly, and each move of its grid would add an error to all of it.
    high = select(signed, high, (high + _OCTAVE // 2 - 1) & -(_OCTAVE // 2))
    low = select(signed, (smallest >> 16) + 3 * _OCTAVE, (smallest >> 16) & -(_OCTAVE // 2))
    low = select(smallest < _TINY, high, low).clamp_max(high)
    low = low.clamp_min(high - select(signed, 24 * _OCTAVE, 48 * _OCTAVE))
    ends = (high << 16) | low | select(signed, 0x8000, 0)

    grid, unit = _Grid.of(ends), 1 << 16  # levels have 16 bits of fraction, to meet the noise
    above = (bits_of(abs(value) + grid.offset) - grid.start).to_float()
    level = above * (unit / grid.spacing.to_float())
    least, most = ops.where(signed, 0, unit), (grid.mask << 16).to_float()
    level = ops.where(level > least, level, least)
    code = (truncated(ops.where(level < most, level, most)) + noise) >> 16
    return select(size < _TINY, 0, code) | select(is_negative, 128, 0), ends
