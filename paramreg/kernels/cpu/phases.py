"""Dividing a kernel's values between the loops before and after its block reductions.

An 8-bit code cannot be computed until the bounds of its block are known. So a first loop computes
the new values and keeps them on the stack, and a second loop encodes them.
"""

from collections.abc import Iterable

from paramreg.kernels.kernel import BLOCK_REDUCTIONS, Buffer, Kernel
from paramreg.rules.expression import CONDITIONS, ROW_REDUCTIONS, Expr, Per, in_order

VARIES_WITHIN_BLOCK = (Per.ELEMENT, Per.COLUMN)
_GIVES_INTEGER = ("index", "tensor_int", "bits", "to_int", "to_float16", *BLOCK_REDUCTIONS)


def has_blocks(nodes: Iterable[Expr]) -> bool:
    return any(node.per == Per.BLOCK for node in nodes)


class Phases:
    """The nodes that a kernel needs after its row reductions, sorted by when they are known.

    Attributes:
        reductions: The minima and maxima over a block.
        late: Those reductions, and every node that depends on one.
        early: All the other nodes.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        nodes = in_order(kernel.results, stop_at=ROW_REDUCTIONS)
        self.reductions = [node for node in nodes if node.op in BLOCK_REDUCTIONS]
        self.late: dict[Expr, None] = {}
        for node in nodes:
            if node.op in BLOCK_REDUCTIONS or any(x in self.late for x in node.args):
                self.late[node] = None
        self.early = [node for node in nodes if node not in self.late]

    def stores_at(self, per: Per) -> dict[Buffer, Expr]:
        return {buffer: node for buffer, node in self._kernel.stores.items() if buffer.per == per}

    def to_keep(self, needed: Iterable[Expr]) -> list[Expr]:
        """Return the early values to keep on the stack, so that later loops can compute ``needed``.

        These are the last floats on the way there. Integer arithmetic on their bits is cheap, so
        later loops do it themselves.
        """
        kept: list[Expr] = []
        seen: set[Expr] = set()

        def visit(node: Expr) -> None:
            if node.per not in VARIES_WITHIN_BLOCK or node in seen:
                return
            seen.add(node)
            if node.op == "load":
                kept.extend([node] * (node.label in self._kernel.stores))
            elif node not in self.late and is_float(node) and not _is_masking(node):
                kept.append(node)
            else:
                for argument in node.args:
                    visit(argument)

        for node in needed:
            visit(node)
        return kept


def is_float(node: Expr) -> bool:
    if node.op == "where":
        return is_float(node.args[1])
    if node.op == "load":
        return not node.label.holds_ints
    return not (node.op.startswith("int_") or node.op in (*_GIVES_INTEGER, *CONDITIONS))


def is_cheap(node: Expr) -> bool:
    """Return whether computing the node again costs about as much as keeping it on the stack."""
    return node.op in ("load", "index", "bits", "abs") or node.op.startswith("int_")


def _is_masking(node: Expr) -> bool:
    """Return whether the node only takes a magnitude, or replaces some values by a constant."""
    return node.op == "abs" or (node.op == "where" and node.args[1].op == "constant")
