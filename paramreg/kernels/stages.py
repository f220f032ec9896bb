"""Splitting a traced step into as few passes over memory as possible.

A reduction over a tensor or a column is a barrier, and so is a matrix stage: its result exists only
after a kernel has finished. Each barrier is computed by the earliest kernel that can compute it.
Later kernels recompute the values that they need. The exception is full-precision state, which is
stored as soon as it is known and then read back.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import attrs
import torch
from torch import Tensor

from paramreg.errors import ConfigError
from paramreg.kernels.fast_path import general_only, with_fast_path
from paramreg.kernels.kernel import Buffer, Kernel, Norm, Total
from paramreg.rules.expression import Expr, Per, in_order, rewritten

CUT_ROW = "cut_row"  # a reduction over a row that kernels see in parts; its label is the operation
BARRIERS = ("sum", "mean", "norm", "max", "rule_sum", "column_mean", "on_matrices", CUT_ROW)


class ColumnMeans(NamedTuple):
    """Combine the column sums that a kernel left on every shard into means."""

    sums: Buffer
    means: Buffer


class RowReduction(NamedTuple):
    """Combine the results of ``op`` that a kernel left for each part of each row.

    The parts are on several shards, or they are the rows of a block that ``matrix_view`` joins.
    """

    op: str
    values: Buffer


class RuleSum(NamedTuple):
    """Replace a total by its sum over all parameters of the rule."""

    total: Total


class MatrixStage(NamedTuple):
    """Call ``function`` on full tensors, and write the result over the first operand."""

    function: Callable[..., Tensor]
    operands: tuple[Buffer, ...]


Stage: TypeAlias = Kernel | ColumnMeans | RowReduction | RuleSum | MatrixStage


@attrs.frozen(eq=False)
class Stages:
    """One step of a rule.

    Attributes:
        stages: What to run, in order. Weights and state are written after all matrix stages.
        totals: How many totals each tensor has.
        buffers: How many buffers each tensor has, including temporary ones.
    """

    stages: tuple[Stage, ...]
    totals: int
    buffers: int

    @property
    def kernels(self) -> list[Kernel]:
        return [stage for stage in self.stages if isinstance(stage, Kernel)]


def cut(
    stores: Mapping[Buffer, Expr],
    readable: Mapping[Buffer, Expr],
    compute_dtype: torch.dtype,
    buffers: int,
    norms: Mapping[Norm, Expr],
) -> Stages:
    """Split ``stores`` into stages, for a tensor that has this many ``buffers``.

    ``readable`` maps each buffer that is stored without loss to the value that it will hold.
    ``norms`` has the values whose norms to report. They need nothing but what the stores need.
    """
    return _Cutter(stores, readable, compute_dtype, buffers, norms).stages()


class _Cutter:
    def __init__(
        self,
        stores: Mapping[Buffer, Expr],
        readable: Mapping[Buffer, Expr],
        compute_dtype: torch.dtype,
        buffers: int,
        norms: Mapping[Norm, Expr],
    ) -> None:
        self._stores, self._compute_dtype, self._buffers = stores, compute_dtype, buffers
        self._norms = norms
        self._totals = len(Norm) if norms else 0
        self._depth = _depths(in_order(stores.values()))
        self._barriers = [node for node in self._depth if node.op in BARRIERS]
        self._barriers.sort(key=lambda node: node.label if node.op == "rule_sum" else -1)
        if {"rule_sum", "on_matrices"} <= {node.op for node in self._barriers}:
            raise ConfigError("One step cannot use both ops.rule_sum and ops.on_matrices.")
        self._by_element = [b for b in stores if b.per in (Per.ELEMENT, Per.BLOCK, Per.ROW)]
        self._last = max(
            *(self._depth[stores[buffer]] for buffer in self._by_element),
            *(self._depth[node] - 1 for node in self._barriers),
            0,
        )
        self._readable = readable
        self._early = self._early_stores()
        self._known: dict[Expr, Expr] = {}

    def _results_of(self, pass_index: int, early: Mapping[Buffer, int]) -> list[Expr]:
        stored = [
            self._stores[b] for b in self._by_element if early.get(b, self._last) == pass_index
        ]
        ending = (node for node in self._barriers if self._depth[node] == pass_index + 1)
        return stored + [argument for node in ending for argument in node.args]

    def _early_stores(self) -> dict[Buffer, int]:
        """Return the pass that stores each buffer, for those that need not wait for the last."""
        matrix_depths = [self._depth[n] for n in self._barriers if n.op == "on_matrices"]
        first = max(matrix_depths, default=0)
        early = {
            buffer: pass_index
            for buffer, value in self._readable.items()
            if buffer in self._by_element
            and first <= (pass_index := self._depth[value]) < self._last
        }
        while True:
            needed = {
                b
                for pass_index in range(self._last + 1)
                for b in self._overwritten(pass_index, early)
            }
            if not needed:
                return early
            early = {
                buffer: pass_index for buffer, pass_index in early.items() if buffer not in needed
            }

    def _overwritten(self, pass_index: int, early: Mapping[Buffer, int]) -> set[Buffer]:
        """Return the buffers whose old values this pass needs, but an earlier one overwrites."""
        stored = {buffer for buffer in early if early[buffer] < pass_index}
        gone, read_back = Expr("constant", label=0.0), {self._readable[b] for b in stored}
        results = rewritten(
            self._results_of(pass_index, early),
            lambda node: gone if node in read_back or node.op in BARRIERS else None,
        )
        return {node.label for node in in_order(results) if node.op == "load"} & stored

    def stages(self) -> Stages:
        stages: list[Stage] = []
        for pass_index in range(self._last + 1):
            stages += self._stages_of_pass(pass_index)
        # State for each column, tensor or rule is stored last, as the passes need its old value.
        for over, levels in (Per.COLUMN, [Per.COLUMN]), (Per.TENSOR, [Per.TENSOR, Per.RULE]):
            if stores := {b: value for b, value in self._stores.items() if b.per in levels}:
                stages.append(self._kernel_over(over, levels, stores))
        return Stages(tuple(stages), self._totals, self._buffers)

    def _stages_of_pass(self, pass_index: int) -> list[Stage]:
        """Return a kernel over the elements, and the stages that finish its barriers."""
        early = self._early
        stores = {
            b: self._stores[b] for b in self._by_element if early.get(b, self._last) == pass_index
        }
        found = {self._readable[b]: b.load() for b in stores if b in early}
        totals, column_sums, after = {}, {}, list[Stage]()
        for node in (node for node in self._barriers if self._depth[node] == pass_index + 1):
            if node.op == "on_matrices":
                operands = tuple(
                    self._temporary(Per.ELEMENT, self._compute_dtype) for _ in node.args
                )
                stores.update(zip(operands, node.args, strict=True))
                after.append(MatrixStage(node.label, operands))
                found[node] = operands[0].load()
            elif node.op == CUT_ROW:
                values = self._temporary(Per.ROW, self._compute_dtype)
                stores[values] = Expr(node.label, *node.args, per=Per.ROW)
                after.append(RowReduction(node.label, values))
                found[node] = values.load()
            elif node.op == "column_mean":
                sums = self._temporary(Per.COLUMN, torch.float64)
                column_sums[sums], means = (
                    node.args[0],
                    self._temporary(Per.COLUMN, self._compute_dtype),
                )
                after.append(ColumnMeans(sums, means))
                found[node] = means.load()
            else:
                total = Total(self._totals, node.op.removeprefix("rule_"))  # type: ignore[arg-type]
                totals[total], self._totals = node.args[0], self._totals + 1
                after += [RuleSum(total)] if node.op == "rule_sum" else []
                found[node] = Expr("reduced", label=total, per=node.per)
        for norm, value in self._norms.items():
            # The first pass reads the gradient, and the last one writes the weights.
            if pass_index == (0 if norm == Norm.GRAD else self._last):
                totals[Total(int(norm), "norm", is_only_reported=True)] = value
        kernel = Kernel(self._compute_dtype, stores, totals, column_sums)
        kernel = kernel.with_results(self._resolved(kernel.results))
        self._known |= found
        return [with_fast_path(kernel), *after]

    def _kernel_over(self, over: Per, levels: list[Per], stores: dict[Buffer, Expr]) -> Kernel:
        def as_element(node: Expr) -> Expr | None:
            is_own = node.op == "load" and node.label.per in levels
            return node.label._replace(per=Per.ELEMENT).load() if is_own else None

        values = rewritten(self._resolved(stores.values()), as_element)
        buffers = (buffer._replace(per=Per.ELEMENT) for buffer in stores)
        stores = dict(zip(buffers, values, strict=True))
        return general_only(Kernel(self._compute_dtype, stores, over=over))

    def _resolved(self, values: Iterable[Expr]) -> list[Expr]:
        """Replace whatever earlier kernels have left in memory by loads of it."""
        return rewritten(values, self._known.get)

    def _temporary(self, per: Per, dtype: torch.dtype) -> Buffer:
        self._buffers += 1
        return Buffer(self._buffers - 1, per, dtype)


def _depths(nodes: list[Expr]) -> dict[Expr, int]:
    """Return how many kernels must finish before each node can be known.

    Sums over a rule finish in the order in which the rule wrote them, whichever modifiers a
    parameter has. All parameters of the rule therefore reach each sum together.
    """
    sums = sorted((node for node in nodes if node.op == "rule_sum"), key=lambda node: node.label)
    previous = dict(zip(sums[1:], sums, strict=False))
    depth: dict[Expr, int] = {}
    for node in in_order([*sums, *nodes]):
        ready = max((depth[argument] for argument in node.args), default=0)
        depth[node] = max(ready + (node.op in BARRIERS), depth.get(previous.get(node, node), 0))
    return depth
