"""The report's HTML. Everything that comes from a run folder goes through ``_text``."""

import array
import html
import math
from collections.abc import Iterable, Sequence

import attrs

from paramreg.cli.report.charts import heat_map, line_chart, line_style, worst_first_chart
from paramreg.cli.report.history import Run, Series
from paramreg.cli.terminal import format_duration, format_number, printable
from paramreg.experiment.plain import differences, show, to_yaml
from paramreg.training.divergence.failure import Parameter

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { margin: 0; background: #f6f8fa; color: #1f2328; font: 15px/1.5 system-ui, sans-serif; }
main, header div { max-width: 1240px; margin: auto; padding: 0 20px; }
main { padding-bottom: 48px; }
header { position: sticky; top: 0; padding: 10px 0; background: #fff; box-shadow: 0 1px #d8dee4; }
header div { display: flex; flex-wrap: wrap; gap: 2px 22px; align-items: baseline; }
h1 { margin: 0 auto 0 0; font-size: 18px; }
h2 { margin: 32px 0 8px; font-size: 17px; }
p { margin: -6px 0 10px; color: #57606a; font-size: 14px; }
i { display: inline-block; width: 20px; margin-right: 7px; vertical-align: middle; }
.grid { display: grid; gap: 12px; grid-template-columns: repeat(auto-fit, minmax(330px, 1fr)); }
.card { margin: 0 0 12px; padding: 10px 14px; overflow-x: auto; background: #fff;
  border: 1px solid #d8dee4; border-radius: 6px; }
.grid .card { margin: 0; max-width: 570px; }
figcaption, summary { font-size: 14px; font-weight: 600; overflow-wrap: anywhere; }
summary { cursor: pointer; }
svg { display: block; width: 100%; height: auto; }
svg text { font-family: system-ui, sans-serif !important; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 20px 5px 0; text-align: left; vertical-align: top; }
th { color: #57606a; font-size: 13px; }
td { border-top: 1px solid #e8ebee; }
.cause { margin: 0 0 16px; padding: 12px 16px; background: #fff1f0; border: 1px solid #f1b0b0;
  border-left: 4px solid #cf222e; border-radius: 6px; overflow-wrap: anywhere; }
.grid + .card { margin-top: 12px; }
pre { margin: 10px 0 4px; font: 13px/1.45 ui-monospace, monospace; }
"""
_TITLES = {
    "active_share": "active capacity",
    "loss_scale": "loss scale",
    "grad_norm": "gradient norm",
    "prodigy_d": "Prodigy's estimate d",
}
_NORM_TITLES = {
    "grad_norm": "gradient norm",
    "update_norm": "update norm",
    "weight_norm": "weight norm",
}
_HIGHLIGHTED, _LISTED, _DRAWN = 3, 8, 40  # how many of a failed run's parameters
_DETAILED_FAILURES = 3
_LISTED_SKIPS = 20


def make_page(runs: Sequence[Run], axis: str) -> str:
    """Return the whole page. ``axis`` is the x axis of the charts."""
    draw = _Charts(runs, axis)
    splits = {"validation" if run.setting("data", "validation") else "test" for run in runs}
    losses = [
        draw.line("", "loss", "training loss"),
        *draw.lines("eval", f"{' or '.join(sorted(splits))} "),
        *draw.lines("extras", "training "),
    ]
    internals = [draw.line("", name, title) for name, title in _TITLES.items()]
    internals += draw.lines("rule_weight_norms", "norm of the weights under ")
    internals += draw.lines("rule_grad_norms", "norm of the gradients under ")
    schedules = draw.lines("hyper", "")
    if not all(run.series["hyper"] for run in runs):
        schedules.append(draw.line("", "lr", "learning rate of the largest rule"))
    failed = [run for run in runs if run.failure]
    sections = [
        *(_failure(run, index < _DETAILED_FAILURES) for index, run in enumerate(failed)),
        _section("Results", _results(runs)),
        _section("Settings that differ", _differences(runs)),
        _section(
            "Loss and metrics",
            _grid(losses),
            "In a long run, a line is the mean of nearby steps and the band their range. "
            "A dotted vertical line ends a stage, a star marks the best value, and a cross on the "
            "top edge marks a skipped step.",
        ),
        _section("Skipped steps", _each_run(runs, [_skipped_steps(run) for run in runs])),
        _section("Scheduled hyperparameters", _grid(schedules)),
        _section("Optimizer", _grid(internals)),
        _section(
            "Update-to-weight ratio",
            draw.heat_maps("update_ratio", (1e-6, 1)),
            "The norm of one step's change to a parameter, over the norm of the parameter. "
            "White: it did not move.",
        ),
        _section("Norm of the weights", draw.heat_maps("weight_norms"), "White: it is 0."),
        _section(
            "Norm of the gradients",
            draw.heat_maps("grad_norms"),
            "Before clipping. White: there was none, or it was 0.",
        ),
        _section(
            "Registry",
            _each_run(runs, [run.registry and _pre(run.registry) for run in runs]),
            "Each parameter's rule in the latest stage, and what decided it.",
        ),
        _section(
            "Config",
            _each_run(runs, [run.config and _pre(to_yaml(run.config)) for run in runs], shown=0),
        ),
    ]
    legend = "".join(f"<span>{_label(index, run)}</span>" for index, run in enumerate(runs))
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>paramreg: {_text(", ".join(run.name for run in runs))}</title>
<style>{_STYLE}</style>
</head>
<body>
<header><div><h1>paramreg report</h1>{legend}</div></header>
<main>{"".join(sections)}</main>
</body>
</html>
"""


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _label(index: int, run: Run) -> str:
    colour, dashes = line_style(index)
    return f'<i style="border-top: 3px {dashes} {colour}"></i>{_text(run.name)}'


def _section(title: str, body: str, note: str = "") -> str:
    return body and f"\n<h2>{title}</h2>{note and f'<p>{note}</p>'}\n{body}"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    return f"<table><tr>{head}</tr>\n{body}</table>"


def _failure(run: Run, is_detailed: bool) -> str:
    """Return the cause of a run's failure, and its last steps by parameter."""
    assert run.failure is not None
    cause, step, parameters = run.failure
    head = f"\n<h2>{_text(run.name)} failed at step {step:,}</h2>\n"
    head += f'<div class="cause">{_text(cause)}</div>'
    if not (parameters and is_detailed):
        return head
    unusual = sum(parameter.unusual_from is not None for parameter in parameters)
    highlighted = min(unusual, _HIGHLIGHTED)
    note = (
        "The last steps by parameter, starting with the first whose norms became unusual. A cross "
        "on the top edge marks a value that was not finite."
        if unusual
        else "The last steps by parameter. No parameter's norms were unusual."
    )
    charts = []
    for norm, title in _NORM_TITLES.items():
        lines = [Series.of(parameter.norms[norm]) for parameter in parameters[:_DRAWN]]
        charts.append(_figure(title, worst_first_chart(lines, highlighted)))
    titles = (f"{title}, first to last" for title in _NORM_TITLES.values())
    rows = [_parameter_row(n, each, n < highlighted) for n, each in enumerate(parameters[:_LISTED])]
    table = _table(["parameter", "unusual from", *titles], rows)
    return f'{head}<p>{note}</p>{_grid(charts)}<div class="card">{table}</div>'


def _parameter_row(index: int, parameter: Parameter, is_highlighted: bool) -> list[str]:
    colour = line_style(index)[0] if is_highlighted else "#c4ccd4"
    since = "" if parameter.unusual_from is None else f"step {parameter.unusual_from:,}"
    changes = (
        " &rarr; ".join(map(format_number, parameter.first_and_last(n))) for n in _NORM_TITLES
    )
    return [
        f'<i style="border-top: 3px solid {colour}"></i>{_text(parameter.name)}',
        since,
        *changes,
    ]


def _skipped_steps(run: Run) -> str | None:
    if not any(culprits for _, culprits in run.skipped.values()):
        return None
    rows = []
    for step, (norm, culprits) in list(run.skipped.items())[-_LISTED_SKIPS:]:
        size = format_number(norm) if math.isfinite(norm) else "not finite" if culprits else ""
        rows.append([f"{step:,}", size, _text(", ".join(culprits))])
    if len(run.skipped) > len(rows):
        rows.insert(0, [f"{len(run.skipped) - len(rows):,} earlier ones", "", ""])
    return _table(["step", "gradient norm", "culprits, worst first"], rows)


def _figure(title: str, svg: str) -> str:
    return f'<figure class="card"><figcaption>{_text(title)}</figcaption>{svg}</figure>\n'


def _results(runs: Sequence[Run]) -> str:
    rows = []
    for run in runs:
        steps = f"{run.steps:,}" + (f", {len(run.skipped):,} skipped" if run.skipped else "")
        state = " (failed)" if run.failure else " (unfinished)" if run.result is None else ""
        row = {"steps": steps + state}
        if best := run.best():
            row[f"best {best[0]}"] = f"{format_number(best[1])} at step {best[2]:,}"
        row |= {name: format_number(value) for name, value in run.metrics().items()}
        if (seconds := run.total("seconds")) is not None:
            row |= {"time": format_duration(seconds), "ranks": str(run.ranks)}
        if (samples := run.total("samples")) is not None:
            row["samples"] = f"{samples:,.0f}"
        rows.append(row)
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [
        [_label(index, run), *(_text(row.get(name, "")) for name in names)]
        for index, (run, row) in enumerate(zip(runs, rows, strict=True))
    ]
    return f'<div class="card">{_table(["run", *map(_text, names)], cells)}</div>'


def _differences(runs: Sequence[Run]) -> str:
    known = {index: run for index, run in enumerate(runs) if run.config}
    changed = differences(*(run.config for run in known.values()))
    rows = [[_text(key), *(_text(show(v)) for v in values)] for key, values in changed.items()]
    header = ["key", *(_label(index, run) for index, run in known.items())]
    if not rows:
        return ""
    # A long list starts closed, or it would push the charts out of sight.
    return (
        f'<details class="card"{" open" * (len(rows) <= 10)}>'
        f"<summary>{len(rows):,} in all</summary>{_table(header, sorted(rows))}</details>"
    )


@attrs.frozen
class _Charts:
    """Draws the runs' series against one axis."""

    runs: Sequence[Run]
    axis: str

    def line(self, group: str, name: str, title: str) -> str:
        having = {index: run for index, run in enumerate(self.runs) if name in run.series[group]}
        if not having:
            return ""
        lines, stage_ends, stars, marks = {}, {}, {}, {}
        for index, run in having.items():
            lines[index] = self._placed(run, run.series[group][name])
            stage_ends[index] = list(run.positions([*run.stage_ends.values()][:-1], self.axis))
            if group == "eval" and (best := run.best()) and best[0] == name:
                stars[index] = run.positions([best[2]], self.axis)[0], best[1]
            if not group and name in ("loss", "grad_norm"):
                marks[index] = list(run.positions(list(run.skipped), self.axis))
        return _figure(title, line_chart(lines, stage_ends, self.axis, stars, marks))

    def lines(self, group: str, prefix: str) -> list[str]:
        names = dict.fromkeys(name for run in self.runs for name in run.series[group])
        return [self.line(group, name, prefix + name) for name in names]

    def heat_maps(self, group: str, scale: tuple[float, float] | None = None) -> str:
        """Draw a heat map for each run, all with the same colour scale."""
        tables = [
            {name: self._placed(run, series) for name, series in run.series[group].items()}
            for run in self.runs
        ]
        every = (x for table in tables for series in table.values() for x in series.values)
        powers = [math.log10(x) for x in every if 0 < x < math.inf] or [0]
        highest = math.floor(max(powers)) + 1
        scale = scale or (10.0 ** max(math.floor(min(powers)), highest - 8), 10.0**highest)
        return _each_run(self.runs, [heat_map(table, self.axis, scale) for table in tables])

    def _placed(self, run: Run, series: Series) -> Series:
        return Series(array.array("d", run.positions(series.steps, self.axis)), series.values)


def _grid(charts: list[str]) -> str:
    return f'<div class="grid">{"".join(charts)}</div>' if any(charts) else ""


def _each_run(runs: Sequence[Run], bodies: Sequence[str | None], shown: int = 2) -> str:
    """Return a collapsible card for each run. Only the first ``shown`` start open."""
    return "".join(
        f'<details class="card"{" open" * (index < shown)}>'
        f"<summary>{_label(index, run)}</summary>{body}</details>\n"
        for index, (run, body) in enumerate(zip(runs, bodies, strict=True))
        if body
    )


def _pre(text: str) -> str:
    return f"<pre>{_text(text)}</pre>"
