"""The rows of CSV and TSV files, as spreadsheets and scripts save them."""

import array
import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from paramreg.data.columns import Column, Table, absent_columns, place_columns
from paramreg.data.decoding import PathLike, read_lines
from paramreg.data.numbers import DECIMAL_CHARACTER, parse_number
from paramreg.errors import DataError, list_names

Row: TypeAlias = tuple[int, list[str]]  # its first line, and its cells

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 50
_ROWS_JUDGED = 100
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_QUOTING = 'Put the whole cell in quotes, and write a quote inside it as "".'


@attrs.frozen
class _Header:
    cells: list[str]
    delimiter: str
    line: int
    last_line: int


def read_delimited(
    path: PathLike, names: Sequence[str], most_rows: int | None, warn_of_gaps: bool
) -> Iterator[Table]:
    """Yield the named columns, ``most_rows`` at a time."""
    header = _find_header(path, names)
    places = place_columns(f"{path}, line {header.line}", header.cells, names)
    rows = _without_total(path, header, _rows(path, header, warn_of_gaps))
    first = list(itertools.islice(rows, _ROWS_JUDGED))
    if not first:
        raise DataError(f"{path} has a header on line {header.line} but no rows below it.")
    if len(places) > 2 and not _has_value(first[0][1][place] for place in places.values()):
        raise DataError(
            f"{path}, line {first[0][0]}: the first row has no value in any column that is used. "
            "If it gives units or underlines the header, remove it."
        )
    _warn_of_row_labels(path, header, first)
    rows = itertools.chain(first, rows)
    while len((table := _table(path, header, places, itertools.islice(rows, most_rows))).lines):
        yield table


def _table(path: PathLike, header: _Header, places: dict[str, int], rows: Iterable[Row]) -> Table:
    distinct: dict[str, dict[str, int]] = {name: {} for name in places}
    codes = {name: array.array("i") for name in places}
    targets = [(place, distinct[name], codes[name]) for name, place in places.items()]
    starts = array.array("q")
    for line, row in rows:
        starts.append(line)
        for place, known, column_codes in targets:
            column_codes.append(known.setdefault(row[place], len(known)))
    columns = {name: Column(name, list(distinct[name]), np.array(codes[name])) for name in places}
    return Table(path, header.delimiter, columns, np.array(starts))


def _has_value(cells: Iterable[str]) -> bool:
    return any(map(str.isalnum, "".join(cells)))


def _reader(lines: Iterable[str], delimiter: str) -> "csv._reader":  # type: ignore[name-defined]
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _header_candidates(top: list[str]) -> Iterator[_Header]:
    for start, delimiter in itertools.product(range(len(top)), _DELIMITERS):
        reader = _reader(top[start:], delimiter)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:
            continue
        if any(cells):
            yield _Header(cells, delimiter, start + 1, start + reader.line_num)


def _find_header(path: PathLike, names: Sequence[str]) -> _Header:
    top = [line + "\n" for line in itertools.islice(read_lines(path), _HEADER_WITHIN_LINES)]
    candidates = list(_header_candidates(top))
    if not candidates:
        raise DataError(f"{path} is empty, or its first {_HEADER_WITHIN_LINES} lines are.")
    header = min(
        candidates, key=lambda one: (len(absent_columns(one.cells, names)), -len(one.cells))
    )
    if len(absent_columns(header.cells, names)) == len(names):
        raise DataError(
            f"{path} has no header: none of its first {_HEADER_WITHIN_LINES} lines names the "
            f"columns {list_names(names)}, separated by commas, tabs, semicolons or bars. "
            f"Line {header.line} has {list_names(cell[:30] for cell in header.cells)}."
        )
    return header


def _parsed(path: PathLike, header: _Header) -> Iterator[Row]:
    """Every record below the header, empty ones too."""
    taken: list[str] = []  # the lines of the record that is being read

    def lines() -> Iterator[str]:
        for text in itertools.islice(read_lines(path), header.last_line, None):
            taken.append(text)
            yield text + "\n"

    line, has_warned = header.last_line + 1, False
    try:
        for cells in _reader(lines(), header.delimiter):
            if len(taken) > 1 and (doubt := _swallowed_rows(path, header, line, taken, len(cells))):
                if not has_warned:
                    warnings.warn(doubt, stacklevel=2)
                has_warned = True
            yield line, [cell.strip() for cell in cells]
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a quote is unclosed or out of place, or a cell is too long "
            f"({error}). {_QUOTING}"
        ) from error


def _swallowed_rows(
    path: PathLike, header: _Header, line: int, texts: list[str], width: int
) -> str | None:
    """Say so if the lines of one quoted cell could be rows, and refuse if they must be."""
    rows = [[cell.strip() for cell in text.split(header.delimiter)] for text in texts if text]
    if width < 2 or any(len(row) != width for row in rows):
        return None
    doubt = (
        f"{path}, lines {line} to {line + len(texts) - 1} look like {len(rows)} rows, but a quote "
        "on the first and one on the last join them into one."
    )

    def kinds(row: list[str]) -> list[bool | None]:
        return [None if '"' in c or not c else any(map(str.isdigit, c)) for c in row]

    pairs = zip(kinds(rows[0]), kinds(rows[-1]), strict=True)
    alike = [first == last for first, last in pairs if None not in (first, last)]
    if 2 * sum(alike) > len(alike):
        if '"' in rows[0]:
            raise DataError(f"{doubt} If those are ditto marks, write out what they stand for.")
        if header.delimiter == "\t":
            raise DataError(f"{doubt} {_QUOTING}")
    return f"{doubt} If they are rows, mend each such cell: {_QUOTING.lower()}"


def _rows(path: PathLike, header: _Header, warn_of_gaps: bool) -> Iterator[Row]:
    named = 1 + max(place for place, cell in enumerate(header.cells) if cell)
    width, gap, blank = None, None, None
    for line, row in _parsed(path, header):
        if not any(row) or row == header.cells:
            # Editors put blank lines under a header, but a row of delimiters may be a record.
            blank = blank or (line if width or len(row) > 1 or named == 1 else None)
            gap = gap or (line if len(row) > 1 else None)
            continue
        gap = gap or blank
        # Rows may end in spare delimiters, but only if all do: one that differs has shifted.
        has_spare_cell = any(row[len(header.cells) :])
        if width is None and len(row) >= named and not has_spare_cell:
            width = len(row)
        if len(row) != width or has_spare_cell:
            expected = len(header.cells) if len(row) == width else width or named
            raise DataError(
                f"{path}, line {line}: expected {expected} cells, got {len(row)} in "
                f"{header.delimiter.join(row)[:60]!r}. Give every column a name, give every row "
                f"a cell for each column, and quote a cell that holds {header.delimiter!r}."
            )
        yield line, row
    if gap and warn_of_gaps:
        warnings.warn(
            f"{path}, line {gap} is empty or repeats the header. Such rows get no result, so "
            "later results do not line up with the file. `predict --keep COLUMN` carries ids.",
            stacklevel=2,
        )


def _warn_of_row_labels(path: PathLike, header: _Header, rows: list[Row]) -> None:
    """R writes no name for its column of row labels, so the names sit one column to the left."""
    firsts = {row[0] for _, row in rows}
    if len(rows[0][1]) == len(header.cells) + 1 and len(firsts) == len(rows) > 1:
        warnings.warn(
            f"{path}, line {rows[0][0]}: rows have one more cell than the header. The last is "
            f"empty and is ignored, so {rows[0][1][0]!r} is read as {header.cells[0]!r}. If the "
            "first cell is a row label, add a name for it to the header.",
            stacklevel=2,
        )


def _without_total(path: PathLike, header: _Header, rows: Iterator[Row]) -> Iterator[Row]:
    """Leave out a last row that adds up the others, and point out any other that may."""
    has_warned = False
    for (line, row), following in itertools.pairwise(itertools.chain(rows, [(0, [])])):
        label = next(filter(None, row))
        if _TOTAL.fullmatch(label):
            if not following[0] and _adds_up(path, header, line, row):
                return
            if not has_warned:
                doubt = (
                    f"starts with {label!r}, and is read as data. If it is a summary, remove it."
                )
                warnings.warn(f"{path}, line {line} {doubt}", stacklevel=2)
            has_warned = True
        yield line, row


def _adds_up(path: PathLike, header: _Header, line: int, total: list[str]) -> bool:
    """Whether one of a row's numbers is the sum of the two or more above it."""
    stated = {
        (place, mark): value
        for (place, cell), mark in itertools.product(enumerate(total), DECIMAL_CHARACTER)
        if (value := parse_number(cell, mark))
    }
    sums, terms = np.zeros(len(stated)), np.zeros(len(stated))
    for _, row in itertools.takewhile(lambda row: row[0] < line, _rows(path, header, False)):
        values = np.nan_to_num([parse_number(row[place], mark) or 0 for place, mark in stated])
        sums, terms = sums + values, terms + (values != 0)
    return bool((np.isclose(sums, list(stated.values()), rtol=1e-4) & (terms > 1)).any())
