"""Rewriting a kernel so that it loads and stores half-precision values as their bits.

LLVM's own half types do not vectorise on every CPU, but integer arithmetic does.
"""

import attrs
import torch

from paramreg.formats import HALF_DTYPES, halves
from paramreg.formats.int32 import Int32, bits_of, constant, select
from paramreg.kernels.cpu.compiler import Target
from paramreg.kernels.kernel import Kernel
from paramreg.rules.expression import Expr, in_order


def without_halves(kernel: Kernel, grad_dtype: torch.dtype, target: Target) -> Kernel:
    """Return an equivalent kernel in which every buffer has a dtype, and none is half precision."""
    conversions, new = _Conversions(target.converts_float16), dict[Expr, Expr]()
    # Both paths are rewritten together, so that they still share their row-level nodes.
    for node in in_order([*kernel.results, *(kernel.fast.results if kernel.fast else ())]):
        arguments = [new[argument] for argument in node.args]
        if node.op == "load":
            dtype = node.label.dtype or grad_dtype
            load = node.label._replace(dtype=torch.int16 if dtype in HALF_DTYPES else dtype).load()
            new[node] = conversions.widened(Int32(load), dtype) if dtype in HALF_DTYPES else load
        elif node.op == "rounded":
            new[node] = conversions.widened(
                conversions.narrowed(arguments[0], node.label), node.label
            )
        else:
            new[node] = Expr(node.op, *arguments, label=node.label, per=node.stated_per)

    def rewrite(path: Kernel) -> Kernel:
        path, stores = path.with_results(new[result] for result in path.results), {}
        for buffer, value in path.stores.items():
            if buffer.dtype is not None and buffer.dtype in HALF_DTYPES:
                value = conversions.narrowed(value, buffer.dtype).node
                buffer = buffer._replace(dtype=torch.int16)
            stores[buffer] = value
        return attrs.evolve(path, stores=stores, fast=path.fast and rewrite(path.fast))

    return rewrite(kernel)


@attrs.frozen
class _Conversions:
    has_float16_instructions: bool

    def widened(self, bits: Int32, dtype: torch.dtype) -> Expr:
        if dtype == torch.float16 and self.has_float16_instructions:
            return Expr("from_float16", bits.node)
        return halves.from_half(bits, None, dtype, 0)

    def narrowed(self, value: Expr, dtype: torch.dtype) -> Int32:
        """Return the bits of the nearest half-precision value. Ties go to the even one."""
        bits, is_nan = bits_of(value), value != value
        if dtype == torch.bfloat16:
            return select(is_nan, 0xFFFF, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16)
        if self.has_float16_instructions:
            return Int32(Expr("to_float16", value))
        magnitude = bits & 0x7FFFFFFF
        normal = (magnitude + ((magnitude >> 13) & 1) + (0xFFF - (112 << 23))) >> 13
        # Near 0.5, float32 has the spacing of float16's denormals, so this addition rounds.
        denormal = bits_of(abs(value) + 0.5) - (126 << 23)
        rounded = select(magnitude < 113 << 23, denormal, normal.clamp_max(0x7C00))
        sign = constant(0) - ((bits >> 16) & 0x8000)  # extended to 32 bits, as after a load
        return select(is_nan, 0x7E00, rounded) | sign
