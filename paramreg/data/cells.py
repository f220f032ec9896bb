"""Parse a table's cells as numbers or as categories."""

from collections.abc import Sequence
from typing import TypeAlias

import attrs
import numpy as np

from paramreg.data.categories import category
from paramreg.data.columns import Column, Table
from paramreg.data.numbers import DECIMAL_CHARACTER, DecimalMark, parse_number
from paramreg.errors import DataError

__all__ = ["DecimalMarks", "category", "read_numbers"]

# A column's distinct values, parsed once for each decimal mark that is valid for all of them.
ValuesByMark: TypeAlias = dict[DecimalMark, np.ndarray]


def read_numbers(
    table: Table, names: Sequence[str], decimal: DecimalMark | None = None
) -> dict[str, np.ndarray]:
    """Parse the named columns as float64, with NaN for a missing value.

    If ``decimal`` does not give the decimal mark, it is inferred from the column's own cells, and
    then from the other columns. A cell such as ``1,234`` that is still ambiguous raises a
    ``DataError``.
    """
    marks = DecimalMarks(names, decimal)
    parsed = marks.read(table)
    return {
        name: parsed[name][mark][table.columns[name].codes] for name, mark in marks.settle().items()
    }


@attrs.define
class DecimalMarks:
    """Infers each numeric column's decimal mark from all the chunks of one file."""

    names: Sequence[str]
    decimal: DecimalMark | None = None
    _possible_marks: dict[str, list[DecimalMark]] = attrs.field(init=False, factory=dict)
    # Errors for cells that could be two different numbers, keyed by (column, cell has a comma).
    _ambiguous: dict[tuple[str, bool], DataError] = attrs.field(init=False, factory=dict)
    _delimiter: str = attrs.field(init=False, default="")

    def read(self, table: Table) -> dict[str, ValuesByMark]:
        """Parse one chunk with each decimal mark that is still possible."""
        self._delimiter, parsed = table.delimiter, {}
        all_marks = [self.decimal] if self.decimal else list(DECIMAL_CHARACTER)
        for name in self.names:
            column = table.columns[name]
            if column.numbers is not None:
                parsed[name] = dict.fromkeys(all_marks, column.numbers)
            else:
                parsed[name] = _parse_column(
                    table, column, self._possible_marks.get(name, all_marks)
                )
            self._possible_marks[name] = list(parsed[name])
            if len(parsed[name]) > 1:
                self._record_ambiguous_cells(table, column, parsed[name])
        return parsed

    def _record_ambiguous_cells(self, table: Table, column: Column, parsed: ValuesByMark) -> None:
        point, comma = parsed["point"], parsed["comma"]
        for index in np.flatnonzero((point != comma) & ~np.isnan(point)):
            cell = column.cells[index]
            if (column.name, "," in cell) not in self._ambiguous:
                problem = (
                    f"could be {point[index]:g} or {comma[index]:g}. Set task.decimal to point or "
                    "comma, whichever marks the decimals."
                )
                error = table.error(column, cell, problem, key="task.decimal")
                self._ambiguous[column.name, "," in cell] = error

    def settle(self) -> dict[str, DecimalMark]:
        """Return each column's decimal mark. Call this after every chunk has been read."""
        proven = {marks[0] for marks in self._possible_marks.values() if len(marks) == 1}
        if len(proven) == 1:
            return dict.fromkeys(self._possible_marks, proven.pop())
        # A single point is a decimal point, unless the file looks like a European export.
        is_european = self._delimiter == ";" or "comma" in proven
        for (name, has_comma), error in self._ambiguous.items():
            if len(self._possible_marks[name]) > 1 and (has_comma or is_european):
                raise error
        return {name: marks[0] for name, marks in self._possible_marks.items()}


def _parse_column(table: Table, column: Column, marks: list[DecimalMark]) -> ValuesByMark:
    parsed: dict[DecimalMark, list[float]] = {mark: [] for mark in marks}
    for cell in column.cells:
        expected = next(iter(parsed))
        for mark in list(parsed):
            if (value := parse_number(cell, mark)) is None:
                del parsed[mark]
            else:
                parsed[mark].append(value)
        if parsed:
            continue
        if any(parse_number(cell, mark) is not None for mark in DECIMAL_CHARACTER):
            problem = f"does not fit this column's decimal {expected}. Use one decimal mark."
        else:
            problem = (
                "is not a finite number. Correct it, or leave the cell empty if it is missing."
            )
        raise table.error(column, cell, problem)
    return {mark: np.array(values) for mark, values in parsed.items()}
