"""Read the input columns that ``predict --keep`` copies into its results."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from paramreg.data.decoding import read_lines
from paramreg.data.parquet import is_parquet
from paramreg.data.tables import read_pieces
from paramreg.data.text_formats import BadLine, read_keys
from paramreg.errors import DataError


def read_kept(path: Path, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the named cells of each table row, or the named keys of each JSON record."""
    if is_parquet(path) or not next(filter(str.strip, read_lines(path)), "").lstrip().startswith(
        "{"
    ):
        for table in read_pieces(path, names):
            columns = [table.columns[name] for name in names]
            cells = [map(column.cells.__getitem__, column.codes.tolist()) for column in columns]
            yield from (dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True))
        return
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                values = read_keys(line, names)
            except BadLine as problem:
                raise DataError(f"{path}, line {number}: {problem}") from None
            if absent := [name for name in names if name not in values]:
                raise DataError(f"{path}, line {number}: there is no key {absent[0]!r} to keep.")
            yield values
