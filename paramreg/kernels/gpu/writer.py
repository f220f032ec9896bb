"""Writing a kernel as Triton source. One program does one task, a tile at a time.

Every kernel takes the same arguments, and ignores those that it has no use for:

    tasks       int64 rows of (tensor, start, stop); program 0 does row ``first_task``
    table       int64, a row of ``table.FIELDS`` and addresses for each tensor
    entries     int64 rows of (tensor << 32 | row, position before sorting, end of the row's run)
    numbers     float64, for each tensor ``WORKS``, ``FIRST_BAND``, its ``tensor_ints`` and scalars
    factor      one float64, on all gradients; if it is NaN, nothing is written
    totals      ``StepInputs.totals``
    partials    float64, for each task its part of the kernel's totals
    bands       float64, for each band of rows its part of the column sums

and then ``first_task``, and the row lengths of ``table``, ``numbers`` and ``totals``.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from paramreg.kernels.gpu import arithmetic
from paramreg.kernels.gpu.arithmetic import type_name
from paramreg.kernels.kernel import Buffer, Kernel, Total
from paramreg.kernels.table import field
from paramreg.rules.expression import Expr, Per, in_order

# The start of a tensor's numbers: whether to work on it, and its first place in ``bands``.
WORKS, FIRST_BAND, _FIRST_WORD = range(3)
TILE = 1024  # elements

_SIGNATURE = """\
def paramreg_kernel(
    tasks, table, entries, numbers, factor, totals, partials, bands,
    first_task, table_stride, numbers_stride, totals_stride,
):"""
_UNIFORM = (Per.RULE, Per.TENSOR)


class Source(NamedTuple):
    """The text of a function named ``paramreg_kernel``, and how many warps run each program."""

    text: str
    warps: int


class Lines:
    """The text of a kernel, as it is written."""

    def __init__(self) -> None:
        self._lines, self._defined = [_SIGNATURE], [set[str]()]

    def add(self, *lines: str) -> None:
        self._lines += ["    " * len(self._defined) + line for line in lines]

    @contextlib.contextmanager
    def under(self, header: str) -> Iterator[None]:
        """A loop or a branch. What is defined in it is unknown after it."""
        self.add(header)
        self._defined.append(set(self._defined[-1]))
        yield
        self._defined.pop()

    def has(self, name: str) -> bool:
        return name in self._defined[-1]

    def define(self, name: str, expression: str) -> None:
        """Assign to a variable, unless it has its value already."""
        if not self.has(name):
            self._defined[-1].add(name)
            self.add(f"{name} = {expression}")

    def read_fields(self, *names: str) -> None:
        for name in names:
            self.define(name, f"tl.load(fields + {field(name)})")

    @contextlib.contextmanager
    def task(self) -> Iterator[None]:
        """Read the program's task. What is written inside runs only if there is work to do."""
        self.add(
            "number = tl.program_id(0).to(tl.int64) + first_task",
            "task = tasks + number * 3",
            "tensor = tl.load(task)",
            "start = tl.load(task + 1)",
            "stop = tl.load(task + 2)",
            "fields = table + tensor * table_stride",
            "own_numbers = numbers + tensor * numbers_stride",
            "own_totals = totals + tensor * totals_stride",
            "scale = tl.load(factor)",
        )
        with self.under(f"if (tl.load(own_numbers + {WORKS}) != 0) & (scale == scale):"):
            yield

    def start_total(self, total: Total, shape: tuple[int, ...]) -> None:
        """Begin a float64 running total in each lane of a tile."""
        first = "float('-inf')" if total.op == "max" else 0
        self.add(f"total{total.position} = tl.full({shape}, {first}, tl.float64)")

    def add_to_total(self, total: Total, term: str) -> None:
        """Take in the lanes of ``term`` that are ``inside``."""
        name = f"total{total.position}"
        if total.op == "max":
            is_nan = arithmetic.as_condition(f"{term} != {term}")
            wins = f"inside & (({term} > {name}) | {is_nan})"
            self.add(f"{name} = tl.where({wins}, {term}, {name})")
        else:
            self.add(f"{name} += tl.where(inside, {term}, 0)")

    def store_total(self, total: Total, pointer: str) -> None:
        """Combine the lanes. The order is fixed, which that of atomic additions would not be."""
        name = f"total{total.position}"
        value = f"tl.reduce({name}, None, add)"
        if total.op == "max":  # Triton's maximum passes over NaN, and its sum does not
            value = (
                f"tl.reduce(tl.where({name} != {name}, float('-inf'), {name}), None, larger) + "
                f"tl.reduce(tl.where({name} != {name}, {name}, 0), None, add)"
            )
        self.add(f"tl.store({pointer}, {value})")

    def text(self) -> str:
        return "\n".join([*self._lines, ""])


class Writer(ABC):
    """What happens within one tile. A subclass cuts tensors into tasks, and tasks into tiles.

    Its loops define ``at``, the offsets of a tile's elements, and ``inside``, which of them exist.
    If the kernel is ``by_rows``, each line of a tile lies in one block of one row, and they also
    define ``row``, ``block`` and ``live`` for each line, and ``column`` for each element.
    """

    tile: tuple[int, ...]
    length_name: str  # of the variable that holds the length of a contiguous run of elements

    def __init__(self, kernel: Kernel, grad_dtype: torch.dtype) -> None:
        self.kernel, self.real, self._grad_dtype = kernel, kernel.compute_dtype, grad_dtype
        # Nodes that compute the same thing share a variable.
        self.name: dict[Expr, str] = {}
        names: dict[tuple[str, ...], str] = {}
        for node in kernel.nodes:
            key = node.op, repr(node.label), *(self.name[argument] for argument in node.args)
            self.name[node] = names.setdefault(key, f"v{len(names)}")

    @abstractmethod
    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The tasks of a launcher with this ``table``, and these ``TableLauncher.counts``."""

    @abstractmethod
    def visit_tiles(self) -> None:
        """Write a task's loops. ``length`` is that of a contiguous run of elements."""

    def are_aligned(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Which tensors have runs of elements that begin at 16 bytes and hold a multiple of 8."""
        lengths = table[:, field("width")] if self.length_name == "width" else counts
        addresses = table[:, [field(b) for b in self.kernel.buffers if b.per == Per.ELEMENT]]
        return (lengths % 8 == 0) & (addresses % 16 == 0).all(1)

    def source(self, aligned: bool) -> Source:
        """The kernel for any tensors, or the faster one for those that ``are_aligned``.

        One kernel with a branch for each would need the registers of the slower.
        """
        self.lines, self._aligned = Lines(), aligned
        lines, kernel = self.lines, self.kernel
        with lines.task():
            if self.length_name == "width":
                lines.read_fields("height", "width")
            if any(node.op == "index" for node in kernel.nodes):
                lines.read_fields("first_index")
            for buffer in kernel.buffers:
                kind = f"tl.pointer_type({type_name(self._dtype_of(buffer))})"
                pointer = f"tl.load(fields + {field(buffer)}).to({kind})"
                if aligned and buffer.per == Per.ELEMENT:
                    pointer = f"tl.multiple_of({pointer}, 16)"
                lines.add(f"buffer{buffer.place} = {pointer}")
            lines.add(f"length = {self.in_eights(self.length_name)}")
            self.compute(node for node in kernel.nodes if node.per in _UNIFORM)
            for total in kernel.totals:
                lines.start_total(total, self.tile)
            self.visit_tiles()
            for k, total in enumerate(kernel.totals):
                lines.store_total(total, f"partials + number * {len(kernel.totals)} + {k}")
        return Source(lines.text(), self._warps())

    def in_eights(self, name: str) -> str:
        """A variable's value. For aligned tensors, the compiler sees that it is a multiple of 8."""
        return f"({name} >> 3) * 8" if self._aligned else name

    def _warps(self) -> int:
        """A thread gets 8 elements if one store can hold them, and else 4.

        With more, Triton would pass the values through shared memory on their way to the store.
        """
        sizes = [buffer.item_bytes for buffer in self.kernel.stores if buffer.per == Per.ELEMENT]
        per_thread = 8 if self._aligned and max(sizes, default=0) <= 2 else 4
        return min(math.prod(self.tile) // (32 * per_thread), 8)

    def _dtype_of(self, buffer: Buffer) -> torch.dtype:
        return buffer.dtype or self._grad_dtype

    def compute(self, results: Iterable[Expr]) -> None:
        """Define these values. Loads come first, so that all of them are in flight together."""
        nodes = [node for node in in_order(results, ["row_mean"]) if node.op != "row_mean"]
        for node in sorted(nodes, key=lambda node: node.op != "load"):
            self.lines.define(self.name[node], self._expression(node))

    def update_tile(self) -> None:
        """Compute and store a tile's values, and add them to the totals."""
        stores = {b: value for b, value in self.kernel.stores.items() if b.per != Per.ROW}
        self.compute([*stores.values(), *self.kernel.totals.values()])
        self.store(stores)
        for total, node in self.kernel.totals.items():
            term = f"term{total.position}"
            self.lines.add(f"{term} = {self.name[node]}.to(tl.float64)")
            self.lines.add_to_total(total, f"{term} * {term}" if total.op == "norm" else term)

    def store(self, stores: dict[Buffer, Expr]) -> None:
        if stores:  # the thread that stores a value need not be one that has loaded it
            self.lines.add("tl.debug_barrier()")
        for buffer, node in stores.items():
            pointer, mask = self._place(buffer)
            value = arithmetic.narrowed(self.name[node], self._dtype_of(buffer))
            self.lines.add(f"tl.store({pointer}, {value}, {mask})")

    def load(self, buffer: Buffer) -> str:
        pointer, mask = self._place(buffer)
        return arithmetic.widened(f"tl.load({pointer}, {mask})", self._dtype_of(buffer), self.real)

    @staticmethod
    def _place(buffer: Buffer) -> tuple[str, str]:
        """The pointers to a buffer's values for the current tile, and their mask."""
        offset, mask = {
            Per.ELEMENT: (" + at", "inside"),
            Per.COLUMN: (" + (row // height * length + column)", "inside"),
            Per.BLOCK: (" + block", "live"),
            Per.ROW: (" + row", "live"),
        }.get(buffer.per, ("", "None"))
        return f"buffer{buffer.place}{offset}", mask

    def _expression(self, node: Expr) -> str:
        label, words = node.label, self.kernel.tensor_ints
        arguments = [self.name[argument] for argument in node.args]
        match node.op:
            case "load":
                return self.load(label)
            case "constant":
                return arithmetic.constant(label, self.real)
            case "int_constant":
                return f"tl.full((), {label}, tl.int32)"
            case "tensor_int":
                return f"tl.load(own_numbers + {_FIRST_WORD + words.index(label)}).to(tl.int32)"
            case "index":
                return "(first_index + at).to(tl.int32)"
            case "rounded":
                stored = arithmetic.narrowed(arguments[0], label)
                return arithmetic.widened(stored, label, self.real)
            case "block_min" | "block_max":
                idle, best = (
                    (2**31 - 1, "smaller") if node.op == "block_min" else (-(2**31), "larger")
                )
                lanes = f"tl.where(inside, {arguments[0]}, {idle})"
                return f"tl.reduce({lanes}, 1, {best}, keep_dims=True)"
            case "scalar":
                wide = f"tl.load(own_numbers + {_FIRST_WORD + len(words) + label})"
            case "factor":
                wide = "scale"
            case "reduced":
                size = f"tl.load(fields + {field('full_size')}).to(tl.float64)"
                finish = {"norm": "tl.sqrt({})", "mean": f"({{}} / {size})"}
                wide = finish.get(label.op, "{}").format(f"tl.load(own_totals + {label.position})")
            case _:
                text = arithmetic.operation(node.op, self.real, *arguments)
                of_scalars = arithmetic.is_comparison(node) and node.per in _UNIFORM
                return arithmetic.as_condition(text) if of_scalars else text
        return arithmetic.widened(wide, torch.float64, self.real)
