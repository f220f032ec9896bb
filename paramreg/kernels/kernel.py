"""A kernel, as the compiler hands it to a backend: one trip over each tensor's memory.

Its values are floats, conditions and signed 32-bit
integers. A backend gives meaning to the arithmetic of ``rules.ops`` (``add sub mul div neg abs
sqrt exp log log1p tanh atan2 lt le eq ne and or not where``), to that of ``formats.int32``, and to:

    load            the value in the label's ``Buffer``: a sign-extended word if it holds integers
    constant        the label
    scalar          the number at the label's position in the tensor's row of ``StepInputs.scalars``
    factor          ``StepInputs.factor``
    reduced         the label's total in ``StepInputs.totals``, made a norm or a mean in float64
    rounded         the argument, rounded to the label's dtype and widened again
    row_mean        the argument's mean over the row
    block_min/max   the argument's least or greatest over the block
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import attrs
import torch

from paramreg.rules.expression import Expr, Per, in_order

BLOCK = 128  # elements, counted from the start of each row
BLOCK_REDUCTIONS = ("block_min", "block_max")


class Buffer(NamedTuple):
    """Memory that each tensor of a launch has its own of.

    Attributes:
        place: Its position among a tensor's buffers.
        per: What has one value in it.
        dtype: The dtype of its values. The gradient's is None here, since the launcher decides it.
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

    What is kept there is a float64 sum (of squares, for a norm) or the maximum, NaN if any is.
    """

    position: int
    op: Literal["sum", "mean", "norm", "max"]


@attrs.frozen(eq=False)
class Kernel:
    """What to write and what to add up. Every load sees memory as it was before any store.

    Attributes:
        compute_dtype: The dtype of the arithmetic.
        stores: The new value of each buffer. A real is rounded to nearest, and a word truncated.
        totals: The values to reduce over the tensor.
        column_sums: The values to add up along each column, into zeroed float64 buffers.
        over: Instead of elements, a kernel may run once for each column of each matrix, or once
            for each tensor. It then sees its buffers of that level as ``Per.ELEMENT``.
    """

    compute_dtype: torch.dtype
    stores: Mapping[Buffer, Expr] = attrs.field(factory=dict)
    totals: Mapping[Total, Expr] = attrs.field(factory=dict)
    column_sums: Mapping[Buffer, Expr] = attrs.field(factory=dict)
    over: Per = Per.ELEMENT

    @property
    def results(self) -> list[Expr]:
        return [*self.stores.values(), *self.totals.values(), *self.column_sums.values()]

    def with_results(self, results: Iterable[Expr]) -> "Kernel":
        """A copy with other values, given in the order of ``results``."""
        values = iter(results)
        return attrs.evolve(
            self,
            stores={buffer: next(values) for buffer in self.stores},
            totals={total: next(values) for total in self.totals},
            column_sums={buffer: next(values) for buffer in self.column_sums},
        )

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        """Every value, arguments first."""
        return in_order(self.results)

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        """Every buffer that is loaded or stored."""
        loaded = (node.label for node in self.nodes if node.op == "load")
        return sorted({*loaded, *self.stores}, key=lambda buffer: buffer.place)

    @functools.cached_property
    def by_rows(self) -> bool:
        """Whether it needs to know where rows begin. If not, any run of elements is a task."""
        levels = {node.per for node in self.nodes} | {
            b.per for b in (*self.stores, *self.column_sums)
        }
        return not levels.isdisjoint((Per.ROW, Per.COLUMN, Per.BLOCK))

    @functools.cached_property
    def tensor_ints(self) -> list[str]:
        """The names of the ``StepInputs.tensor_ints`` that it reads."""
        return sorted({node.label for node in self.nodes if node.op == "tensor_int"})


@functools.cache
def gradient_norm(real: torch.dtype) -> Kernel:
    """The kernel that puts each gradient's sum of squares at position 0 of the totals."""
    return Kernel(real, totals={Total(0, "norm"): GRAD.load()})
