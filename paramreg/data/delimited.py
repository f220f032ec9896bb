"""Read CSV and TSV files, in the forms that spreadsheets and scripts write them."""

import array
import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from paramreg.data.columns import Column, Table, absent_columns, find_columns
from paramreg.data.decoding import PathLike, read_lines
from paramreg.data.numbers import DECIMAL_CHARACTER, parse_number
from paramreg.errors import DataError, list_names

CsvRow: TypeAlias = tuple[int, list[str]]  # (number of its first line, cells)

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 50
_ROWS_SAMPLED = 100
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_HOW_TO_QUOTE = 'Put the whole cell in quotes, and write a quote inside it as "".'


@attrs.frozen
class _Header:
    cells: list[str]
    delimiter: str
    line: int
    last_line: int


def read_delimited(
    path: PathLike, names: Sequence[str], max_rows: int | None, warn_of_gaps: bool
) -> Iterator[Table]:
    """Yield the named columns in chunks of up to ``max_rows`` rows."""
    header = _find_header(path, names)
    indices = find_columns(f"{path}, line {header.line}", header.cells, names)
    rows = _without_total(path, header, _rows(path, header, warn_of_gaps))
    first = list(itertools.islice(rows, _ROWS_SAMPLED))
    if not first:
        raise DataError(f"{path} has a header on line {header.line} but no rows below it.")
    if len(indices) > 2 and not _has_value(first[0][1][index] for index in indices.values()):
        raise DataError(
            f"{path}, line {first[0][0]}: the first row has no value in any column that is used. "
            "If it gives units or underlines the header, remove it."
        )
    _warn_of_row_labels(path, header, first)
    rows = itertools.chain(first, rows)
    while len((table := _table(path, header, indices, itertools.islice(rows, max_rows))).lines):
        yield table


def _table(
    path: PathLike, header: _Header, indices: dict[str, int], rows: Iterable[CsvRow]
) -> Table:
    distinct: dict[str, dict[str, int]] = {name: {} for name in indices}
    codes = {name: array.array("i") for name in indices}
    targets = [(index, distinct[name], codes[name]) for name, index in indices.items()]
    starts = array.array("q")
    for line, row in rows:
        starts.append(line)
        for index, known, column_codes in targets:
            column_codes.append(known.setdefault(row[index], len(known)))
    columns = {name: Column(name, list(distinct[name]), np.array(codes[name])) for name in indices}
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


def _records(path: PathLike, header: _Header) -> Iterator[CsvRow]:
    """Yield every record below the header, including empty ones."""
    record_lines: list[str] = []  # the lines of the record that is being read

    def lines() -> Iterator[str]:
        for text in itertools.islice(read_lines(path), header.last_line, None):
            record_lines.append(text)
            yield text + "\n"

    line, has_warned = header.last_line + 1, False
    try:
        for cells in _reader(lines(), header.delimiter):
            if len(record_lines) > 1 and (
                problem := _check_multiline_cell(path, header, line, record_lines, len(cells))
            ):
                if not has_warned:
                    warnings.warn(problem, stacklevel=2)
                has_warned = True
            yield line, [cell.strip() for cell in cells]
            line += len(record_lines)
            record_lines.clear()
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a quote is unclosed or out of place, or a cell is too long "
            f"({error}). {_HOW_TO_QUOTE}"
        ) from error


def _check_multiline_cell(
    path: PathLike, header: _Header, line: int, texts: list[str], width: int
) -> str | None:
    """Check whether stray quotes have merged several rows into one multi-line cell.

    Raises if that is certain, and returns the text of a warning if it is only possible.
    """
    rows = [[cell.strip() for cell in text.split(header.delimiter)] for text in texts if text]
    if width < 2 or any(len(row) != width for row in rows):
        return None
    problem = (
        f"{path}, lines {line} to {line + len(texts) - 1} look like {len(rows)} rows, but a quote "
        "on the first and one on the last join them into one."
    )

    def kinds(row: list[str]) -> list[bool | None]:
        return [None if '"' in c or not c else any(map(str.isdigit, c)) for c in row]

    pairs = zip(kinds(rows[0]), kinds(rows[-1]), strict=True)
    alike = [first == last for first, last in pairs if None not in (first, last)]
    if 2 * sum(alike) > len(alike):
        if '"' in rows[0]:
            raise DataError(f"{problem} If those are ditto marks, write out what they stand for.")
        if header.delimiter == "\t":
            raise DataError(f"{problem} {_HOW_TO_QUOTE}")
    return f"{problem} If they are rows, correct each such cell: {_HOW_TO_QUOTE.lower()}"


def _rows(path: PathLike, header: _Header, warn_of_gaps: bool) -> Iterator[CsvRow]:
    named = 1 + max(index for index, cell in enumerate(header.cells) if cell)
    width, gap, blank = None, None, None
    for line, row in _records(path, header):
        if not any(row) or row == header.cells:
            # A blank line right below the header is harmless. A line of delimiters may be a record.
            blank = blank or (line if width or len(row) > 1 or named == 1 else None)
            gap = gap or (line if len(row) > 1 else None)
            continue
        gap = gap or blank
        # Trailing delimiters are allowed if every row has them. Otherwise cells have shifted.
        has_extra_cell = any(row[len(header.cells) :])
        if width is None and len(row) >= named and not has_extra_cell:
            width = len(row)
        if len(row) != width or has_extra_cell:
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
            "later results do not line up with the file. `predict --keep COLUMN` copies an id.",
            stacklevel=2,
        )


def _warn_of_row_labels(path: PathLike, header: _Header, rows: list[CsvRow]) -> None:
    """Warn about R's format, where row labels have no header and so shift the names to the left."""
    firsts = {row[0] for _, row in rows}
    if len(rows[0][1]) == len(header.cells) + 1 and len(firsts) == len(rows) > 1:
        warnings.warn(
            f"{path}, line {rows[0][0]}: rows have one more cell than the header. The last is "
            f"empty and is ignored, so {rows[0][1][0]!r} is read as {header.cells[0]!r}. If the "
            "first cell is a row label, add a name for it to the header.",
            stacklevel=2,
        )


def _without_total(path: PathLike, header: _Header, rows: Iterator[CsvRow]) -> Iterator[CsvRow]:
    """Drop a last row that holds column totals, and warn about other rows that look like totals."""
    has_warned = False
    for (line, row), following in itertools.pairwise(itertools.chain(rows, [(0, [])])):
        label = next(filter(None, row))
        if _TOTAL.fullmatch(label):
            if not following[0] and _is_total_row(path, header, line, row):
                return
            if not has_warned:
                problem = (
                    f"starts with {label!r}, and is read as data. If it is a summary, remove it."
                )
                warnings.warn(f"{path}, line {line} {problem}", stacklevel=2)
            has_warned = True
        yield line, row


def _is_total_row(path: PathLike, header: _Header, line: int, total: list[str]) -> bool:
    """Return whether some number in the row is the sum of two or more numbers above it."""
    stated = {
        (index, mark): value
        for (index, cell), mark in itertools.product(enumerate(total), DECIMAL_CHARACTER)
        if (value := parse_number(cell, mark))
    }
    sums, terms = np.zeros(len(stated)), np.zeros(len(stated))
    for _, row in itertools.takewhile(lambda row: row[0] < line, _rows(path, header, False)):
        values = np.nan_to_num([parse_number(row[index], mark) or 0 for index, mark in stated])
        sums, terms = sums + values, terms + (values != 0)
    return bool((np.isclose(sums, list(stated.values()), rtol=1e-4) & (terms > 1)).any())
