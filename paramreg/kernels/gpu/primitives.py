"""The functions that generated kernels call.

They carry no ``triton.jit``: the compiler wraps them, and the interpreter calls them as they are.
So none may call another, nor a part of ``triton.language`` that is itself jitted, such as ``sum``.
"""

from typing import Any

import triton.language as tl


def add(a: Any, b: Any) -> Any:
    return a + b


def larger(a: Any, b: Any) -> Any:
    return tl.maximum(a, b)


def smaller(a: Any, b: Any) -> Any:
    return tl.minimum(a, b)


def widen_bfloat16(bits: Any) -> Any:
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


def narrow_bfloat16(value: Any) -> Any:
    """Round to nearest even by hand, because the interpreter's own cast truncates."""
    bits = value.to(tl.uint32, bitcast=True)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(value != value, 0x7FC0, nearest_even).to(tl.uint16)


FUNCTIONS = (add, larger, smaller, widen_bfloat16, narrow_bfloat16)
