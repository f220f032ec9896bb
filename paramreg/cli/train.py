"""``paramreg train``."""

import contextlib
import shlex
from contextlib import AbstractContextManager
from pathlib import Path

from paramreg.cli.progress import Display
from paramreg.cli.shipped import find_config
from paramreg.cli.terminal import complain, say
from paramreg.errors import ConfigError
from paramreg.experiment import overwriting, runs
from paramreg.experiment.config import Experiment, load_experiment
from paramreg.training import Interrupted, Trainer, events, launch, ranks


def train(
    config: str,
    overrides: list[str],
    out: Path | None,
    resume: bool,
    overwrite: bool,
    nproc: int,
    allow_changed_data: bool = False,
) -> int:
    source = find_config(config)
    path = runs.config_of(source) if source.is_dir() else source
    experiment = load_experiment(path, overrides)
    if ranks.world_size() > 1 and nproc > 1:
        raise ConfigError("torchrun has started the processes already. Leave out --nproc.")

    with contextlib.ExitStack() as stack:
        if out is None:
            out = stack.enter_context(_default_folder(source, resume, overwrite))
        if nproc == 1:
            return _train_in_this_process(experiment, out, resume, overwrite, allow_changed_data)
        flags = ["--resume"] * resume + ["--overwrite"] * overwrite
        flags += ["--allow-changed-data"] * allow_changed_data
        return launch(nproc, ["train", str(path.absolute()), *overrides, f"--out={out}", *flags])


def _default_folder(source: Path, resume: bool, overwrite: bool) -> AbstractContextManager[Path]:
    if source.is_dir() and (resume or overwrite):
        return contextlib.nullcontext(source)
    if resume:
        return contextlib.nullcontext(runs.latest_folder(source.stem))
    if overwrite:
        raise ConfigError("Say which run to overwrite: add --out RUN.")
    if ranks.world_size() > 1:
        raise ConfigError("The ranks of a torchrun job must agree on a folder. Add --out RUN.")
    return runs.new_folder(source.resolve().name if source.is_dir() else source.stem)


def _train_in_this_process(
    experiment: Experiment, out: Path, resume: bool, overwrite: bool, allow_changed_data: bool
) -> int:
    is_rank_zero = ranks.rank() == 0
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display())

        def on_event(event: events.Event) -> None:
            if overwrite and isinstance(event, events.StepDone) and event.step == 2:
                overwriting.finish_or_undo(out)  # step 1 is logged, so the old run can go
            display(event)

        with experiment.locating_errors():
            trainer = Trainer(**experiment.sections, out=out, on_event=on_event)
        if is_rank_zero:
            claim = runs.claim(
                out,
                experiment,
                resume=resume,
                overwrite=overwrite,
                allow_changed_data=allow_changed_data,
            )
            changes = stack.enter_context(claim)
            say("\n".join([f"Run folder: {out}", *(f"Changed {change}" for change in changes)]))
        try:
            with experiment.locating_errors():
                trainer.fit(resume=resume, allow_changed_data=allow_changed_data)
        except Interrupted as stop:
            stack.close()
            if is_rank_zero:
                command = f"paramreg train {shlex.quote(str(out))} --resume"
                complain(f"Stopped and saved after step {stop.step:,}. To resume: {command}")
            return 128 + stop.signal
    return 0
