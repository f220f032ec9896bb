"""Read the input columns that ``predict --keep`` copies into its results."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from paramreg.data.decoding import read_chunks
from paramreg.data.json_records import JsonRecords
from paramreg.data.parquet import is_parquet
from paramreg.data.tables import read_pieces
from paramreg.data.text_formats import BadLine, read_keys

_JSON_START = re.compile(r"(\[\s*)?\{")


def read_kept(path: Path, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the named cells of each table row, or the named keys of each JSON record."""
    start = "" if is_parquet(path) else next(filter(None, map(str.lstrip, read_chunks(path))), "")
    if not _JSON_START.match(start):
        for table in read_pieces(path, names):
            columns = [table.columns[name] for name in names]
            cells = [map(column.cells.__getitem__, column.codes.tolist()) for column in columns]
            yield from (dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True))
        return
    records = JsonRecords.open(path)
    for number, _, line in records:
        try:
            values = read_keys(line, names)
            if absent := [name for name in names if name not in values]:
                raise BadLine(f"there is no key {absent[0]!r} to keep.")
        except BadLine as problem:
            raise records.error(number, problem) from None
        yield values
