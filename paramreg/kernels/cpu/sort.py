"""Ordering a sparse gradient's entries by row, so that a kernel visits each row once."""

import functools
from typing import Any

import numpy as np

from paramreg.kernels.cpu.compiler import compile_function
from paramreg.kernels.cpu.primitives import int64_at

_ENTRIES_PER_PART = 1 << 16
_MAX_PART_BITS = 4
_MAX_DIGIT_BITS = 11


def sort_tasks(indices: int, order: int, count: int, rows: int) -> list[tuple[int, ...]]:
    """Return the arguments of the tasks that sort one table's ``count`` indices into ``order``.

    A long list is split by the rows' lowest bits, so that one table keeps many threads busy. The
    last argument of a task is set to 1 if an index is out of range.
    """
    part_bits = min((count // _ENTRIES_PER_PART).bit_length(), _MAX_PART_BITS)
    row_bits = max(rows - 1, 0).bit_length()
    shared = (indices, order, count, rows, row_bits, part_bits)
    return [(*shared, part, 0) for part in range(1 << part_bits)]


@functools.cache
def sort_kernel() -> Any:
    return compile_function(_sort_part)


def _sort_part(arguments: int, task: int) -> None:
    """Write ``row << 32 | entry`` for one part's entries. A radix sort keeps repeats in order."""
    given = int64_at(arguments + task * 64)
    indices, count, rows = int64_at(given[0]), given[2], given[3]
    row_bits, part_bits, part = given[4], given[5], given[6]
    part_mask = (1 << part_bits) - 1

    before, size, outside = 0, 0, False
    for entry in range(count):
        row = indices[entry]
        before += (row & part_mask) < part
        size += (row & part_mask) == part
        outside |= (row < 0) | (row >= rows)
    given[7] = outside

    spare = np.empty(size + 1, np.int64)
    source, target = int64_at(np.int64(spare.ctypes.data)), int64_at(given[1] + before * 8)
    filled = 0
    for entry in range(count):
        source[filled] = indices[entry] << 32 | entry
        filled += (indices[entry] & part_mask) == part

    bits_left = max(row_bits - part_bits, 1)
    passes = -(-bits_left // _MAX_DIGIT_BITS)
    digit_bits = -(-bits_left // passes)
    digit_mask = (1 << digit_bits) - 1
    starts = np.empty(digit_mask + 2, np.int64)
    for done in range(passes):
        shift = 32 + part_bits + done * digit_bits
        for digit in range(digit_mask + 2):
            starts[digit] = 0
        for i in range(size):
            starts[((source[i] >> shift) & digit_mask) + 1] += 1
        for digit in range(digit_mask):
            starts[digit + 1] += starts[digit]
        for i in range(size):
            digit = (source[i] >> shift) & digit_mask
            target[starts[digit]] = source[i]
            starts[digit] += 1
        source, target = target, source
    if passes % 2 == 0:
        for i in range(size):
            target[i] = spare[i]
    spare[0] = 0  # numba frees an array after its last use, even if pointers into it remain
