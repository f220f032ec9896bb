"""Conversions between float32 and the two half-precision dtypes, written on their bits.

``noise`` is 16 random bits. Adding it below the last bit that is kept, and then truncating, is
stochastic rounding, which has no bias.
"""

import torch

from paramreg.formats.int32 import Int32, bits_of, constant, select, shortcut
from paramreg.rules.expression import Expr

HALF_DTYPES = (torch.float16, torch.bfloat16)
ROUND_TO_NEAREST = constant(0x8000)  # pass this as the noise

SIGN_BIT, MAGNITUDE_BITS = 0x80000000, 0x7FFFFFFF
_EXPONENT_BITS = 0x7F800000
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
_EXPONENT_SHIFT = 112 << 23  # the difference between the exponent biases of float32 and float16


def from_bfloat16(stored: Int32) -> Expr:
    return (stored << 16).as_float()


def to_bfloat16(value: Expr, noise: Int32) -> Int32:
    """Return the bits of a piece of state. Denormal numbers become zero."""
    bits = select((bits_of(value) & _EXPONENT_BITS).equals(0), 0, bits_of(value))
    return _keeping_nan(value, (bits + noise) >> 16)


def from_half(param: Int32, extra: Int32 | None, dtype: torch.dtype, extra_bits: int) -> Expr:
    """Decode a half-precision parameter, and the signed ``extra`` bits that extend its mantissa.

    Zero, infinity and NaN ignore the extra bits, which may be stale after an outside write.
    """
    spare_bits, infinity = (16, 0x7F80) if dtype == torch.bfloat16 else (13, 0x7C00)
    magnitude = param & 0x7FFF
    bits = (param if dtype == torch.bfloat16 else magnitude) << spare_bits
    if extra is not None:
        unsigned, limit = bits & MAGNITUDE_BITS, infinity << spare_bits
        added = select(unsigned.equals(0), 0, extra << (spare_bits - extra_bits))
        bits += shortcut(select(unsigned < limit, added, 0), added, unsigned < limit)
    if dtype == torch.float16:
        smallest = _SMALLEST_NORMAL_FLOAT16
        denormal = bits_of((bits + bits_of(smallest)).as_float() - smallest)
        normal = bits + select(magnitude < infinity, _EXPONENT_SHIFT, 2 * _EXPONENT_SHIFT)
        bits = select(bits < 1 << 23, denormal, normal) | (param & SIGN_BIT)
    return bits.as_float() if extra is None else bits.as_decoded()


def to_half(value: Expr, noise: Int32, dtype: torch.dtype, extra_bits: int) -> tuple[Int32, Int32]:
    """Return the bits of a half-precision parameter, and the extra bits that complete ``value``.

    With extra bits, the parameter is the nearest half value, and ties round away from zero.
    """
    bits, spare_bits = bits_of(value), 16
    if dtype == torch.float16:
        # Build float16's bits with 13 more below them. Adding 2**-14 aligns the denormals.
        smallest = _SMALLEST_NORMAL_FLOAT16
        denormal = bits_of(abs(value) + smallest) - bits_of(smallest)
        normal = (bits & MAGNITUDE_BITS) - _EXPONENT_SHIFT
        bits, spare_bits = select(abs(value) < smallest, denormal, normal), 13
    dropped_bits = spare_bits - extra_bits
    if dropped_bits:
        bits += noise >> (16 - dropped_bits)
    param = (bits + (1 << (spare_bits - 1)) if extra_bits else bits) >> spare_bits
    if dtype == torch.float16:
        param = param.clamp_max(0x7C00) | ((bits_of(value) >> 16) & 0x8000)
    return _keeping_nan(value, param), bits >> dropped_bits


def rounded(value: Expr, noise: Int32, dtype: torch.dtype, extra_bits: int) -> Expr:
    """Return what ``from_half`` gives for the results of ``to_half``, for measuring an update.

    In bfloat16, it differs for values that round to zero or to infinity.
    """
    if dtype == torch.float16:
        param, extra = to_half(value, noise, dtype, extra_bits)
        stored_extra = _sign_extended(extra, extra_bits) if extra_bits else None
        return from_half(_sign_extended(param, 16), stored_extra, dtype, extra_bits)
    if extra_bits == 16:
        return value
    bits = (bits_of(value) + (noise >> extra_bits)) & -(1 << (16 - extra_bits))
    return shortcut(select(value != value, bits_of(value), bits), bits, value == value).as_float()


def _sign_extended(value: Int32, bits: int) -> Int32:
    """Return what a load gives after the low ``bits`` of an integer were stored."""
    sign = 1 << (bits - 1)
    return ((value + sign) & (2 * sign - 1)) - sign


def _keeping_nan(value: Expr, rounded: Int32) -> Int32:
    """Store a NaN as all ones, because rounding its bits could carry over and give zero."""
    return shortcut(select(value != value, 0xFFFF, rounded), rounded, value == value)
