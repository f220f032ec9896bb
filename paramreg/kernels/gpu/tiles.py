"""The four ways in which programs walk over tensors: by elements, blocks, bands or touched rows."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from paramreg.kernels.gpu import arithmetic
from paramreg.kernels.gpu.arithmetic import type_name
from paramreg.kernels.gpu.writer import FIRST_BAND, TILE, Writer
from paramreg.kernels.kernel import BLOCK, BLOCK_REDUCTIONS, GRAD, Buffer, Kernel
from paramreg.kernels.table import field, split_into_tasks
from paramreg.rules.expression import Expr, Per, in_order

TILES_PER_TASK = 4  # where tiles are independent of each other


def dense_writer(kernel: Kernel, grad_dtype: torch.dtype) -> Writer:
    """The writer with the smallest tasks that the kernel allows."""
    if not kernel.by_rows:
        return Elements(kernel, grad_dtype)
    needs_whole_rows = any(node.op == "row_mean" for node in kernel.nodes) or any(
        buffer.per == Per.ROW for buffer in kernel.stores
    )
    return (Bands if needs_whole_rows or kernel.column_sums else Blocks)(kernel, grad_dtype)


class Elements(Writer):
    """A task is a range of one tensor's items."""

    tile, length_name = (TILE,), "stop"

    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return split_into_tasks(counts, TILES_PER_TASK * TILE)

    def visit_tiles(self) -> None:
        with self.lines.under(f"for offset in range(0, (stop - start).to(tl.int32), {TILE}):"):
            self.lines.add(
                f"at = {self.in_eights('start')} + (tl.arange(0, {TILE}) + offset)",
                "inside = at < length",
            )
            self.update_tile()


class Blocks(Writer):
    """A task is a range of one tensor's blocks. Each is a line of a tile, and is loaded once."""

    tile, length_name = (TILE // BLOCK, BLOCK), "width"

    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        blocks = counts * -(-table[:, field("width")] // BLOCK)
        return split_into_tasks(blocks, TILES_PER_TASK * self.tile[0])

    def visit_tiles(self) -> None:
        lines, height = self.lines, self.tile[0]
        lines.add(f"per_row = (width + {BLOCK - 1}) // {BLOCK}")
        with lines.under(f"for offset in range(0, (stop - start).to(tl.int32), {height}):"):
            lines.add(
                f"block = start + (tl.arange(0, {height})[:, None] + offset)",
                "live = block < stop",
                "row = block // per_row",
                f"column = (block - row * per_row) * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
                "at = row * length + column",
                "inside = live & (column < length)",
            )
            self.update_tile()


class _WholeRows(Writer):
    """A task owns some rows, one for each line of its tiles.

    It sweeps over them once for each row mean, and then once more to update them.
    """

    length_name = "width"

    def __init__(self, kernel: Kernel, grad_dtype: torch.dtype) -> None:
        super().__init__(kernel, grad_dtype)
        # Each band leaves a row of column sums in memory, so those bands are tall.
        size, lanes = (2 * TILE, 32) if kernel.column_sums else (TILE, 64)
        if any(node.op in BLOCK_REDUCTIONS for node in kernel.nodes):
            lanes = BLOCK
        self.tile = size // lanes, lanes

    def update_rows(self) -> None:
        """All that happens to the lines' ``row``, where they are ``live``."""
        kernel = self.kernel
        for node in (node for node in kernel.nodes if node.per == Per.ROW):
            if node.op == "row_mean":
                self._row_mean(node)
            else:
                self.compute([node])
        by_row = {buffer: value for buffer, value in kernel.stores.items() if buffer.per == Per.ROW}
        self.store(by_row)
        if len(by_row) < len(kernel.results):
            with self.sweep(kernel.results):
                self.update_tile()

    def _row_mean(self, node: Expr) -> None:
        lines, name, real = self.lines, self.name[node], type_name(self.real)
        if lines.has(name):
            return
        lines.add(f"{name}_lanes = tl.full({self.tile}, 0, {real})")
        with self.sweep(node.args):
            self.compute(node.args)
            lines.add(f"{name}_lanes += tl.where(inside, {self.name[node.args[0]]}, 0)")
        total = f"tl.reduce({name}_lanes, 1, add, keep_dims=True)"
        lines.define(name, arithmetic.operation("div", self.real, total, f"width.to({real})"))

    @contextlib.contextmanager
    def sweep(self, results: Iterable[Expr]) -> Iterator[None]:
        """A loop over the rows' tiles, in which ``results`` will be computed."""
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
    """A task is a band of neighbouring rows of one matrix. ``start`` counts the tensor's bands."""

    def per_matrix(self, table: np.ndarray) -> np.ndarray:
        """How many bands a matrix of each tensor has."""
        return -(-table[:, field("height")] // self.tile[0])

    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        bands = table[:, field("matrices")] * self.per_matrix(table)
        return split_into_tasks(bands * np.sign(counts), 1)

    def visit_tiles(self) -> None:
        height = self.tile[0]
        self.lines.add(
            f"per_matrix = (height + {height - 1}) // {height}",
            f"in_matrix = start % per_matrix * {height} + tl.arange(0, {height})[:, None]",
            "live = in_matrix < height",
            "row = start // per_matrix * height + in_matrix",
        )
        if self.kernel.column_sums:
            self.lines.add(f"first_band = tl.load(own_numbers + {FIRST_BAND}).to(tl.int64)")
        self.update_rows()

    def update_tile(self) -> None:
        sums = self.kernel.column_sums
        self.compute(sums.values())
        super().update_tile()
        for k, node in enumerate(sums.values()):
            terms = f"tl.where(inside, {self.name[node]}.to(tl.float64), 0)"
            self.lines.add(
                f"place = first_band + (start * {len(sums)} + {k}) * length + column",
                f"band_sum = tl.reduce({terms}, 0, add, keep_dims=True)",
                "tl.store(bands + place, band_sum, column < length)",
            )


class TouchedRows(_WholeRows):
    """A task is a range of one table's sorted entries. A row belongs to its first entry."""

    def tasks(self, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return split_into_tasks(table[:, field("entries")], self.tile[0])

    def visit_tiles(self) -> None:
        lines = self.lines
        lines.read_fields("order", "sources", "weights")
        lines.add(
            *(f"has_{x} = {arithmetic.as_condition(f'{x} != 0')}" for x in ("sources", "weights")),
            "source_of = sources.to(tl.pointer_type(tl.int64))",
            f"weight_of = weights.to(tl.pointer_type({type_name(self.real)}))",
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
        """Also sums each row's entries, in their first order, as the CPU does."""
        lines, nodes = self.lines, in_order(results, ["row_mean"])
        with super().sweep(results):
            if any(node.op == "load" and node.label == GRAD for node in nodes):
                lines.add(f"summed = tl.full({self.tile}, 0, {type_name(self.real)})")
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
