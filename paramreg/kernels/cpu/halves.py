"""Rewriting a kernel so that it sees half values as words, which LLVM vectorises on every CPU."""

import attrs
import torch

from paramreg.formats import HALF_DTYPES, halves
from paramreg.formats.int32 import Int32, bits_of, select
from paramreg.kernels.cpu.compiler import cpu_features
from paramreg.kernels.kernel import Kernel
from paramreg.rules.expression import Expr, in_order, rewritten


def without_halves(kernel: Kernel, grad_dtype: torch.dtype) -> Kernel:
    """The same kernel, in which every buffer has a dtype, and none a half one."""
    new: dict[Expr, Expr] = {}
    for node in in_order(kernel.results):
        if node.op == "load":
            dtype = node.label.dtype or grad_dtype
            load = node.label._replace(dtype=torch.int16 if dtype in HALF_DTYPES else dtype).load()
            new[node] = _widened(Int32(load), dtype) if dtype in HALF_DTYPES else load
        elif node.op == "rounded":
            (value,) = rewritten(node.args, new.get)
            new[node] = _widened(_narrowed(value, node.label), node.label)
    kernel, stores = kernel.with_results(rewritten(kernel.results, new.get)), {}
    for buffer, value in kernel.stores.items():
        if buffer.dtype is not None and buffer.dtype in HALF_DTYPES:
            value = _narrowed(value, buffer.dtype).node
            buffer = buffer._replace(dtype=torch.int16)
        stores[buffer] = value
    return attrs.evolve(kernel, stores=stores)


def _converts_float16() -> bool:
    """Without the instructions, LLVM would call a library function that is not linked."""
    return not {"+f16c", "+fp-armv8"}.isdisjoint(cpu_features().split(","))


def _widened(bits: Int32, dtype: torch.dtype) -> Expr:
    if dtype == torch.float16 and _converts_float16():
        return Expr("from_float16", bits.node)
    return halves.from_half(bits, None, dtype, 0)


def _narrowed(value: Expr, dtype: torch.dtype) -> Int32:
    """The bits of the nearest half value; of two, the even one."""
    bits = bits_of(value)
    if dtype == torch.bfloat16:
        return select(value != value, 0xFFFF, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16)
    if _converts_float16():
        return Int32(Expr("to_float16", value))
    size = bits & 0x7FFFFFFF
    normal = (size + ((size >> 13) & 1) + (0xFFF - (112 << 23))) >> 13
    # Beside 0.5, float32 steps by float16's smallest number, so the addition does the rounding.
    subnormal = bits_of(abs(value) + 0.5) - (126 << 23)
    rounded = select(size < 113 << 23, subnormal, normal.clamp_max(0x7C00))
    return select(value != value, 0x7E00, rounded) | ((bits >> 16) & 0x8000)
