"""Builds the text of a Triton kernel, line by line.

Each program of a launch runs one task, which is a part of one tensor. Every kernel takes the same
arguments, and ignores those that it does not need:

    tasks       int64 rows of (tensor, start, stop). Program 0 runs row ``first_task``.
    table       int64, one row for each tensor: ``table.FIELDS``, then its buffers' addresses
    entries     int64, one row for each index of the sorted sparse gradients:
                (tensor << 32 | row, position before sorting, end of the run of equal rows)
    numbers     float64, one row for each tensor: ``ACTIVE``, ``FIRST_BAND``, the kernel's
                ``tensor_ints``, and the rule's scalars
    factor      one float64 that multiplies all gradients. If it is NaN, nothing is written.
    totals      ``StepInputs.totals``
    partials    float64, each task's contribution to the kernel's totals
    bands       float64, each band of rows' contribution to the column sums

These are followed by ``first_task`` and the row strides of ``table``, ``numbers`` and ``totals``.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from paramreg.kernels.kernel import Total
from paramreg.kernels.table import field

# The columns of `numbers`: whether to update the tensor, its offset in `bands`, and its first int.
ACTIVE, FIRST_BAND, FIRST_INT = range(3)

_SIGNATURE = """\
def paramreg_kernel(
    tasks, table, entries, numbers, factor, totals, partials, bands,
    first_task, table_stride, numbers_stride, totals_stride,
):"""


class KernelSource(NamedTuple):
    """The text of a function named ``paramreg_kernel``, and the number of warps in a program."""

    text: str
    warps: int


class SourceBuilder:
    """Collects the lines of a kernel, and tracks which variables are in scope."""

    def __init__(self) -> None:
        self._lines, self._scopes = [_SIGNATURE], [set[str]()]

    def add(self, *lines: str) -> None:
        self._lines += ["    " * len(self._scopes) + line for line in lines]

    @contextlib.contextmanager
    def under(self, header: str) -> Iterator[None]:
        """Write the body of a loop or a branch. Variables defined in it are local to it."""
        self.add(header)
        self._scopes.append(set(self._scopes[-1]))
        yield
        self._scopes.pop()

    def has(self, name: str) -> bool:
        return name in self._scopes[-1]

    def define(self, name: str, expression: str) -> None:
        """Assign to a variable, unless it is already defined."""
        if not self.has(name):
            self._scopes[-1].add(name)
            self.add(f"{name} = {expression}")

    def read_fields(self, *names: str) -> None:
        """Load these fields of the tensor's row of ``table`` into variables of the same names."""
        for name in names:
            self.define(name, f"tl.load(fields + {field(name)})")

    @contextlib.contextmanager
    def task(self) -> Iterator[None]:
        """Read the program's task. The body runs unless the tensor or the step is skipped."""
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
        with self.under(f"if (tl.load(own_numbers + {ACTIVE}) != 0) & (scale == scale):"):
            yield

    def start_total(self, total: Total) -> None:
        """Initialize a float64 accumulator."""
        identity = "float('-inf')" if total.op == "max" else 0
        self.add(f"total{total.position} = tl.full((), {identity}, tl.float64)")

    def add_to_total(self, total: Total, terms: str) -> None:
        """Reduce the ``terms`` that are ``inside`` into an accumulator.

        The order of the additions is fixed, which it would not be with atomic operations.
        """
        name = f"total{total.position}"
        if total.op == "max":
            largest = reduce_maximum(f"tl.where(inside, {terms}, float('-inf'))", None)
            self.add(f"{name} = {nan_maximum(name, largest)}")
        else:
            self.add(f"{name} += tl.reduce(tl.where(inside, {terms}, 0), None, add)")

    def store_total(self, total: Total, pointer: str) -> None:
        self.add(f"tl.store({pointer}, total{total.position})")

    def text(self) -> str:
        return "\n".join([*self._lines, ""])


def reduce_maximum(values: str, axis: int | None) -> str:
    """Return the expression for the maximum along an axis, or NaN if any value is.

    Triton's maximum ignores NaN, so the sum of the NaN values is added to it.
    """
    numbers = f"tl.where({values} != {values}, float('-inf'), {values})"
    nans = f"tl.where({values} != {values}, {values}, 0)"
    return f"(tl.reduce({numbers}, {axis}, larger) + tl.reduce({nans}, {axis}, add))"


def nan_maximum(first: str, second: str) -> str:
    """Return the expression for the larger of two values, or NaN if either is."""
    return f"tl.maximum({first}, {second}, propagate_nan=tl.PropagateNan.ALL)"
