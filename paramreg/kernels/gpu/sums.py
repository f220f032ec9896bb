"""The follow-up kernels that add up the programs' partial results, in a fixed order.

They take the arguments that ``source.py`` describes.
"""

from paramreg.kernels.gpu.source import FIRST_BAND, KernelSource, SourceBuilder
from paramreg.kernels.gpu.writer import TILE
from paramreg.kernels.kernel import Kernel
from paramreg.kernels.table import field

COLUMNS_PER_TASK = 32
_BANDS_AT_ONCE = TILE // COLUMNS_PER_TASK


def totals_source(kernel: Kernel) -> KernelSource:
    """Return the kernel that finishes the totals. A task is one tensor's range of ``partials``."""
    lines, totals = SourceBuilder(), kernel.totals
    with lines.task():
        for total in totals:
            lines.start_total(total)
        with lines.under(f"for offset in range(start, stop, {TILE}):"):
            lines.add(f"at = tl.arange(0, {TILE}).to(tl.int64) + offset", "inside = at < stop")
            for k, total in enumerate(totals):
                lines.add(f"term = tl.load(partials + at * {len(totals)} + {k}, inside)")
                lines.add_to_total(total, "term")
        for total in totals:
            lines.store_total(total, f"own_totals + {total.position}")
    return KernelSource(lines.text(), 8)


def column_sums_source(kernel: Kernel, band_height: int) -> KernelSource:
    """Return the kernel that finishes the column sums. A task is a range of a tensor's columns."""
    lines, sums, shape = SourceBuilder(), kernel.column_sums, (_BANDS_AT_ONCE, COLUMNS_PER_TASK)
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
    return KernelSource(lines.text(), 8)
