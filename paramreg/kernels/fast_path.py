"""The fast path of a kernel, which is valid only for ordinary blocks.

The formats must handle NaN, infinity, denormal numbers and unexpected signs, but nearly all blocks
hold none of them. So a format marks its costly values with ``int32.shortcut``, which names a
cheaper value and the conditions under which the two are equal. This module separates the versions,
and simplifies each of them for the backends.
"""

import operator
from collections.abc import Iterable

import attrs

from paramreg.kernels.kernel import Kernel
from paramreg.kernels.simplify import Simplifier
from paramreg.rules.expression import ROW_REDUCTIONS, Expr, Per, in_order, rewritten

_GENERAL, _FAST, _FIRST_CONDITION = range(3)  # the arguments of a shortcut


def without_shortcuts(values: Iterable[Expr]) -> list[Expr]:
    """Return the values in their general form, which is right for every input."""
    return rewritten(values, lambda node: node.args[_GENERAL] if node.op == "shortcut" else None)


def general_only(kernel: Kernel) -> Kernel:
    """Resolve a kernel's shortcuts without giving it a fast path."""
    return kernel.with_results(Simplifier(kernel.compute_dtype)(without_shortcuts(kernel.results)))


def with_fast_path(kernel: Kernel) -> Kernel:
    """Resolve a kernel's shortcuts, and set ``Kernel.fast`` if there are any."""
    general = dict(zip(kernel.nodes, without_shortcuts(kernel.nodes), strict=True))
    fast: dict[Expr, Expr] = {}
    conditions: dict[Expr, None] = {}
    # A row reduction depends on every block of the row, so it always takes the general form.
    for node in in_order(kernel.results, stop_at=ROW_REDUCTIONS):
        if node.per not in (Per.ELEMENT, Per.BLOCK):
            fast[node] = general[node]
        elif node.op == "shortcut":
            fast[node] = fast[node.args[_FAST]]
            conditions |= dict.fromkeys(fast[each] for each in node.args[_FIRST_CONDITION:])
        else:
            fast[node] = with_arguments(node, [fast[argument] for argument in node.args])
    simplified = Simplifier(kernel.compute_dtype)  # one for both, so that they share their nodes
    resolved = kernel.with_results(simplified(general[result] for result in kernel.results))
    if not conditions:
        return resolved
    fast_kernel = kernel.with_results(simplified(fast[result] for result in kernel.results))
    requires = tuple(dict.fromkeys(simplified(conditions)))
    fast_kernel = attrs.evolve(fast_kernel, requires=requires)
    # Simplifying can remove the last use of a value that a condition still tests. A backend would
    # then be missing that input, since it prepares only those of the general kernel.
    if not _inputs_of(fast_kernel) <= _inputs_of(resolved):
        return resolved
    return attrs.evolve(resolved, fast=fast_kernel)


def _inputs_of(kernel: Kernel) -> set[Expr]:
    leaves = (node for node in kernel.nodes if not node.args or node.op in ROW_REDUCTIONS)
    return {node for node in leaves if node.op not in ("constant", "int_constant")}


def with_arguments(node: Expr, arguments: list[Expr]) -> Expr:
    """Return the node with other arguments, or the node itself if they are its own."""
    if all(map(operator.is_, arguments, node.args)):
        return node
    return Expr(node.op, *arguments, label=node.label, per=node.stated_per)
