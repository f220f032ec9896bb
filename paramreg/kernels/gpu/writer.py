"""Writing a kernel as Triton source. One program does one task, a tile at a time.

Every kernel takes the same arguments, and ignores those that it has no use for:

    tasks       int64 rows of (tensor, start, stop); program 0 does row ``first_task``
    table       int64, a row of ``table.FIELDS`` and addresses for each tensor
    entries     int64 rows of (tensor << 32 | row, position before sorting, end of the row's run)
    numbers     float64, for each tensor ``WORKS``, ``FIRST_BAND``, ``Kernel.words`` and its scalars
    factor      one float64, on all gradients; if it is NaN, nothing is written
    totals      ``StepInputs.totals``
    partials    float64, for each program its part of the kernel's totals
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
            "program = tl.program_id(0).to(tl.int64)",
            "task = tasks + (first_task + program) * 3",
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
        self.kernel, self.real, self._grad_dtype = kernel, kernel.real, grad_dtype
        self.lines = Lines()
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
    def visit_tiles(self, aligned: bool) -> None:
        """Write a task's loops. ``length`` has the value of ``length_name``."""

    def source(self) -> Source:
        lines, kernel = self.lines, self.kernel
        with lines.task():
            lines.read_fields("first_index", "full_size", "height", "width")
            for buffer in kernel.buffers:
                lines.add(f"address{buffer.place} = tl.load(fields + {field(buffer)})")
                if buffer.per != Per.ELEMENT:
                    lines.add(f"buffer{buffer.place} = {self._pointer(buffer)}")
            self.compute(node for node in kernel.nodes if node.per in _UNIFORM)
            # Threads move 16 bytes at a time only where the compiler is told that they can.
            by_element = [buffer for buffer in kernel.buffers if buffer.per == Per.ELEMENT]
            odd = [f"({self.length_name} & 7)", *(f"(address{b.place} & 15)" for b in by_element)]
            with lines.under(f"if ({' | '.join(odd)}) == 0:"):
                self._work(by_element, aligned=True)
            with lines.under("else:"):
                self._work(by_element, aligned=False)
        return Source(lines.text(), self._warps())

    def _work(self, by_element: list[Buffer], aligned: bool) -> None:
        lines, totals = self.lines, self.kernel.totals
        for buffer in by_element:
            pointer = self._pointer(buffer)
            hinted = f"tl.multiple_of({pointer}, 16)" if aligned else pointer
            lines.add(f"buffer{buffer.place} = {hinted}")
        lines.add(f"length = {in_eights(self.length_name, aligned)}")
        for total in totals:
            lines.start_total(total, self.tile)
        self.visit_tiles(aligned)
        for k, total in enumerate(totals):
            lines.store_total(total, f"partials + program * {len(totals)} + {k}")

    def _warps(self) -> int:
        """A thread gets 8 elements if one store can hold them, and else 4.

        With more, Triton would pass the values through shared memory on their way to the store.
        """
        sizes = [buffer.item_bytes for buffer in self.kernel.stores if buffer.per == Per.ELEMENT]
        return min(math.prod(self.tile) // (32 * (8 if max(sizes, default=0) <= 2 else 4)), 8)

    def _dtype_of(self, buffer: Buffer) -> torch.dtype:
        return buffer.dtype or self._grad_dtype

    def _pointer(self, buffer: Buffer) -> str:
        return f"address{buffer.place}.to(tl.pointer_type({type_name(self._dtype_of(buffer))}))"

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
        label, words = node.label, self.kernel.words
        arguments = [self.name[argument] for argument in node.args]
        match node.op:
            case "load":
                return self.load(label)
            case "constant":
                return arithmetic.constant(label, self.real)
            case "word_constant":
                return f"tl.full((), {label}, tl.int32)"
            case "word":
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
                finish = {"norm": "tl.sqrt({})", "mean": "({} / full_size.to(tl.float64))"}
                wide = finish.get(label.op, "{}").format(f"tl.load(own_totals + {label.position})")
            case _:
                text = arithmetic.operation(node.op, self.real, *arguments)
                of_scalars = arithmetic.is_comparison(node) and node.per in _UNIFORM
                return arithmetic.as_condition(text) if of_scalars else text
        return arithmetic.widened(wide, torch.float64, self.real)


def in_eights(name: str, aligned: bool) -> str:
    """A variable's value. If it is ``aligned``, the compiler sees that it is a multiple of 8."""
    return f"({name} >> 3) * 8" if aligned else name
