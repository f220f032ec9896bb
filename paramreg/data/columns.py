"""The in-memory form of a table's columns, shared by the CSV and Parquet readers."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

import attrs
import numpy as np

from paramreg.data.decoding import PathLike
from paramreg.errors import DataError, list_names, suggest

ITEM_SEPARATOR = "\x1f"  # joins the items of a Parquet list into one cell


@attrs.frozen(eq=False)
class Column:
    """A dictionary-encoded column: row ``i`` holds ``cells[codes[i]]``.

    If the file stores the column as numbers, ``numbers[j]`` is the value of ``cells[j]``.
    """

    name: str
    cells: list[str]
    codes: np.ndarray
    numbers: np.ndarray | None = None


@attrs.frozen(eq=False)
class Table:
    """The requested columns of a file, and the line number on which each row starts.

    For a Parquet file, ``delimiter`` is empty and ``lines`` holds row numbers, starting at 1.
    """

    path: PathLike
    delimiter: str
    columns: dict[str, Column]
    lines: np.ndarray

    def error(self, column: Column, cell: str, problem: str, key: str = "") -> DataError:
        """Build an error that points to the first occurrence of ``cell`` in ``column``."""
        line = self.lines[np.argmax(column.codes == column.cells.index(cell))]
        place = f"{self.path}, {'line' if self.delimiter else 'row'} {line}"
        return DataError(f"{place}, column {column.name!r}: {cell[:60]!r} {problem}", key=key)


def column_key(name: str) -> str:
    """Normalize a column name by dropping letter case and word separators."""
    return re.sub(r"[\s_.-]+", "", unicodedata.normalize("NFKC", name).casefold())


def absent_columns(header: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the names that are not in the header."""
    present = set(map(column_key, header))
    return [name for name in names if column_key(name) not in present]


def find_columns(where: str, header: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Return the index of each name in the header. ``where`` is the prefix for messages."""
    if absent := absent_columns(header, names):
        unused = list(filter(None, absent_columns(names, header)))
        hint = suggest(absent[0], unused) if unused else "Add it, or take it out of the config."
        raise DataError(f"{where}: no column {list_names(absent)}. {hint}")
    keys, indices = list(map(column_key, header)), dict[str, int]()
    for name in names:
        similar = [place for place, key in enumerate(keys) if key == column_key(name)]
        found = [place for place in similar if header[place] == name] or similar
        if len(found) > 1:
            raise DataError(
                f"{where}: columns {found[0] + 1} and {found[1] + 1} could both be {name!r}. "
                "Rename one."
            )
        if others := [header[p] for p in similar if p != found[0] and header[p] not in names]:
            problem = f"there are columns {name!r} and {others[0]!r}, and only {name!r} is read."
            warnings.warn(f"{where}: {problem}", stacklevel=2)
        for other, place in indices.items():
            if place == found[0] and other != name:
                problem = f"{other!r} and {name!r} are both read from the column {header[place]!r}."
                warnings.warn(f"{where}: {problem}", stacklevel=2)
        indices[name] = found[0]
    return indices
