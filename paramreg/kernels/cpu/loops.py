"""Dividing the vector path's work on a block into several short loops.

A processor overlaps the iterations of a loop only as far as its queue of waiting instructions
reaches. In one long loop, everything that follows a square root or a division fills that queue, and
the constants do not fit in registers. Short loops that pass their results on through the stack
execute a few more instructions, and yet they finish much sooner.
"""

from collections.abc import Iterable
from typing import NamedTuple

from paramreg.formats.int32 import DECODED
from paramreg.kernels.cpu.emitter import LIBRARY_CALLS
from paramreg.kernels.cpu.phases import VARIES_WITHIN_BLOCK, Phases, has_blocks, is_cheap
from paramreg.kernels.kernel import BLOCK_REDUCTIONS, Buffer, Kernel, Total
from paramreg.rules.expression import ROW_REDUCTIONS, Expr, Per, in_order

_SLOW = ("div", "sqrt", "exp", "log", *LIBRARY_CALLS)


class EarlyLoop(NamedTuple):
    """A loop that runs before anything is stored in the block.

    Attributes:
        conditions: The conditions of the fast kernel that it checks.
        reductions: The minima and maxima over the block that it finds.
        kept: The values that it leaves on the stack for later loops.
    """

    conditions: list[Expr]
    reductions: list[Expr]
    kept: list[Expr]


def element_outputs(kernel: Kernel) -> dict[Buffer | Total, Expr]:
    """Return what each element stores, or adds to a sum."""
    stores = {buffer: node for buffer, node in kernel.stores.items() if buffer.per == Per.ELEMENT}
    return dict([*stores.items(), *kernel.totals.items(), *kernel.column_sums.items()])


def early_loops(kernel: Kernel) -> list[EarlyLoop]:
    """Return the loops that precede the last one, which encodes and writes the outputs."""
    outputs, required = list(element_outputs(kernel).values()), set(kernel.requires)
    early = _goals_of_early_loops(kernel, outputs)
    return [
        EarlyLoop(
            [node for node in goals if node in required],
            [node for node in goals if node.op in BLOCK_REDUCTIONS],
            kept,
        )
        for goals, kept in zip(early, _kept_by_each([*early, outputs]), strict=False)
    ]


def _goals_of_early_loops(kernel: Kernel, outputs: list[Expr]) -> list[list[Expr]]:
    """Return the values that each early loop must compute, leaving out loops that have none."""
    phases = Phases(kernel)
    nodes = [node for node in phases.early if node.per in VARIES_WITHIN_BLOCK]
    from_memory = _depending_on(nodes, [node for node in nodes if node.op == "load"])
    # These are computed from the element's index alone, as the capacity mask is.
    hashed = [x for node in nodes if node in from_memory for x in _varying_arguments(node)]
    hashed = [node for node in hashed if node not in from_memory and not is_cheap(node)]
    if not any(buffer.holds_ints for buffer in kernel.buffers):
        return [hashed] if hashed else []  # plain floats wait for memory, not for instructions

    decoded = [
        node
        for node in nodes
        if node.label is DECODED and has_blocks(in_order([node], stop_at=ROW_REDUCTIONS))
    ]
    slow = [node for node in nodes if node.op in _SLOW and node in from_memory]
    after_slow = _depending_on([*nodes, *phases.reductions], slow)
    values = [_unscaled(x) for node in slow for x in _varying_arguments(node)]
    # Slow operations share one execution unit, so those in a chain are spread over both loops.
    first = [node for node in slow if after_slow.isdisjoint(node.args)]
    if len(first) < len(slow):
        values += first
        after_slow -= set(first)
    values = [node for node in (*values, *phases.to_keep(outputs)) if not is_cheap(node)]
    done = {*hashed, *decoded}
    rest = dict.fromkeys(node for node in (*phases.reductions, *values) if node not in done)
    before, after = ([n for n in rest if (n in after_slow) == side] for side in (False, True))
    loops = [hashed, decoded, before, after]

    # A condition joins the first loop that has the value that it tests.
    computed = [_needed_for(goals, set()) for goals in loops]
    for condition in (node for node in kernel.requires if node.per != Per.BLOCK):
        having = (
            goals for goals, own in zip(loops, computed, strict=True) if condition.args[0] in own
        )
        next(having, after or before).append(condition)
    return [goals for goals in loops if goals]


def _kept_by_each(loops: list[list[Expr]]) -> list[list[Expr]]:
    """Given each loop's goals, return the values that it computes and that a later loop needs."""
    computed_by: dict[Expr, int] = {}
    kept: dict[Expr, int] = {}
    for number, goals in enumerate(loops):
        goals = [node.args[0] if node.op in BLOCK_REDUCTIONS else node for node in goals]
        for node in _needed_for(goals, set(computed_by)):
            if node in computed_by:
                kept[node] = computed_by[node]
            elif not is_cheap(node):
                computed_by[node] = number
    return [[node for node in kept if kept[node] == number] for number in range(len(loops))]


def _needed_for(goals: Iterable[Expr], known: set[Expr]) -> dict[Expr, None]:
    """Return the per-element values that the goals depend on. The search stops at ``known``."""
    found, pending = dict[Expr, None](), [node for node in goals if node.per in VARIES_WITHIN_BLOCK]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += [] if node in known else _varying_arguments(node)
    return found


def _depending_on(nodes: Iterable[Expr], sources: Iterable[Expr]) -> set[Expr]:
    """Return the sources and those nodes that depend on one. Arguments must come first."""
    found = set(sources)
    for node in nodes:
        if any(argument in found for argument in node.args):
            found.add(node)
    return found


def _varying_arguments(node: Expr) -> list[Expr]:
    return [argument for argument in node.args if argument.per in VARIES_WITHIN_BLOCK]


def _unscaled(node: Expr) -> Expr:
    """Strip factors such as a bias correction. The value under them is usually kept anyway."""
    arguments = _varying_arguments(node)
    return _unscaled(arguments[0]) if node.op == "mul" and len(arguments) == 1 else node
