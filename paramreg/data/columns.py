"""A table's named columns, whichever format they came from."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

import attrs
import numpy as np

from paramreg.data.decoding import PathLike
from paramreg.errors import DataError, list_names, suggest

ITEM_SEPARATOR = "\x1f"  # between the items of a Parquet list, in its cell


@attrs.frozen(eq=False)
class Column:
    """One column, with each distinct cell stored once: row ``i`` holds ``cells[codes[i]]``.

    ``numbers`` has the value of each of ``cells``, if the file stores them as numbers.
    """

    name: str
    cells: list[str]
    codes: np.ndarray
    numbers: np.ndarray | None = None


@attrs.frozen(eq=False)
class Table:
    """The columns that were asked for, and the line on which each row starts.

    A Parquet file has no ``delimiter``, and its ``lines`` count rows from 1.
    """

    path: PathLike
    delimiter: str
    columns: dict[str, Column]
    lines: np.ndarray

    def error(self, column: Column, cell: str, problem: str, key: str = "") -> DataError:
        """An error about the first place where ``cell`` occurs in ``column``."""
        line = self.lines[np.argmax(column.codes == column.cells.index(cell))]
        place = f"{self.path}, {'line' if self.delimiter else 'row'} {line}"
        return DataError(f"{place}, column {column.name!r}: {cell[:60]!r} {problem}", key=key)


def column_key(name: str) -> str:
    """What stays of a column's name without letter case and word separators."""
    return re.sub(r"[\s_.-]+", "", unicodedata.normalize("NFKC", name).casefold())


def absent_columns(header: Sequence[str], names: Sequence[str]) -> list[str]:
    """The names that no cell of the header matches."""
    present = set(map(column_key, header))
    return [name for name in names if column_key(name) not in present]


def place_columns(where: str, header: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The position of each name in the header. Messages start with ``where``."""
    if absent := absent_columns(header, names):
        spare = list(filter(None, absent_columns(names, header)))
        hint = suggest(absent[0], spare) if spare else "Add it, or take it out of the config."
        raise DataError(f"{where}: no column {list_names(absent)}. {hint}")
    keys, places = list(map(column_key, header)), dict[str, int]()
    for name in names:
        alike = [place for place, key in enumerate(keys) if key == column_key(name)]
        found = [place for place in alike if header[place] == name] or alike
        if len(found) > 1:
            raise DataError(
                f"{where}: columns {found[0] + 1} and {found[1] + 1} could both be {name!r}. "
                "Rename one."
            )
        if others := [header[p] for p in alike if p != found[0] and header[p] not in names]:
            doubt = f"there are columns {name!r} and {others[0]!r}, and only {name!r} is read."
            warnings.warn(f"{where}: {doubt}", stacklevel=2)
        for other, place in places.items():
            if place == found[0] and other != name:
                doubt = f"{other!r} and {name!r} are both read from the column {header[place]!r}."
                warnings.warn(f"{where}: {doubt}", stacklevel=2)
        places[name] = found[0]
    return places
