"""The four ways to split tensors into tiles: by elements, blocks, bands of rows or sparse rows."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from paramreg.kernels.gpu import arithmetic
from paramreg.kernels.gpu.arithmetic import type_name
from paramreg.kernels.gpu.source import FIRST_BAND, nan_maximum, reduce_maximum
from paramreg.kernels.gpu.writer import TILE, WARP, Writer
from paramreg.kernels.kernel import BLOCK, BLOCK_REDUCTIONS, GRAD, Buffer, Kernel
from paramreg.kernels.table import field, split_into_tasks
from paramreg.rules.expression import ROW_REDUCTIONS, Expr, Per, in_order

ELEMENTS_PER_TASK = 8 * TILE  # a program reads the table once for this many
BLOCKS_PER_TASK = 60  # at most, since an int32 has a bit for each tile of two blocks
ELEMENTS_PER_THREAD = 8


def dense_writer(kernel: Kernel, grad_dtype: torch.dtype) -> Writer:
    """Return the writer with the smallest tasks that the kernel allows."""
    if not kernel.by_rows:
        return Elements(kernel, grad_dtype)
    needs_whole_rows = any(node.op in ROW_REDUCTIONS for node in kernel.nodes) or any(
        buffer.per == Per.ROW for buffer in kernel.stores
    )
    return (Bands if needs_whole_rows or kernel.column_sums else Blocks)(kernel, grad_dtype)


class Elements(Writer):
    """A task is a range of one tensor's elements, so offsets from its start fit in 32 bits."""

    tile, by_rows = (TILE,), False

    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return split_into_tasks(counts, ELEMENTS_PER_TASK)

    def warps(self) -> int:
        """More elements for a thread share the cost of addresses, but need more registers."""
        buffers = (buffer for buffer in self.kernel.buffers if buffer.per == Per.ELEMENT)
        if self.aligned and sum(self.dtype_of(buffer).itemsize for buffer in buffers) <= 20:
            return TILE // (WARP * ELEMENTS_PER_THREAD)
        return super().warps()

    def write_task(self) -> None:
        lines = self.lines
        self.define_pointers("start", "0")
        lines.add(f"count = {self.multiple_of_8('(stop - start).to(tl.int32)')}")
        with lines.under(f"for offset in range(0, count, {TILE}):"):
            lines.add(f"at = tl.arange(0, {TILE}) + offset", "inside = at < count")
            self.update_tile(self.kernel)


class Blocks(Writer):
    """A task is a range of one tensor's blocks. The last block of each row may be short.

    A tile has the shape (parts of a block, blocks, elements of a part). Triton spreads the last two
    axes over the threads, so all elements of a thread lie in one block, and it computes the block
    scales once for all of them.
    """

    tile, block_axes = (1, TILE // BLOCK, BLOCK), (0, 2)

    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return split_into_tasks(counts * -(-table[:, field("width")] // BLOCK), BLOCKS_PER_TASK)

    def _fast_kernel(self) -> Kernel | None:
        """Only the encoding of 8-bit state saves more instructions than the checks cost."""
        encodes = any(node.op in BLOCK_REDUCTIONS for node in self.kernel.nodes)
        return self.kernel.fast if encodes and self.aligned else None

    def warps(self) -> int:
        """The threads of a single warp agree on the fast path without using shared memory."""
        return 1 if self._fast_kernel() else TILE // (WARP * self.vector())

    def write_task(self) -> None:
        self._locate_task()
        if (fast := self._fast_kernel()) is None:
            with self._each_tile(TILE // BLOCK):
                self.update_tile(self.kernel)
            return
        lines, blocks = self.lines, WARP * ELEMENTS_PER_THREAD // BLOCK
        lines.add("done = tl.full((), 0, tl.int32)")  # a bit for each tile
        with self._each_tile(blocks), self._if_ordinary(fast):
            self.update_tile(fast)
            lines.add(f"done |= 1 << (offset // {blocks})")
        # The general path needs more registers for each element, so it takes one block at a time.
        with (
            lines.under(f"if done != (1 << ((count + {blocks - 1}) // {blocks})) - 1:"),
            self._each_tile(1),
            lines.under(f"if ((done >> (offset // {blocks})) & 1) == 0:"),
        ):
            self.update_tile(self.kernel)

    @contextlib.contextmanager
    def _if_ordinary(self, fast: Kernel) -> Iterator[None]:
        """Run the body if the whole tile meets the fast kernel's conditions.

        Those on the stored bits get a branch of their own, which frees their registers early.
        """
        self.compute(node for node in fast.nodes if node.op == "load")
        on_stored_bits, on_results = list[Expr](), list[Expr]()
        for condition in fast.requires:
            is_result = any(node.op in ("scalar", "factor") for node in in_order([condition]))
            (on_results if is_result else on_stored_bits).append(condition)
        with contextlib.ExitStack() as branches:
            for conditions in filter(None, (on_stored_bits, on_results)):
                self.compute(conditions)
                # LLVM would pack plain booleans into bit masks, which takes more instructions.
                hold = " & ".join(f"opaque_condition({self.name[each]})" for each in conditions)
                test = f"if tl.reduce(inside & ~({hold}), None, either) == 0:"
                branches.enter_context(self.lines.under(test))
            yield

    def _locate_task(self) -> None:
        """Find the task's first element, and prepare to find a block's row without a division.

        The task's block ``k`` lies ``(k + skipped) // period`` rows after its first. Rows of more
        than 128 blocks are treated as their last 128, since a task ends at most one of them. The
        numbers are then so small that a multiplication by ``reciprocal`` divides exactly.
        """
        self.lines.add(
            f"per_row = (width + {BLOCK - 1}) // {BLOCK}",
            "first_row = start // per_row",
            "first_in_row = start - first_row * per_row",
            f"first = first_row * width + first_in_row * {BLOCK}",
            f"padding = {self.multiple_of_8(f'(per_row * {BLOCK} - width).to(tl.int32)')}",
            "count = (stop - start).to(tl.int32)",
            "period = tl.minimum(per_row, 128).to(tl.int32)",
            "skipped = period - tl.minimum(per_row - first_in_row, 128).to(tl.int32)",
            "reciprocal = (65535 + period) // period",
        )
        self.define_pointers("first", "start")

    @contextlib.contextmanager
    def _each_tile(self, blocks: int) -> Iterator[None]:
        parts = max(blocks * BLOCK // (self.warps() * WARP * self.vector()), 1)
        self.tile = parts, blocks, (part := BLOCK // parts)
        with self.lines.under(f"for offset in range(0, count, {blocks}):"):
            self.lines.add(
                f"block = tl.arange(0, {blocks})[None, :, None] + offset",
                "live = block < count",
                "later_rows = ((block + skipped) * reciprocal) >> 16",
                "is_last = (((block + skipped + 1) * reciprocal) >> 16) - later_rows",
                f"part_start = tl.arange(0, {parts})[:, None, None] * {part}",
                f"lane = part_start + tl.arange(0, {part})[None, None, :]",
                f"at = (block * {BLOCK} - later_rows * padding) + lane",
                f"inside = live & (lane < {BLOCK} - is_last * padding)",
                "row = first_row + later_rows",
                f"column = (first_in_row + block - later_rows * per_row) * {BLOCK} + lane",
            )
            yield


class _WholeRows(Writer):
    """A task owns whole rows, and a tile has the shape (rows, columns).

    The task passes over its rows once for each row reduction, and once more to update them.
    """

    def __init__(self, kernel: Kernel, grad_dtype: torch.dtype) -> None:
        super().__init__(kernel, grad_dtype)
        # Each band writes a row of partial column sums, so taller bands need less memory.
        size, lanes = (2 * TILE, 32) if kernel.column_sums else (TILE, 64)
        if any(node.op in BLOCK_REDUCTIONS for node in kernel.nodes):
            lanes = BLOCK
        self.tile = size // lanes, lanes

    def update_rows(self) -> None:
        """Update the rows ``row`` where they are ``live``."""
        kernel = self.kernel
        for node in (node for node in kernel.nodes if node.per == Per.ROW):
            if node.op in ROW_REDUCTIONS:
                self._reduce_rows(node)
            else:
                self.compute([node])
        by_row = {buffer: value for buffer, value in kernel.stores.items() if buffer.per == Per.ROW}
        self.store(by_row)
        if len(by_row) < len(kernel.results):
            with self.sweep(kernel.results):
                self.update_tile(kernel)

    def _reduce_rows(self, node: Expr) -> None:
        lines, name, kind = self.lines, self.name[node], type_name(self.dtype)
        lanes, term, is_max = f"{name}_lanes", self.name[node.args[0]], node.op == "row_max"
        identity = "float('-inf')" if is_max else "0"
        lines.add(f"{lanes} = tl.full({self.tile}, {identity}, {kind})")
        with self.sweep(node.args):
            self.compute(node.args)
            terms = f"tl.where(inside, {term}, {identity})"
            lines.add(f"{lanes} = {nan_maximum(lanes, terms) if is_max else f'{lanes} + {terms}'}")
        if is_max:
            lines.define(name, f"{reduce_maximum(lanes, 1)}[:, None]")
        else:
            total = f"tl.reduce({lanes}, 1, add, keep_dims=True)"
            lines.define(name, arithmetic.operation("div", self.dtype, total, f"width.to({kind})"))

    @contextlib.contextmanager
    def sweep(self, results: Iterable[Expr]) -> Iterator[None]:
        """Write a loop over the tiles of the rows, in which ``results`` will be computed."""
        lanes = self.tile[1]
        with self.lines.under(f"for offset in range(0, width, {lanes}):"):
            self.lines.add(
                f"column = tl.arange(0, {lanes}).to(tl.int64)[None, :] + offset",
                "at = row * length + column",
                "inside = live & (column < length)",
            )
            if any(buffer.per == Per.BLOCK for buffer in self.kernel.buffers):
                per_row = f"((width + {BLOCK - 1}) // {BLOCK})"
                self.lines.add(f"block = row * {per_row} + offset // {BLOCK}")
            yield


class Bands(_WholeRows):
    """A task is a band of consecutive rows of one matrix. ``start`` is the band's number."""

    def per_matrix(self, table: np.ndarray) -> np.ndarray:
        """Return the number of bands in one matrix of each tensor."""
        return -(-table[:, field("height")] // self.tile[0])

    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        bands = table[:, field("matrices")] * self.per_matrix(table)
        return split_into_tasks(bands * np.sign(counts), 1)

    def write_task(self) -> None:
        height = self.tile[0]
        self.define_pointers("0", "0")
        self.lines.add(
            f"per_matrix = (height + {height - 1}) // {height}",
            f"in_matrix = start % per_matrix * {height} + tl.arange(0, {height})[:, None]",
            "live = in_matrix < height",
            "row = start // per_matrix * height + in_matrix",
        )
        if self.kernel.column_sums:
            self.lines.add(f"first_band = tl.load(own_numbers + {FIRST_BAND}).to(tl.int64)")
        self.update_rows()

    def update_tile(self, kernel: Kernel) -> None:
        sums = kernel.column_sums
        self.compute(sums.values())
        super().update_tile(kernel)
        for k, node in enumerate(sums.values()):
            terms = f"tl.where(inside, {self.name[node]}.to(tl.float64), 0)"
            self.lines.add(
                f"place = first_band + (start * {len(sums)} + {k}) * length + column",
                f"band_sum = tl.reduce({terms}, 0, add, keep_dims=True)",
                "tl.store(bands + place, band_sum, column < length)",
            )


class TouchedRows(_WholeRows):
    """A task is a range of a sparse gradient's sorted indices.

    A row that occurs several times is updated by the task that has its first occurrence.
    """

    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return split_into_tasks(table[:, field("entries")], self.tile[0])

    def write_task(self) -> None:
        lines = self.lines
        self.define_pointers("0", "0")
        lines.read_fields("order", "sources", "weights")
        lines.add(
            *(f"has_{x} = {arithmetic.as_condition(f'{x} != 0')}" for x in ("sources", "weights")),
            "source_of = sources.to(tl.pointer_type(tl.int64))",
            f"weight_of = weights.to(tl.pointer_type({type_name(self.dtype)}))",
            f"place = order + start + tl.arange(0, {self.tile[0]})[:, None]",
            "listed = place < order + stop",
            "entry = entries + place * 3",
            "key = tl.load(entry, listed, -1)",
            "live = listed & (key != tl.load(entry - 3, listed & (place > 0), -1))",
            "row = key & 0xFFFFFFFF",
            "repeats = tl.load(entry + 2, live, place) - place",
            "most_repeats = tl.reduce(repeats, None, larger)",
        )
        self.update_rows()

    @contextlib.contextmanager
    def sweep(self, results: Iterable[Expr]) -> Iterator[None]:
        """Also sum the gradients of each repeated row, in their original order, as the CPU does."""
        lines, nodes = self.lines, in_order(results, ROW_REDUCTIONS)
        with super().sweep(results):
            if any(node.op == "load" and node.label == GRAD for node in nodes):
                lines.add(f"summed = tl.full({self.tile}, 0, {type_name(self.dtype)})")
                with lines.under("for repeat in range(0, most_repeats):"):
                    lines.add(
                        "more = repeats > repeat",
                        "origin = tl.load(entry + (3 * repeat + 1), more, 0) - order",
                        "source = tl.load(source_of + origin, more & has_sources, origin)",
                        "weight = tl.load(weight_of + origin, more & has_weights, 1)",
                        f"values = buffer{GRAD.place} + (source * length + column)",
                        "summed += weight * tl.load(values, more & inside, 0)",
                    )
            yield

    def load(self, buffer: Buffer) -> str:
        return "summed" if buffer == GRAD else super().load(buffer)
