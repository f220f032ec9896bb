"""Draw charts as SVG, for embedding in an HTML page."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from paramreg.cli.report.history import Series
from paramreg.cli.terminal import printable

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted")
_MAX_POINTS = 300
_MAX_ROWS = 120
_MAX_LABEL_LENGTH = 60
_ALARM = "#cf222e"
_LARGEST = 1e100  # matplotlib's tick arithmetic overflows near the largest float
_NUMBERS = FuncFormatter(lambda x, _: f"{x:,.0f}" if 1e3 <= x < 1e6 else f"{x:.4g}")
# The last 100 steps of a long run differ only in their last digits.
_POSITIONS = FuncFormatter(lambda x, _: f"{x:,.0f}" if 1e3 <= x < 1e9 else f"{x:.4g}")
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "paramreg",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa4af",
    "axes.labelcolor": "#57606a",
    "xtick.color": "#57606a",
    "ytick.color": "#57606a",
    "grid.color": "#e8ebee",
    "figure.constrained_layout.use": True,
}


def line_style(index: int) -> tuple[str, str]:
    """Return the colour and the dash pattern of the run with this index."""
    cycle, place = divmod(index, len(_COLOURS))
    return _COLOURS[place], _DASHES[cycle % len(_DASHES)]


def line_chart(
    lines: Mapping[int, Series],
    stage_ends: Mapping[int, Sequence[float]],
    axis: str,
    stars: Mapping[int, tuple[float, float]],
    marks: Mapping[int, Sequence[float]],
) -> str:
    """Plot one quantity against ``axis``. The keys of each mapping are the indices of runs.

    ``stars`` are points to highlight, and ``marks`` are positions to mark along the top edge.
    """
    with _styled():
        figure = Figure(figsize=(4.6, 2.6))
        axes = figure.subplots()
        for index, series in lines.items():
            colour, dashes = line_style(index)
            steps, mean, low, high = _downsampled(series)
            marker = "o" if len(steps) <= 25 else ""
            axes.plot(steps, mean, color=colour, ls=dashes, lw=1.4, marker=marker, markersize=3)
            if len(steps) < len(series.steps):
                axes.fill_between(steps, low, high, color=colour, alpha=0.18, lw=0)
            for end in stage_ends[index]:
                axes.axvline(end, color=colour, lw=0.7, ls=":", alpha=0.7)
            if index in stars:
                axes.plot(*stars[index], "*", color=colour, markersize=11, mec="white", mew=0.6)
            if len(marks.get(index, ())):
                _mark_top_edge(axes, marks[index], colour if len(lines) > 1 else _ALARM)
        _scale_values(axes, lines.values())
        axes.set_xlim(left=0)
        _label_axis(axes, axis)
        return _svg(figure)


def worst_first_chart(lines: Sequence[Series], highlighted: int) -> str:
    """Plot a line for each parameter: the first few in colour, and the others in grey."""
    with _styled():
        figure = Figure(figsize=(4.6, 2.8))
        axes = figure.subplots()
        for index, series in reversed(list(enumerate(lines))):
            steps, values = np.asarray(series.steps), np.asarray(series.values)
            colour = line_style(index)[0] if index < highlighted else "#c4ccd4"
            marker = "o" if len(steps) <= 25 else ""
            width = 2.2 if index == 0 and highlighted else 1.0
            axes.plot(steps, _drawable(values), color=colour, lw=width, marker=marker, ms=3)
            if index < highlighted and not np.isfinite(values).all():
                _mark_top_edge(axes, steps[~np.isfinite(values)], colour)
        values = _drawable(np.concatenate([series.values for series in lines]))
        positive = values[values > 0]
        if len(positive) and positive.max() > 10 * positive.min():
            _use_log_scale(axes, values)
        axes.yaxis.set_major_formatter(_NUMBERS)
        axes.grid(axis="y")
        _label_axis(axes, "step")
        return _svg(figure)


def _mark_top_edge(axes: Any, positions: Any, colour: str) -> None:
    positions = np.asarray(positions)
    if len(positions) > _MAX_POINTS:  # merge marks that would overlap
        stretches = positions // (positions.max() / _MAX_POINTS)
        positions = positions[np.unique(stretches, return_index=True)[1]]
    style = {"transform": axes.get_xaxis_transform(), "clip_on": False, "gid": "marks"}
    axes.plot(positions, np.ones(len(positions)), "x", color=colour, markersize=5, **style)


def _scale_values(axes: Any, lines: Iterable[Series]) -> None:
    values = _drawable(np.concatenate([series.values for series in lines]))
    if _spans_decades(values):
        _use_log_scale(axes, values)
    axes.yaxis.set_major_formatter(_NUMBERS)
    axes.grid(axis="y")


def _use_log_scale(axes: Any, values: np.ndarray) -> None:
    axes.set_yscale("log", nonpositive="mask")
    positive = values[values > 0]
    if positive.max() < 100 * positive.min():  # powers of ten alone would give too few ticks
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _drawable(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), np.clip(values, -_LARGEST, _LARGEST), np.nan)


def heat_map(rows: Mapping[str, Series], axis: str, scale: tuple[float, float]) -> str | None:
    """Draw a row for each parameter, on a log ``scale``. Return None if all values are 0."""
    names, steps, table = _table(rows)
    if not np.isfinite(table).any():
        return None
    with _styled():
        figure = Figure(figsize=(11, 1.3 + 0.17 * len(names)))
        axes = figure.subplots()
        mesh = axes.pcolormesh(
            np.concatenate([[0], steps]),
            np.arange(len(names) + 1) - 0.5,
            table,
            norm=LogNorm(*scale),
            cmap="viridis",
            rasterized=True,
        )
        axes.set_yticks(
            range(len(names)), [printable(n[-_MAX_LABEL_LENGTH:]) for n in names], size=8
        )
        axes.tick_params(axis="y", length=0)
        axes.invert_yaxis()
        _label_axis(axes, axis)
        figure.colorbar(
            mesh,
            location="top",
            extend="both",
            ticks=LogLocator(),
            format="%g",
            aspect=50,
            shrink=0.5,
            fraction=0.3 / figure.get_figheight(),
        ).minorticks_off()
        return _svg(figure)


def _downsampled(series: Series) -> tuple[np.ndarray, ...]:
    """Downsample to steps and the mean, minimum and maximum near each, so spikes stay visible."""
    steps, values = np.asarray(series.steps), np.asarray(series.values)
    finite = np.isfinite(values)
    values = _drawable(values)
    starts = np.arange(0, len(steps), -(-len(steps) // _MAX_POINTS))
    return (
        np.add.reduceat(steps, starts) / np.diff(starts, append=len(steps)),
        np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(finite * 1, starts),
        np.fmin.reduceat(values, starts),
        np.fmax.reduceat(values, starts),
    )


def _spans_decades(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)]
    return bool(len(values) and values.min() > 0 and values.max() > 30 * np.median(values))


def _table(by_name: Mapping[str, Series]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return row names, steps and values. Large models get the median over repeated layers."""
    steps = np.unique([step for series in by_name.values() for step in series.steps])
    rows: dict[str, list[np.ndarray]] = {}
    for name, series in by_name.items():
        row = np.full(len(steps), np.nan)
        row[np.searchsorted(steps, series.steps)] = series.values
        label = re.sub("[0-9]+", "*", name) if len(by_name) > _MAX_ROWS else name
        rows.setdefault(label, []).append(np.where(row > 0, row, np.nan))
    names = list(rows)
    if len(names) > _MAX_ROWS:
        rest = [row for name in names[_MAX_ROWS:] for row in rows.pop(name)]
        rows[f"{len(rest):,} others"] = rest
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN columns
        return list(rows), steps, np.array([np.nanmedian(row, axis=0) for row in rows.values()])


def _label_axis(axes: Any, axis: str) -> None:
    axes.set_xlabel(axis)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=axis != "seconds", steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(_POSITIONS)


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings(), np.errstate(invalid="ignore"):
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        yield


def _svg(figure: Figure) -> str:
    file = io.StringIO()
    figure.savefig(
        file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    text = file.getvalue()
    return text[text.index("<svg") :]
