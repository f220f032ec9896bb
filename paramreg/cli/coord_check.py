"""``paramreg coord-check``."""

import math
from pathlib import Path

from paramreg.cli import outputs
from paramreg.cli.shipped import find_config
from paramreg.cli.terminal import aligned, say
from paramreg.errors import ConfigError, import_extra, list_names
from paramreg.experiment import load_experiment, runs
from paramreg.experiment.spaces import Range, parse_range
from paramreg.training.coord_check import layer_changes

_MAX_RATIO = 2
_PLOT_FORMATS = ("svg", "png", "pdf")


def coord_check(config: str, overrides: list[str], steps: int, out: Path) -> None:
    if (file_format := out.suffix.lower().lstrip(".")) not in _PLOT_FORMATS:
        raise ConfigError(f"--out must end in .svg, .png or .pdf, got {out}.")
    import_extra("matplotlib", "report")
    from paramreg.cli.report.width_chart import write_width_chart

    source, (widths, place) = find_config(config), _widths(overrides)
    source = runs.config_of(source) if source.is_dir() else source
    experiments = [
        load_experiment(source, [*overrides[:place], f"{widths.key}={w}", *overrides[place + 1 :]])
        for w in widths.values
    ]
    columns = []
    for experiment in experiments:
        with experiment.locating_errors():
            columns.append(layer_changes(experiment.trainer(), steps))
    layers = [layer for layer in columns[0] if all(layer in column for column in columns)]
    if not layers:
        raise ConfigError(f"No layer has the same name for every {widths.key}.")
    changes = {layer: [column[layer] for column in columns] for layer in layers}

    length = f"{steps} step{'s' * (steps > 1)}"
    say(f"The RMS change of each layer's output in {length}, by {widths.key}:\n")
    say(f"{_table(changes, widths)}\n\n{_verdict(changes)}")
    with outputs.writing(out) as path:
        write_width_chart(changes, widths.key, widths.values, path, file_format)
    say(f"Wrote {out}")


def _widths(overrides: list[str]) -> tuple[Range, int]:
    """Return the one override that is a choice, and its position."""
    ranges = [(found, i) for i, text in enumerate(overrides) if (found := parse_range(text))]
    if len(ranges) != 1 or ranges[0][0].kind != "choice" or len(ranges[0][0].values) < 2:
        raise ConfigError(
            "Give one setting two or more values to compare, as in "
            "'task.width=choice(64,256,1024)'."
        )
    key = ranges[0][0].key
    if sum(text.partition("=")[0].strip() == key for text in overrides) > 1:
        raise ConfigError(f"{key} is compared, and given again. Keep one.")
    return ranges[0]


def _ratio(changes: list[float]) -> float:
    """Return the largest change over the smallest. It is 1 for a layer that never changes."""
    if not all(map(math.isfinite, changes)):
        return math.inf
    return max(changes) / min(changes) if min(changes) else math.inf if max(changes) else 1.0


def _table(changes: dict[str, list[float]], widths: Range) -> str:
    rows = [
        [name, *(f"{x:.3g}" for x in row), f"{_ratio(row):.2f}"] for name, row in changes.items()
    ]
    return aligned([["layer", *widths.values, "max/min"], *rows])


def _verdict(changes: dict[str, list[float]]) -> str:
    if not any(map(any, changes.values())):
        return "No layer has changed. Is the learning rate 0 in these steps? Try more --steps."
    worst_first = sorted(changes, key=lambda layer: -_ratio(changes[layer]))
    if over := [layer for layer in worst_first if _ratio(changes[layer]) > _MAX_RATIO]:
        return (
            f"The change varies by more than a factor of {_MAX_RATIO} in {len(over)} of "
            f"{len(changes)} layers: {list_names(over)}."
        )
    return f"Every layer's change stays within a factor of {_MAX_RATIO}."
