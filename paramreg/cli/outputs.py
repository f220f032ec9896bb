"""Write results incrementally, as CSV, JSON Lines or ``.npy``."""

import contextlib
import csv
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from paramreg import files
from paramreg.cli.terminal import printable
from paramreg.errors import ConfigError, DataError, list_names
from paramreg.training.outputs.log import json_safe

Record = Mapping[str, Any]

# Spreadsheets evaluate a cell that starts like this as a formula, unless it is a number.
_FORMULA = re.compile(r"(?![-+][0-9.]+\Z)(?:\s*[-+=@]|[\t\r])")


@contextlib.contextmanager
def writing(out: Path, source: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``out`` once it is completely written."""
    if out.is_dir():
        raise ConfigError(f"--out is the folder {out}. Name a file.")
    if source is not None and out.exists() and source.exists() and out.samefile(source):
        raise ConfigError(f"--out would replace the data file {source}. Name another file.")
    is_device = out.exists() and not out.is_file()
    with (
        _naming_in_errors(out),
        contextlib.nullcontext(out) if is_device else files.replacing(out.resolve()) as path,
    ):
        yield path


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes ``out`` once it is complete."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} exists already. Give --out a new or empty folder.")
    with _naming_in_errors(out), files.replacing(out.resolve()) as path:
        path.mkdir()
        yield path


@contextlib.contextmanager
def standard_output() -> Iterator[IO[str]]:
    """Yield ``sys.stdout`` and flush it at the end, so that a failed write is reported."""
    try:
        with _naming_in_errors("standard output"):
            yield sys.stdout
            sys.stdout.flush()
    except OSError as error:
        if error.filename == "standard output":  # or Python's last flush would fail again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


@contextlib.contextmanager
def _naming_in_errors(out: Path | str) -> Iterator[None]:
    """Make a failed write name ``out``, instead of a temporary file or no file."""
    try:
        yield
    except OSError as error:
        is_ours = ".partial" in str(error.filename) or isinstance(error, FileExistsError)
        if error.errno is None or not (error.filename is None or is_ours):
            raise
        raise OSError(error.errno, error.strerror, str(out)) from error


def to_json(value: Any) -> str:
    """Return one line of strict JSON, in which NaN and infinity become null."""
    return json.dumps(json_safe(value))


def write_records(records: Iterable[Record], file: IO[str], file_format: str | None) -> int:
    """Write records as "csv" or "jsonl", and return how many there were.

    Without a format, the output is CSV unless the first record has nested values.
    """
    plain = map(json_safe, records)
    first = next(plain, None)
    if first is None:
        return 0
    if file_format is None:
        is_nested = any(isinstance(value, list | dict) for value in first.values())
        file_format = "jsonl" if is_nested else "csv"
    table = csv.writer(file, lineterminator="\n")
    if file_format == "csv":
        table.writerow(map(_cell, first))
    count = 0
    for count, record in enumerate(itertools.chain([first], plain), 1):
        if file_format == "jsonl":
            file.write(json.dumps(record) + "\n")
        elif record.keys() == first.keys():
            table.writerow(_cell(record[key]) for key in first)
        else:
            raise ConfigError(
                f"Prediction {count} has the fields {list_names(record)}, but the first has "
                f"{list_names(first)}, which CSV cannot hold. Add --format jsonl."
            )
    return count


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    if isinstance(value, str):
        return printable(f"'{value}" if _FORMULA.match(value) else value)
    return value


def write_npy(rows: int, batches: Iterator[np.ndarray], file: IO[bytes]) -> tuple[int, ...]:
    """Write ``rows`` rows as one float32 array, a batch at a time. Return its shape."""
    first = next(batches, None)
    if first is None:
        raise DataError("The data holds no rows to encode.")
    shape = (rows, *first.shape[1:])
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for batch in itertools.chain([first], batches):
        if batch.shape[1:] != shape[1:]:
            raise ConfigError(
                f"The task's encode gave rows of shape {shape[1:]} and then {batch.shape[1:]}. "
                "Pool them to one size."
            )
        file.write(batch.astype("<f4", copy=False).tobytes())
    return shape
