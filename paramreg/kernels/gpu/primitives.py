"""The helper functions that generated kernels call.

They are not decorated with ``triton.jit``. The compiler wraps them, and the interpreter calls them
directly. So they must not call each other, or jitted functions such as ``tl.sum``.
"""

from typing import Any

import triton.language as tl


def add(a: Any, b: Any) -> Any:
    return a + b


def larger(a: Any, b: Any) -> Any:
    return tl.maximum(a, b)


def smaller(a: Any, b: Any) -> Any:
    return tl.minimum(a, b)


def either(a: Any, b: Any) -> Any:
    return a | b


def opaque(value: Any) -> Any:
    """Return an int32 unchanged, but hide from LLVM how it was computed. ptxas drops the move."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, True, 1)


def opaque_condition(value: Any) -> Any:
    """The same as ``opaque``, for a boolean."""
    return tl.inline_asm_elementwise("mov.pred $0, $1;", "=b,b", [value], tl.int1, True, 1)


def unchanged(value: Any) -> Any:
    return value


def widen_bfloat16(bits: Any) -> Any:
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


def narrow_bfloat16(value: Any) -> Any:
    """Round to nearest even by hand, because the interpreter's own cast truncates."""
    bits = value.to(tl.uint32, bitcast=True)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(value != value, 0x7FC0, nearest_even).to(tl.uint16)


FUNCTIONS = (add, larger, smaller, either, widen_bfloat16, narrow_bfloat16)
# Where there is no PTX, on AMD's GPUs and in the interpreter, `unchanged` stands in for these.
PTX_FUNCTIONS = (opaque, opaque_condition)
