"""Read named columns from CSV, TSV and Parquet files."""

from collections.abc import Iterator, Sequence

from paramreg.data.columns import Column, Table, column_key
from paramreg.data.decoding import PathLike
from paramreg.data.delimited import read_delimited
from paramreg.data.parquet import is_parquet, read_parquet

__all__ = ["Column", "Table", "column_key", "read_pieces", "read_table"]

_CELLS_IN_A_PIECE = 2**17


def read_table(path: PathLike, names: Sequence[str]) -> Table:
    """Read the named columns into memory, and ignore the others.

    In a text file, the header is the line that contains the names, ignoring letter case and
    spacing. It also determines the delimiter. Lines above it, empty rows, repeats of the header and
    a last row of totals are skipped.
    """
    (table,) = _read(path, names, None, False)
    return table


def read_pieces(
    path: PathLike, names: Sequence[str], *, warn_of_gaps: bool = False
) -> Iterator[Table]:
    """Like ``read_table``, but yield the rows in chunks, so that memory use is bounded.

    Set ``warn_of_gaps`` if you write one result per row, since a skipped row misaligns the results.
    """
    return _read(path, names, max(256, _CELLS_IN_A_PIECE // len(names)), warn_of_gaps)


def _read(
    path: PathLike, names: Sequence[str], max_rows: int | None, warn_of_gaps: bool
) -> Iterator[Table]:
    if is_parquet(path):
        return read_parquet(path, names, max_rows)
    return read_delimited(path, names, max_rows, warn_of_gaps)
