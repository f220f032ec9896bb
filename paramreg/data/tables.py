"""Named columns out of CSV, TSV and Parquet files."""

from collections.abc import Iterator, Sequence

from paramreg.data.columns import Column, Table, column_key
from paramreg.data.decoding import PathLike
from paramreg.data.delimited import read_delimited
from paramreg.data.parquet import is_parquet, read_parquet

__all__ = ["Column", "Table", "column_key", "read_pieces", "read_table"]

_CELLS_IN_A_PIECE = 2**17


def read_table(path: PathLike, names: Sequence[str]) -> Table:
    """Read the named columns into memory, and ignore the others.

    In text, the header is the line that holds the names, in any letter case and spacing; it also
    decides the delimiter. Lines above it, empty rows, repeats of the header and a last row of
    totals are skipped.
    """
    (table,) = _read(path, names, None, False)
    return table


def read_pieces(
    path: PathLike, names: Sequence[str], *, warn_of_gaps: bool = False
) -> Iterator[Table]:
    """Yield what ``read_table`` reads, some rows at a time, in memory of a fixed size.

    ``warn_of_gaps`` is for callers who write a result for each row: skipped rows shift those.
    """
    return _read(path, names, max(256, _CELLS_IN_A_PIECE // len(names)), warn_of_gaps)


def _read(
    path: PathLike, names: Sequence[str], most_rows: int | None, warn_of_gaps: bool
) -> Iterator[Table]:
    if is_parquet(path):
        return read_parquet(path, names, most_rows)
    return read_delimited(path, names, most_rows, warn_of_gaps)
