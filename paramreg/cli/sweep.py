"""``paramreg sweep``."""

from pathlib import Path

from paramreg.cli.progress import Display
from paramreg.cli.shipped import find_config
from paramreg.cli.terminal import aligned, complain, format_number, say
from paramreg.errors import ConfigError, TrainingError
from paramreg.experiment import runs
from paramreg.experiment.sweeps import BEST, Sweep, Trial
from paramreg.training import Interrupted, ranks


def sweep(config: str, overrides: list[str], trials: int, out: Path, resume: bool) -> int:
    if ranks.world_size() > 1:
        raise ConfigError("A sweep runs in one process. Start it without torchrun.")
    source = find_config(config)
    search = Sweep(runs.config_of(source) if source.is_dir() else source, overrides, out)
    with search.opened(resume):
        say(f"Sweep folder: {out}. Looking for the {search.direction} {search.metric}.")
        data = search.example.sections["data"]
        if data.test is not None and data.validation is None:
            complain("warning: Trials are chosen by data.test. Set data.validation instead.")
        try:
            while sum(trial.state != "running" for trial in search.trials()) < trials:
                if search.is_exhausted():
                    say(f"\nAll {search.combinations:,} combinations have been tried.")
                    break
                _run_next(search, trials)
        except Interrupted as stop:
            complain("Stopped and saved. To continue, repeat the command with --resume.")
            return 128 + stop.signal
        search.raise_if_nothing_trained()
        search.write_best()
        say(f"\n{_table(search)}\n")
        if (best := search.best()) is None:
            raise TrainingError("No trial completed. Each one's cause is shown above.")
        say(f"Best: {best.folder}, {_outcome(search, best)}. Its config is {out / BEST}")
    return 0


def _run_next(search: Sweep, trials: int) -> None:
    trial = search.next_trial()
    settings = "  ".join(f"{key}={format_number(value)}" for key, value in trial.settings.items())
    say(f"\nTrial {len(search.trials())} of {trials}: {settings}")
    with Display() as display:
        trial = search.run(trial, display)
    best = search.best()
    so_far = f" Best so far: {best.folder.name}, {_outcome(search, best)}." if best else ""
    outcome = trial.problem or f"{_outcome(search, trial)}."
    say(f"{trial.folder.name} {trial.state}: {outcome}{so_far}")


def _outcome(search: Sweep, trial: Trial) -> str:
    return f"{search.metric} {format_number(trial.score)}"


def _table(search: Sweep) -> str:
    """Format the trials as a table: complete ones first, each state sorted from best to worst."""
    sign = 1 if search.direction == "lowest" else -1
    order = {"complete": 0, "pruned": 1}
    keys = [each.key for each in search.ranges]
    rows = [["trial", "state", search.metric, "steps", *keys]]
    ranked = sorted(search.trials(), key=lambda t: (order.get(t.state, 2), sign * (t.score or 0)))
    for trial in ranked:
        cells = [trial.score, trial.steps, *map(trial.settings.get, keys)]
        numbers = ["-" if cell is None else format_number(cell) for cell in cells]
        rows.append([trial.folder.name, trial.state, *numbers])
    return aligned(rows)
