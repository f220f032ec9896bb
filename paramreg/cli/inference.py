"""``paramreg eval``, ``predict``, ``encode`` and ``export``, which need only the run folder."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from paramreg.cli import outputs
from paramreg.cli.terminal import complain, say
from paramreg.data.kept import read_kept
from paramreg.errors import ConfigError, DataError
from paramreg.experiment import load_experiment, runs
from paramreg.training import TrainedModel, checkpoints, ranks
from paramreg.training.outputs import folder

_FORMAT_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl"}


def evaluate(run: Path, data: Path | None, device: str | None = None) -> None:
    with _trained(run, device) as trained:
        try:
            metrics = trained.evaluate(data)
        except DataError as error:
            if data is None:
                raise DataError(f"{error} To measure on another file, add --data FILE.") from error
            raise
    if ranks.rank() == 0:
        with outputs.standard_output():
            say(outputs.to_json(metrics))


def predict(
    run: Path,
    data: Path,
    out: Path | None,
    file_format: str | None,
    keep: Sequence[str] = (),
    device: str | None = None,
) -> None:
    _require_one_process()
    with _trained(run, device) as trained:
        records = trained.predict(data)
        if keep:
            records = _with_kept(records, data, keep)
        # Compute the first record now, so that bad data is reported before a file is created.
        records = itertools.chain(list(itertools.islice(records, 1)), records)
        if out is None:
            with outputs.standard_output() as stream:
                outputs.write_records(records, stream, file_format)
            return
        file_format = file_format or _FORMAT_BY_SUFFIX.get(out.suffix.lower())
        with (
            outputs.writing(out, data) as path,
            path.open("w", encoding="utf-8", newline="") as file,
        ):
            count = outputs.write_records(records, file, file_format)
    complain(f"Wrote {count:,} predictions to {out}")


def _with_kept(
    records: Iterator[dict[str, Any]], data: Path, keep: Sequence[str]
) -> Iterator[dict[str, Any]]:
    if data.is_dir():
        raise ConfigError(
            f"--keep takes columns of a table or of JSON Lines, and {data} is a folder."
        )
    for cells, record in itertools.zip_longest(read_kept(data, keep), records):
        if cells is None or record is None:
            raise DataError(
                f"--keep cannot match rows to predictions: {data} has "
                f"{'fewer' if cells is None else 'more'} rows than the task read from it."
            )
        yield {f"input_{key}" if key in record else key: cells[key] for key in cells} | record


def encode(run: Path, data: Path, out: Path, device: str | None = None) -> None:
    _require_one_process()
    with _trained(run, device) as trained:
        rows, batches = trained.encode(data)
        with outputs.writing(out, data) as path, path.open("wb") as file:
            shape = outputs.write_npy(rows, batches, file)
    complain(f"Wrote a float32 array of shape {shape} to {out}")


def export(
    run: Path, out: Path, merge: bool, data: Path | None = None, device: str = "cpu"
) -> None:
    _require_one_process()
    with outputs.new_folder(out) as path, _trained(run, device) as trained:
        trained.export(path, merge=merge, data=data)
    complain(f"Wrote {out}")


@contextlib.contextmanager
def _trained(run: Path, device: str | None) -> Iterator[TrainedModel]:
    is_checkpoint = (run / checkpoints.MANIFEST).exists()
    experiment = load_experiment(runs.config_of(run.resolve().parents[1] if is_checkpoint else run))
    with experiment.locating_errors():
        trained = experiment.trainer().load(run, device=device)
        is_finished = (run / folder.RESULT).exists() and (run / folder.WEIGHTS).exists()
        if not (is_checkpoint or is_finished) and ranks.rank() == 0:
            complain(
                f"warning: {run} is unfinished. Using its checkpoint of step {trained.step:,}."
            )
        yield trained


def _require_one_process() -> None:
    if ranks.world_size() > 1:
        raise ConfigError("This command runs in one process. Start it without torchrun.")
