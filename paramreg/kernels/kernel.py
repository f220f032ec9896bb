"""The kernel, which is what the compiler gives to a backend: one pass over each tensor's memory.

A kernel is a graph of values. Each is a float in ``Kernel.compute_dtype``, a condition or an int32.
A backend implements the arithmetic of ``rules.ops`` (``add sub mul div neg abs sqrt exp log log1p
tanh atan2 lt le eq ne and or not where``), that of ``formats.int32``, and these operations:

    load            the value in the label's ``Buffer``; integers are sign-extended to int32
    constant        the label
    scalar          the number at the label's position in the tensor's row of ``StepInputs.scalars``
    factor          ``StepInputs.factor``
    reduced         the label's entry of ``StepInputs.totals``, made a norm or a mean in float64
    rounded         the argument, rounded to the label's dtype and widened again
    row_mean        the mean of the argument over the row
    block_min/max   the minimum or maximum of the argument over the block
"""

import enum
import functools
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import attrs
import torch

from paramreg.formats import BLOCK as BLOCK
from paramreg.rules.expression import Expr, Per, in_order

BLOCK_REDUCTIONS = ("block_min", "block_max")


class Buffer(NamedTuple):
    """One of the arrays that a kernel uses for each parameter, such as its gradient or a moment.

    Attributes:
        place: Its position among the parameter's buffers.
        per: What it holds one value for.
        dtype: The dtype of its values. It is None for the gradient, whose launcher decides it.
    """

    place: int
    per: Per
    dtype: torch.dtype | None

    @property
    def holds_ints(self) -> bool:
        return self.dtype is not None and not self.dtype.is_floating_point

    @property
    def item_bytes(self) -> int:
        assert self.dtype is not None
        return self.dtype.itemsize

    def load(self) -> Expr:
        return Expr("load", label=self, per=self.per)


GRAD = Buffer(0, Per.ELEMENT, None)


class Total(NamedTuple):
    """A reduction over a tensor, at ``position`` in its row of ``StepInputs.totals``.

    The entry is a float64 sum (of squares, for a norm) or a maximum. A NaN makes the maximum NaN.
    No kernel reads a norm that ``is_only_reported``, so a relative error of 1e-6 is allowed there.
    """

    position: int
    op: Literal["sum", "mean", "norm", "max"]
    is_only_reported: bool = False


class Norm(enum.IntEnum):
    """The position among the totals of each norm that a step can report, as a sum of squares."""

    GRAD = 0
    UPDATE = 1
    WEIGHT = 2
    OLD_WEIGHT = 3


@attrs.frozen(eq=False)
class Kernel:
    """The values to store and to reduce. Every load sees memory as it was before any store.

    Attributes:
        compute_dtype: The dtype of the floating-point arithmetic.
        stores: The new value of each buffer. Floats are rounded to nearest, and integers truncated.
        totals: The values to reduce over the tensor.
        column_sums: The values to sum along each column, into float64 buffers that start at zero.
        over: What the kernel runs once for: each element, each column of each matrix, or each
            tensor. It sees the buffers that have one value for each of those as ``Per.ELEMENT``.
        fast: A cheaper kernel that a backend may run instead on any set of whole blocks, provided
            that all of ``fast.requires`` hold there. It then gives the same results.
        requires: The conditions, for each element or each block, under which this kernel is valid.
    """

    compute_dtype: torch.dtype
    stores: Mapping[Buffer, Expr] = attrs.field(factory=dict)
    totals: Mapping[Total, Expr] = attrs.field(factory=dict)
    column_sums: Mapping[Buffer, Expr] = attrs.field(factory=dict)
    over: Per = Per.ELEMENT
    fast: "Kernel | None" = None
    requires: tuple[Expr, ...] = ()

    @property
    def results(self) -> list[Expr]:
        outputs = self.stores, self.totals, self.column_sums
        return [*(value for each in outputs for value in each.values()), *self.requires]

    def with_results(self, results: Iterable[Expr]) -> "Kernel":
        """Return a copy with other values, given in the order of ``results``. It keeps ``fast``."""
        values = iter(results)
        return attrs.evolve(
            self,
            stores={buffer: next(values) for buffer in self.stores},
            totals={total: next(values) for total in self.totals},
            column_sums={buffer: next(values) for buffer in self.column_sums},
            requires=tuple(next(values) for _ in self.requires),
        )

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        """Every value in the graph, each after its arguments."""
        return in_order(self.results)

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        """Every buffer that is loaded or stored."""
        loaded = (node.label for node in self.nodes if node.op == "load")
        return sorted({*loaded, *self.stores}, key=lambda buffer: buffer.place)

    @functools.cached_property
    def by_rows(self) -> bool:
        """Whether it needs to know where rows begin. If not, any run of elements will do."""
        levels = {node.per for node in self.nodes} | {
            b.per for b in (*self.stores, *self.column_sums)
        }
        return not levels.isdisjoint((Per.ROW, Per.COLUMN, Per.BLOCK))

    @functools.cached_property
    def tensor_ints(self) -> list[str]:
        """The names of the ``StepInputs.tensor_ints`` that it reads."""
        return sorted({node.label for node in self.nodes if node.op == "tensor_int"})


@functools.cache
def gradient_norm(compute_dtype: torch.dtype) -> Kernel:
    """Return the kernel that puts each gradient's sum of squares at position 0 of the totals."""
    return Kernel(compute_dtype, totals={Total(0, "norm"): GRAD.load()})
