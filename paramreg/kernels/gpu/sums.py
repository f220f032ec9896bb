"""The second launches that add up what a kernel's programs have left, in a fixed order.

They take the arguments that ``writer`` describes.
"""

from paramreg.kernels.gpu.writer import FIRST_BAND, TILE, Lines, Source
from paramreg.kernels.kernel import Kernel
from paramreg.kernels.table import field

COLUMNS_PER_TASK = 32
_BANDS_AT_ONCE = TILE // COLUMNS_PER_TASK


def totals_source(kernel: Kernel) -> Source:
    """A task is one tensor, with the range of its tasks in the kernel's own launches."""
    lines, totals = Lines(), kernel.totals
    with lines.task():
        for total in totals:
            lines.start_total(total, (TILE,))
        with lines.under(f"for offset in range(start, stop, {TILE}):"):
            lines.add(f"at = tl.arange(0, {TILE}).to(tl.int64) + offset", "inside = at < stop")
            for k, total in enumerate(totals):
                lines.add(f"term = tl.load(partials + at * {len(totals)} + {k}, inside)")
                lines.add_to_total(total, "term")
        for total in totals:
            lines.store_total(total, f"own_totals + {total.position}")
    return Source(lines.text(), 8)


def column_sums_source(kernel: Kernel, band_height: int) -> Source:
    """A task is a range of the columns of one tensor's matrices."""
    lines, sums, shape = Lines(), kernel.column_sums, (_BANDS_AT_ONCE, COLUMNS_PER_TASK)
    with lines.task():
        lines.read_fields("height", "width")
        lines.add(
            f"first_band = tl.load(own_numbers + {FIRST_BAND}).to(tl.int64)",
            f"per_matrix = (height + {band_height - 1}) // {band_height}",
            f"at = start + tl.arange(0, {COLUMNS_PER_TASK})[None, :]",
        )
        for k, buffer in enumerate(sums):
            lines.add(f"lanes = tl.full({shape}, 0, tl.float64)")
            with lines.under(f"for offset in range(0, per_matrix, {_BANDS_AT_ONCE}):"):
                lines.add(
                    f"in_matrix = tl.arange(0, {_BANDS_AT_ONCE}).to(tl.int64)[:, None] + offset",
                    "band = at // width * per_matrix + in_matrix",
                    f"place = first_band + (band * {len(sums)} + {k}) * width + at % width",
                    "lanes += tl.load(bands + place, (in_matrix < per_matrix) & (at < stop), 0)",
                )
            lines.add(
                f"sums = tl.load(fields + {field(buffer)}).to(tl.pointer_type(tl.float64))",
                "tl.store(sums + at, tl.reduce(lanes, 0, add, keep_dims=True), at < stop)",
            )
    return Source(lines.text(), 8)
