"""What the backends that write a pass as source code have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch

from paramreg.kernels.batch import compute_dtype
from paramreg.kernels.program import Pass
from paramreg.rules.expression import Expr, in_order

OPERATORS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
}


def indented(lines: Iterable[str], depth: int = 1) -> list[str]:
    return ["    " * depth + line for line in lines]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Writer(ABC):
    """Gives each node a variable, and finds the outermost scope in which it is constant."""

    def __init__(self, work: Pass, dtype_of: Callable[[str], torch.dtype]) -> None:
        self.work, self.dtype_of, self.columns = work, dtype_of, work.columns()
        widest = dtype_of("param" if "param" in self.columns else "grad")
        self.real = dtype_name(compute_dtype(widest))
        self.nodes = work.nodes()
        self.variable = {node: f"v{i}" for i, node in enumerate(self.nodes)}
        self.per_element: set[Expr] = set()
        self.per_row: set[Expr] = set()
        self.per_slot: list[Expr] = []
        for node in self.nodes:
            if node.op in ("load_row", "row_mean"):
                self.per_row.add(node)
            elif node.op in ("load", "active") or self.per_element.intersection(node.args):
                self.per_element.add(node)
            elif self.per_row.intersection(node.args):
                self.per_row.add(node)
            else:
                self.per_slot.append(node)

    def in_loop(self, results: Iterable[Expr]) -> list[Expr]:
        """The nodes that a loop over elements must compute for these results, in order."""
        return [node for node in in_order(results, stop_at="row_mean") if node in self.per_element]

    def assignment(self, node: Expr) -> str:
        return f"{self.variable[node]} = {self.expression(node)}"

    @abstractmethod
    def expression(self, node: Expr) -> str:
        """The node's value, in terms of its arguments' variables."""
