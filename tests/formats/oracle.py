"""The stored formats of release e4a91e5 in plain NumPy. This shares no code with paramreg.

Integers are int64 arrays that hold unsigned bits. Every matrix has the shape (rows, columns).
"""

import hashlib

import numpy as np

BLOCK = 128
TINY, HUGE = 0x00800000, 0x7E800000


def bits(values):
    return np.asarray(values, np.float32).view(np.uint32).astype(np.int64)


def floats(integers):
    return (integers % 2**32).astype(np.uint32).view(np.float32)


def signed(integers, width):
    return (integers + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)


def keys_of(seed, name):
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    return [int(key) for key in np.frombuffer(digest, "<u4")]


def hashed(index, first_key, second_key):
    x = (index + first_key) % 2**32
    for shift, key, factor in (
        (16, 0, 0x21F0AAAD),
        (15, second_key, 0x735A2D97),
        (15, 0, 0x21F0AAAD),
    ):
        x = (x ^ (x >> shift) ^ key) * factor % 2**32
    return x ^ (x >> 16)


def noise(index, keys, step, stream):
    """The 16 random bits of the master (stream 0), or of a piece of state."""
    slope = hashed(step, keys[1], keys[0]) | 1
    x = (index * slope + hashed(step, keys[0] ^ 0x5BD1E995, keys[1])) % 2**32
    if stream >= 3:
        return x * (hashed(stream, 0x2545F491, 0x4F6CDD1D) | 1) % 2**32 >> 16
    return x // [256, 65536, 1][stream] % 65536


def half_values(param, is_bfloat16):
    if is_bfloat16:
        return floats(param << 16)
    return param.astype(np.uint16).view(np.float16).astype(np.float32)


def read_master(param, extra, is_bfloat16, extra_bits):
    """The extra bits are a signed fraction of the last place, counted away from zero."""
    plain = half_values(param, is_bfloat16)
    if not extra_bits:
        return plain
    extra = signed(extra, extra_bits)
    if is_bfloat16:
        full = floats((param << 16) + extra * 2 ** (16 - extra_bits))
    else:
        # Count in 256ths of float16's last place, which is halved just below a power of two.
        exponent, fraction = np.divmod((param & 0x7FFF) * 256 + extra, 1024 * 256)
        mantissa = fraction / (1024 * 256) + (exponent > 0)
        full = np.copysign(mantissa * 2.0 ** (np.maximum(exponent, 1) - 15), plain)
    return np.where(np.isfinite(plain) & (plain != 0), full, plain).astype(np.float32)


def write_master(values, random, is_bfloat16, extra_bits):
    """Return the parameter's bits and the extra bits."""
    fine, below = bits(values), 16
    if not is_bfloat16:
        small = np.rint(np.minimum(np.nan_to_num(abs(values)), 1).astype(float) * 2**37)
        large = bits(abs(values)) - (112 << 23)
        fine, below = np.where(abs(values) < 2**-14, small.astype(np.int64), large), 13
    lost = below - extra_bits
    fine = fine + (random >> (16 - lost))
    param = (fine + (2 ** (below - 1) if extra_bits else 0)) >> below
    if not is_bfloat16:
        param = np.minimum(param, 0x7C00) + 0x8000 * np.signbit(values)
    return np.where(np.isnan(values), 0xFFFF, param), (fine >> lost) % 2**extra_bits


def write_16_bit_state(values, random):
    rounded = (np.where(abs(values) < 2**-126, 0, bits(values)) + random) >> 16
    return np.where(np.isnan(values), 0xFFFF, rounded)


def _levels(bounds, columns):
    bounds = np.repeat(bounds, BLOCK, axis=1)[:, :columns]
    has_sign, low, high = bounds & 0x8000 > 0, (bounds & 0x7FFF) << 16, bounds & 0x7FFF0000
    offset = floats(low * has_sign)
    extent = (bits(floats(high) + offset) - low).astype(np.float32)
    share = np.where(has_sign, 1 / 125.999, 1 / 252.999).astype(np.float32)
    spacing = (extent * share).astype(np.int64) + 1
    return has_sign, offset, np.where(has_sign, low, low - spacing), spacing


def read_8_bit_state(codes, bounds):
    has_sign, offset, start, spacing = _levels(bounds, codes.shape[1])
    level, highest = np.where(has_sign, codes % 128, codes), np.where(has_sign, 127, 255)
    values = np.select(
        [level == 0, level == highest], [0, np.inf], floats(start + level * spacing) - offset
    )
    return np.where(level < codes, -values, values).astype(np.float32)


def _block_bounds(block):
    magnitudes, has_sign = bits(abs(block)), (block < 0).any()
    largest = max(magnitudes[magnitudes < HUGE].tolist() or magnitudes.tolist())
    high = -(-largest // 65536) if TINY <= largest <= HUGE else 0
    high = high if has_sign else -(-high // 64) * 64
    low, normal = high, magnitudes[magnitudes >= TINY]
    if normal.size:
        smallest = int(normal.min()) >> 16
        low = min(smallest + 3 * 128 if has_sign else smallest // 64 * 64, high)
    return high << 16 | max(low, high - (24 if has_sign else 48) * 128) | 0x8000 * int(has_sign)


def write_8_bit_state(values, random):
    """Return the codes and the bounds."""
    starts = range(0, values.shape[1], BLOCK)
    bounds = np.array([[_block_bounds(row[i : i + BLOCK]) for i in starts] for row in values])
    has_sign, offset, start, spacing = _levels(bounds, values.shape[1])
    # The release subtracted in 32 bits, and so lost one NaN, 0x7FFFFFFF, when `start` was -1.
    distance = (bits(abs(values) + offset) - start).astype(np.float32)
    position = distance * (np.float32(65536) / spacing.astype(np.float32))
    position = np.clip(position, 65536 * ~has_sign, 65536 * np.where(has_sign, 127, 255))
    level = (position.astype(np.int64) + random) >> 16
    return np.where(abs(values) < 2**-126, 0, level) | 128 * (values < 0), bounds
