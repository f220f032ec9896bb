"""The arithmetic of 8-bit state: one code for each element, and bounds for each block.

A code stands for a level, and the levels are evenly spaced in the bits of a float32, which makes
them roughly logarithmic. Level 0 is zero, and the highest level stands for infinity and NaN.

A block with a negative value is *signed*. Its codes use their top bit for the sign, and encode
``magnitude + offset``, so that the levels run smoothly down to zero. In an unsigned block only zero
gets level 0, because a second moment that was rounded to zero would make the step explode.

A block's bounds are two bfloat16 values in one int32. The high half is the upper bound. The low
half is the lower bound of an unsigned block, or minus the offset of a signed one.

``non_negative`` says that negative values are not expected, as in a second moment. It only chooses
which blocks take the fast path, and never changes a result.
"""

from typing import NamedTuple

from paramreg.formats.halves import MAGNITUDE_BITS, SIGN_BIT
from paramreg.formats.int32 import Int32, bits_of, select, shortcut, truncated
from paramreg.rules import ops
from paramreg.rules.expression import Expr

BLOCK = 128  # elements, counted from the start of each row

_INFINITY = 0x7F800000
_TINY, _HUGE = 0x00800000, 0x7E800000  # the bits of 2**-126 and 2**126, the range of the codes
_OCTAVE = 1 << 7  # a factor of two, in the bits of a bfloat16
_LEVEL = 1 << 16  # while encoding, levels have 16 fractional bits, to which the noise is added


class _Levels(NamedTuple):
    """A block's levels: level ``n`` is the float32 with the bits ``start + n * spacing``."""

    signed: Expr
    highest: Int32
    offset: Expr
    start: Int32
    spacing: Int32

    @classmethod
    def between(cls, bounds: Int32) -> "_Levels":
        signed, low = (bounds & 0x8000) > 0, (bounds & 0x7FFF) << 16
        offset = ops.where(signed, low.as_float(), 0)
        extent = (bits_of((bounds & 0x7FFF0000).as_float() + offset) - low).to_float()
        # The spacing is slightly wide, so that no finite value is rounded up to the highest level.
        spacing = truncated(extent * ops.where(signed, 1 / 125.999, 1 / 252.999)) + 1
        start = select(signed, low, low - spacing)
        return cls(signed, select(signed, 127, 255), offset, start, spacing)

    def bits_at(self, level: Int32) -> Int32:
        return level * self.spacing + self.start

    def position_of(self, bits: Int32) -> Expr:
        """Return the level of these bits, in units of ``1 / _LEVEL``, raised to the lowest one."""
        # With bounds of zero, `start` is -1. CUDA's NaN, 0x7FFFFFFF, would then wrap around.
        distance = bits - self.start.clamp_min(0)
        position = distance.to_float() * (_LEVEL / self.spacing.to_float())
        lowest = ops.where(self.signed, 0, _LEVEL)
        return ops.where(position > lowest, position, lowest)


def decode(codes: Int32, bounds: Int32, non_negative: bool) -> Expr:
    """Return the value of a code in a block with these bounds."""
    levels = _Levels.between(bounds)
    level, sign = codes & levels.highest, codes & select(levels.signed, SIGN_BIT, 0)
    magnitude = bits_of(levels.bits_at(level).as_float() - levels.offset)
    magnitude = select(level.equals(0), 0, magnitude)
    general = select(level.equals(levels.highest), _INFINITY, magnitude) | sign
    if not non_negative:
        return shortcut(general, magnitude | sign, level < levels.highest).as_decoded()
    level = codes & 255
    fast = select(level.equals(0), 0, levels.bits_at(level))
    return shortcut(general, fast, ~levels.signed, level < 255).as_decoded()


def encode(value: Expr, noise: Int32, non_negative: bool) -> tuple[Int32, Int32]:
    """Return the code of a value and the bounds of its block. Denormal numbers become zero."""
    bounds = _bounds(*_extremes(value, non_negative))
    levels, bits, magnitude = _Levels.between(bounds), bits_of(value), bits_of(abs(value))
    position = levels.position_of(bits_of(abs(value) + levels.offset))
    last = (levels.highest << 16).to_float()
    level = (truncated(ops.where(position < last, position, last)) + noise) >> 16
    general = select(magnitude < _TINY, 0, level) | select(value < 0, 128, 0)

    # The conditions of `_extremes` hold here, so only zero has bits that are below its position.
    if non_negative:
        fast = (truncated(levels.position_of(bits)) + noise).clamp_max(bits) >> 16
    else:
        fast = (
            (truncated(position) + noise).clamp_max(magnitude) | ((bits >> 8) & 128 * _LEVEL)
        ) >> 16
    return shortcut(general, fast), bounds


def _extremes(value: Expr, non_negative: bool) -> tuple[Int32, Int32, Expr]:
    """Return the bits of the block's largest and smallest magnitudes, and whether it is signed.

    Only magnitudes in the range of the codes count. Adding a constant first makes the others wrap
    around, so that they lose the comparison.
    """
    bits, magnitude = bits_of(value), bits_of(abs(value))
    largest = (magnitude + (SIGN_BIT - _HUGE)).block_max() - (SIGN_BIT - _HUGE)
    smallest = (magnitude + (SIGN_BIT - _TINY)).block_min() - (SIGN_BIT - _TINY)
    sign = select(value < 0, -1, 0).block_min()

    # In an ordinary block, every value is a positive zero, or is in range and above 2**-125.
    if non_negative:
        magnitude, fast_largest = bits, (bits ^ SIGN_BIT).block_max() ^ SIGN_BIT  # as unsigned
        sign = shortcut(sign, 0, fast_largest > -1)
    else:
        fast_largest, least = magnitude.block_max(), bits.block_min()
        sign = shortcut(sign, least, ~least.equals(SIGN_BIT))
    non_zero = (magnitude + MAGNITUDE_BITS).block_min() - MAGNITUDE_BITS
    return (
        shortcut(largest, fast_largest, fast_largest < _HUGE),
        shortcut(smallest, non_zero, non_zero.equals(0) | (non_zero > 256 * _LEVEL)),
        sign < 0,
    )


def _bounds(largest: Int32, smallest: Int32, signed: Expr) -> Int32:
    high = select((largest < _TINY) | (largest > _HUGE), 0, (largest + 0xFFFF) >> 16)
    # Unsigned bounds move by half octaves. A second moment changes slowly, and every move of its
    # bounds adds a rounding error to all of its elements.
    high = select(signed, high, (high + _OCTAVE // 2 - 1) & -(_OCTAVE // 2))
    low = select(signed, (smallest >> 16) + 3 * _OCTAVE, (smallest >> 16) & -(_OCTAVE // 2))
    low = select(smallest < _TINY, high, low).clamp_max(high)
    low = low.clamp_min(high - select(signed, 24 * _OCTAVE, 48 * _OCTAVE))
    return (high << 16) | low | select(signed, 0x8000, 0)
