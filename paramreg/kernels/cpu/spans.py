"""The loops that update a span: one block of a row, or a few neighbouring ones.

Decoding, the arithmetic, the blocks' ends, narrowing and the sums each get a loop. Codes must wait
for their block's ends, and float64 sums would halve a loop's vectors. Short loops also keep their
constants in registers, and their iterations overlap.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from paramreg.formats.int32 import DECODED
from paramreg.kernels.cpu.emitter import (
    DOUBLE,
    LONG,
    NOT_INTERLEAVED,
    WORD,
    ZERO,
    Hints,
    Value,
)
from paramreg.kernels.kernel import BLOCK, BLOCK_REDUCTIONS
from paramreg.rules.expression import Expr, Per, in_order

if TYPE_CHECKING:
    from paramreg.kernels.cpu.lowering import Lowering

# A block's grid is a long chain of arithmetic that its elements wait for. Four share one vector.
LONG_SPAN = 4 * BLOCK
_ACROSS_BLOCKS = (("vectorize.width", LONG_SPAN // BLOCK), *NOT_INTERLEAVED)

Aside = dict[Expr, Value]  # for each value, room on the stack
Block = tuple[Value, Value]  # its start in the row, and its size


def has_blocks(nodes: Iterable[Expr]) -> bool:
    return any(node.per == Per.BLOCK for node in nodes)


class Span:
    """The ``count`` elements of the current row from ``start`` on."""

    def __init__(self, lowering: "Lowering", start: Value, count: Value) -> None:
        self.lowering, self.start, self.count = lowering, start, count
        self.emit, self.kernel = lowering.emit, lowering.kernel
        self.of_elements: Aside = {}
        self.of_blocks: Aside = {}
        self.late: set[Expr] = set()  # all that waits for a block's ends
        for node in self.kernel.nodes:
            if node.op in BLOCK_REDUCTIONS or self.late.intersection(node.args):
                self.late.add(node)
        self.extremes = [node for node in self.kernel.nodes if node.op in BLOCK_REDUCTIONS]
        stores = {b: value for b, value in self.kernel.stores.items() if b.per == Per.ELEMENT}
        self.narrow_stores = {b: value for b, value in stores.items() if b.holds_ints}
        self.real_stores = {b: value for b, value in stores.items() if not b.holds_ints}

    def update(self) -> None:
        lowering, kernel = self.lowering, self.kernel
        with self._each_block(_ACROSS_BLOCKS):
            self._learn_of_block(lambda node: node not in self.late)
        with self._each_block() as block:
            self._compute(block)
            self._find_extremes(block)
        with self._each_block(_ACROSS_BLOCKS):
            self._learn_of_block(lambda node: node in self.late and node not in self.of_blocks)
            stores = {b: value for b, value in kernel.stores.items() if b.per == Per.BLOCK}
            lowering.store(stores, lowering.known)
        with self._each_block() as block:
            with self._again(self.narrow_stores.values(), block, lowering.hints) as (found, at):
                lowering.store(self.narrow_stores, found, at)
            self._add_up(block)

    @contextlib.contextmanager
    def _each_block(self, hints: Hints = ()) -> Iterator[Block]:
        """Loop over the blocks, knowing in each what earlier loops found out about it."""
        emit, lowering = self.emit, self.lowering
        first_block = emit.udiv(self.start, LONG(BLOCK))
        if lowering.span == BLOCK:
            self._enter_block(first_block, ZERO)
            yield self.start, self.count
            return
        with emit.for_(ZERO, lowering.count_of(BLOCK, self.count), hints=hints) as number:
            self._enter_block(emit.add(first_block, number), number)
            first = emit.mul(number, LONG(BLOCK))
            yield emit.add(self.start, first), emit.least(emit.sub(self.count, first), LONG(BLOCK))

    def _enter_block(self, in_row: Value, in_span: Value) -> None:
        self.lowering.block, self.number = in_row, in_span
        self.lowering.known |= self._taken_from(self.of_blocks, in_span)

    def _learn_of_block(self, is_due: Callable[[Expr], bool]) -> None:
        nodes = [node for node in self.kernel.nodes if node.per == Per.BLOCK and is_due(node)]
        self.lowering.learn(nodes)
        for node in nodes:
            self._keep_for_block(node, self.lowering.known[node])

    def _keep_for_block(self, node: Expr, value: Value) -> None:
        """LLVM drops the ones that no later loop reads."""
        self.of_blocks[node] = self.emit.room(value.type, self.lowering.span // BLOCK)
        self.emit.store(value, self.emit.at(self.of_blocks[node], self.number))

    def _keep_for_element(self, node: Expr, value: Value, at: Value) -> None:
        emit = self.emit
        self.of_elements[node] = emit.room(value.type, self.lowering.span)
        emit.store(value, emit.at(self.of_elements[node], emit.sub(at, self.start)))

    def _taken_from(self, aside: Aside, index: Value) -> dict[Expr, Value]:
        return {node: self.emit.item(pointer, index) for node, pointer in aside.items()}

    def _values(self, results: Iterable[Expr], at: Value) -> dict[Expr, Value]:
        kept = self._taken_from(self.of_elements, self.emit.sub(at, self.start))
        return self.lowering.elements(results, at, kept)

    @contextlib.contextmanager
    def _again(
        self, results: Iterable[Expr], block: Block, hints: Hints = ()
    ) -> Iterator[tuple[dict[Expr, Value], Value]]:
        """Another loop over the block, giving ``results`` and the element's place in the row."""
        with self.lowering.each_element(*block, hints=hints) as at:
            yield self._values(results, at), at

    def _compute(self, block: Block) -> None:
        lowering, kernel = self.lowering, self.kernel
        early = [node for node in in_order(kernel.results, ["row_mean"]) if node not in self.late]
        decoded = [node for node in early if node.label is DECODED]
        with self._again(decoded, block, lowering.hints) as (values, at):
            for node in decoded:
                self._keep_for_element(node, values[node], at)
        with lowering.fetching_ahead(*block) as at:
            values = self._values(early, at)
            for needed in (self.narrow_stores, kernel.totals, kernel.column_sums):
                self._set_aside(needed.values(), values, at)
            self._set_aside([node.args[0] for node in self.extremes], values, at)
            lowering.store(self.real_stores, values, at)

    def _set_aside(self, needed: Iterable[Expr], values: dict[Expr, Value], at: Value) -> None:
        """Keep on the stack what later loops need. They work out again what a real's bits give."""
        for node in needed:
            if node in self.lowering.known or node in self.of_elements or node.per == Per.BLOCK:
                continue
            if node.op == "load" and node.label not in self.kernel.stores:
                continue
            is_real = node not in self.late and values[node].type == self.lowering.real
            if (is_real and not _is_cheap(node)) or node.op == "load":
                self._keep_for_element(node, values[node], at)
            else:
                self._set_aside(node.args, values, at)

    def _find_extremes(self, block: Block) -> None:
        emit = self.emit
        best = {
            node: emit.variable(WORD(2**31 - 1 if node.op == "block_min" else -(2**31)))
            for node in self.extremes
        }
        with self._again([node.args[0] for node in best], block, NOT_INTERLEAVED) as (found, _):
            for node, variable in best.items():
                combine = emit.least if node.op == "block_min" else emit.greatest
                emit.store(combine(emit.load(variable), found[node.args[0]]), variable)
        for node, variable in best.items():
            self._keep_for_block(node, emit.load(variable))

    def _add_up(self, block: Block) -> None:
        emit = self.emit
        for total, term in self.kernel.totals.items():
            with self._again([term], block) as (found, _):
                self.lowering.add_to(total, emit.converted(found[term], DOUBLE))
        for buffer, term in self.kernel.column_sums.items():
            with self._again([term], block) as (found, at):
                place = emit.at(self.lowering.row[buffer], at)
                emit.store(emit.fadd(emit.load(place), emit.converted(found[term], DOUBLE)), place)


def _is_cheap(node: Expr) -> bool:
    """Whether it only takes a real's size, or replaces some by a constant."""
    return node.op == "abs" or (node.op == "where" and node.args[1].op == "constant")
