"""Generates the Triton code that updates one tile, which is what a program holds in registers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch

from paramreg.kernels.gpu import arithmetic
from paramreg.kernels.gpu.arithmetic import type_name
from paramreg.kernels.gpu.source import FIRST_INT, KernelSource, SourceBuilder
from paramreg.kernels.kernel import Buffer, Kernel
from paramreg.kernels.table import field
from paramreg.rules.expression import ROW_REDUCTIONS, Expr, Per, in_order

TILE = 1024  # elements
WARP = 32  # threads

_INT_MIN, _INT_MAX = -(2**31), 2**31 - 1
_PER_TENSOR = (Per.RULE, Per.TENSOR)


class Writer(ABC):
    """Writes a kernel's source. A subclass splits tensors into tasks, and tasks into tiles.

    A subclass's loops define ``at``, the offsets of the tile's elements from the element ``first``,
    and ``inside``, the mask of those that exist. If the kernel works ``by_rows``, they also define
    ``column`` for each element, and ``row``, ``block`` and the mask ``live`` for each block or row.

    Attributes:
        tile: The shape of a tile.
        by_rows: Whether tiles follow the rows. If not, a tensor is one flat run of elements.
        block_axes: The axes of a tile that run along one block.
    """

    tile: tuple[int, ...]
    by_rows = True
    block_axes: tuple[int, ...] = (1,)

    def __init__(self, kernel: Kernel, grad_dtype: torch.dtype) -> None:
        self.kernel, self.dtype, self._grad_dtype = kernel, kernel.compute_dtype, grad_dtype
        results = [*kernel.results, *(kernel.fast.results if kernel.fast else ())]
        self.name = {node: f"v{number}" for number, node in enumerate(in_order(results))}

    @abstractmethod
    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the tasks of a launcher with this ``table`` and these ``TableLauncher.counts``."""

    @abstractmethod
    def write_task(self) -> None:
        """Write the loops over a task's tiles, after calling ``define_pointers``."""

    def are_aligned(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return which tensors start at a multiple of 16 bytes and have runs of 8 * n elements."""
        lengths = table[:, field("width")] if self.by_rows else counts
        addresses = table[:, [field(b) for b in self.kernel.buffers if b.per == Per.ELEMENT]]
        return (lengths % 8 == 0) & (addresses % 16 == 0).all(1)

    def source(self, aligned: bool) -> KernelSource:
        """Return the kernel for any tensor, or the faster one for those that ``are_aligned``.

        A single kernel with a branch for each case would need the registers of the slower one.
        """
        self.lines, self.aligned = SourceBuilder(), aligned
        lines, kernel = self.lines, self.kernel
        with lines.task():
            if self.by_rows:
                lines.read_fields("height", "width")
                lines.add(f"length = {self.multiple_of_8('width')}")
            for total in kernel.totals:
                lines.start_total(total)
            self.write_task()
            for k, total in enumerate(kernel.totals):
                lines.store_total(total, f"partials + number * {len(kernel.totals)} + {k}")
        return KernelSource(lines.text(), self.warps())

    def define_pointers(self, first: str, first_block: str) -> None:
        """Point to the element ``first`` and the block ``first_block`` in each buffer.

        Also compute the values that are the same for the whole tensor, which may load from them.
        """
        lines = self.lines
        for buffer in self.kernel.buffers:
            dtype, address = self.dtype_of(buffer), f"tl.load(fields + {field(buffer)})"
            offset = {Per.ELEMENT: first, Per.BLOCK: first_block}.get(buffer.per, "0")
            kind = f"tl.pointer_type({type_name(dtype)})"
            pointer = f"({address} + {offset} * {dtype.itemsize}).to({kind})"
            if self.aligned and buffer.per == Per.ELEMENT:
                pointer = f"tl.multiple_of({pointer}, {min(16, self.vector() * dtype.itemsize)})"
            lines.add(f"buffer{buffer.place} = {pointer}")
        lines.read_fields("first_index")
        lines.add(f"index_of_first = (first_index + {first}).to(tl.int32)")
        self.compute(node for node in self.name if node.per in _PER_TENSOR)

    def element_index(self) -> str:
        """Return the low 32 bits of each element's index in the full tensor."""
        # If LLVM saw the sum, it would keep a register for each of a thread's elements.
        last_bits = f"(tl.arange(0, {self.tile[-1]}) & 7)"
        return f"opaque(index_of_first + at.to(tl.int32) - {last_bits}) + {last_bits}"

    def multiple_of_8(self, value: str) -> str:
        """Return ``value`` so that, for aligned tensors, Triton sees that it is a multiple of 8."""
        return f"(({value}) >> 3) * 8" if self.aligned else value

    def vector(self) -> int:
        """Return how many consecutive elements a thread accesses at once.

        It is the same for all buffers, and at most 16 bytes of any that is stored. Otherwise Triton
        would pass the values through shared memory between the loads and the stores.
        """
        sizes = [buffer.item_bytes for buffer in self.kernel.stores if buffer.per == Per.ELEMENT]
        return 8 if self.aligned and max(sizes, default=0) <= 2 else 4

    def warps(self) -> int:
        return min(math.prod(self.tile) // (WARP * self.vector()), 8)

    def dtype_of(self, buffer: Buffer) -> torch.dtype:
        return buffer.dtype or self._grad_dtype

    def compute(self, results: Iterable[Expr]) -> None:
        """Define these values. Loads come first, so that all of them are in flight together."""
        nodes = (n for n in in_order(results, ROW_REDUCTIONS) if n.op not in ROW_REDUCTIONS)
        for node in sorted(nodes, key=lambda node: node.op != "load"):
            self.lines.define(self.name[node], self._expression(node))

    def update_tile(self, kernel: Kernel) -> None:
        """Compute and store the tile's values, and add them to the totals."""
        stores = {buffer: value for buffer, value in kernel.stores.items() if buffer.per != Per.ROW}
        self.compute([*stores.values(), *kernel.totals.values()])
        self.store(stores)
        for total, node in kernel.totals.items():
            term = f"{self.name[node]}.to(tl.float64)"
            self.lines.add_to_total(total, f"{term} * {term}" if total.op == "norm" else term)

    def store(self, stores: dict[Buffer, Expr]) -> None:
        if stores:  # other threads may have yet to load the values that this one overwrites
            self.lines.add("tl.debug_barrier()")
        for buffer, node in stores.items():
            pointer, mask = self._pointers_and_mask(buffer)
            value = arithmetic.narrowed(self.name[node], self.dtype_of(buffer))
            self.lines.add(f"tl.store({pointer}, {value}, {mask})")

    def load(self, buffer: Buffer) -> str:
        pointer, mask = self._pointers_and_mask(buffer)
        dtype = self.dtype_of(buffer)
        value = arithmetic.widened(f"tl.load({pointer}, {mask})", dtype, self.dtype)
        # LLVM would go on in 16 bits, where a GPU needs more instructions than in 32.
        return f"opaque({value})" if dtype == torch.int16 else value

    @staticmethod
    def _pointers_and_mask(buffer: Buffer) -> tuple[str, str]:
        offset, mask = {
            Per.ELEMENT: (" + at", "inside"),
            Per.COLUMN: (" + (row // height * length + column)", "inside"),
            Per.BLOCK: (" + block", "live"),
            Per.ROW: (" + row", "live"),
        }.get(buffer.per, ("", "None"))
        return f"buffer{buffer.place}{offset}", mask

    def _block_reduction(self, node: Expr) -> str:
        is_min, (argument,) = node.op == "block_min", node.args
        identity, combine = (_INT_MAX, "smaller") if is_min else (_INT_MIN, "larger")
        # The formats flip the sign bit to compare as unsigned, which a GPU can do directly.
        as_unsigned = argument.op == "int_xor" and _is_int(argument.args[1], _INT_MIN)
        if as_unsigned:
            argument, identity = argument.args[0], -1 if is_min else 0
        text = f"tl.where(inside, {self.name[argument]}, {identity})"
        text += ".to(tl.uint32)" if as_unsigned else ""
        for axis in self.block_axes:
            text = f"tl.reduce({text}, {axis}, {combine}, keep_dims=True)"
        return f"{text}.to(tl.int32) ^ {self.name[node.args[0].args[1]]}" if as_unsigned else text

    def _expression(self, node: Expr) -> str:
        label, ints = node.label, self.kernel.tensor_ints
        arguments = [self.name[argument] for argument in node.args]
        match node.op:
            case "load":
                return self.load(label)
            case "constant":
                return arithmetic.constant(label, self.dtype)
            case "int_constant":
                return f"tl.full((), {label}, tl.int32)"
            case "tensor_int":
                return f"tl.load(own_numbers + {FIRST_INT + ints.index(label)}).to(tl.int32)"
            case "index":
                return self.element_index()
            case "int_add" if node.per == Per.BLOCK:
                # LLVM would expand `x * (a + b)`, and so add again for each element.
                return f"opaque({arithmetic.operation(node.op, self.dtype, *arguments)})"
            case "to_int" if _is_maximum(node.args[0]):
                _, first, second = (self.name[argument] for argument in node.args[0].args)
                return f"tl.maximum({first}, {second}).to(tl.int32)"
            case "rounded":
                stored = arithmetic.narrowed(arguments[0], label)
                return arithmetic.widened(stored, label, self.dtype)
            case "block_min" | "block_max":
                return self._block_reduction(node)
            case "scalar":
                wide = f"tl.load(own_numbers + {FIRST_INT + len(ints) + label})"
            case "factor":
                wide = "scale"
            case "reduced":
                size = f"tl.load(fields + {field('full_size')}).to(tl.float64)"
                finish = {"norm": "tl.sqrt({})", "mean": f"({{}} / {size})"}
                wide = finish.get(label.op, "{}").format(f"tl.load(own_totals + {label.position})")
            case _:
                text = arithmetic.operation(node.op, self.dtype, *arguments)
                of_scalars = arithmetic.is_comparison(node) and node.per in _PER_TENSOR
                return arithmetic.as_condition(text) if of_scalars else text
        return arithmetic.widened(wide, torch.float64, self.dtype)


def _is_int(node: Expr, value: int) -> bool:
    return node.op == "int_constant" and node.label == value


def _is_maximum(node: Expr) -> bool:
    """Return whether this is ``where(a > b, a, b)``, a maximum but for NaN and the sign of zero."""
    if node.op != "where" or node.args[0].op != "lt":
        return False
    condition, first, second = node.args
    return condition.args[0] is second and condition.args[1] is first
