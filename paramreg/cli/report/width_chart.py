"""The plot of a coordinate check."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from paramreg.cli.report.charts import line_style
from paramreg.cli.terminal import printable

_MAX_IN_LEGEND = 21  # the number of distinct line styles


def write_width_chart(
    changes: Mapping[str, Sequence[float]],
    setting: str,
    widths: Sequence[str],
    path: Path,
    file_format: str,
) -> None:
    """Draw a line for each layer. Under muP the lines are flat."""
    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(8, 4.2), layout="constrained")
        axes, lines = figure.subplots(), dict[str, Line2D]()
        for layer, row in changes.items():
            values = np.array([value if 0 < value < np.inf else np.nan for value in row])
            if np.isfinite(values).any():
                colour, dashes = line_style(len(lines))
                (lines[layer],) = axes.semilogy(values, color=colour, ls=dashes, marker=".")
        axes.set_xticks(range(len(widths)), list(map(printable, widths)))
        axes.set(xlabel=printable(setting), ylabel="RMS change of the output")
        if 0 < len(lines) <= _MAX_IN_LEGEND:
            labels = list(map(printable, lines))
            figure.legend(lines.values(), labels, loc="outside right upper", frameon=False)
        figure.savefig(path, format=file_format)
