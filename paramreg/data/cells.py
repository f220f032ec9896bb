"""Numbers and categories out of a table's cells."""

import re
import unicodedata
from collections.abc import Sequence
from typing import TypeAlias

import attrs
import numpy as np

from paramreg.data.columns import Column, Table
from paramreg.data.numbers import DECIMAL_CHARACTER, DecimalMark, parse_number
from paramreg.errors import DataError

# A column's distinct values, under each decimal mark that fits all of them.
Readings: TypeAlias = dict[DecimalMark, np.ndarray]

_WHOLE_NUMBER_WITH_ZEROS = re.compile(r"(-?\d+)[.,]00?")
# Superscripts, subscripts, fractions and circled numbers: made plain, 2² would be 22.
_SMALL = "\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u208e\u2150-\u215e\u2460-\u2473"
_NUMBER_AFTER_A_DIGIT = re.compile(rf"(?<=\d)([{_SMALL}]+)")


def category(cell: str, *, match_case: bool = False) -> str:
    """The spelling that all the ways of typing one value share; ``""`` if it is missing."""
    parts = _NUMBER_AFTER_A_DIGIT.split(cell)
    parts[::2] = [unicodedata.normalize("NFKC", part) for part in parts[::2]]
    text = " ".join("".join(parts).split()).removesuffix(".")
    if text == "?":
        return ""
    if whole := _WHOLE_NUMBER_WITH_ZEROS.fullmatch(text):
        return whole[1]
    return text if match_case else text.casefold()


def read_numbers(
    table: Table, names: Sequence[str], decimal: DecimalMark | None = None
) -> dict[str, np.ndarray]:
    """Parse the named columns as float64, with NaN for a missing value.

    Unless ``decimal`` gives the decimal mark, a column's own cells decide it, and failing that
    the other columns'. Where ``1,234`` could still be either of two numbers, it is refused.
    """
    marks = DecimalMarks(names, decimal)
    readings = marks.read(table)
    return {
        name: readings[name][mark][table.columns[name].codes]
        for name, mark in marks.settle().items()
    }


@attrs.define
class DecimalMarks:
    """Finds each numeric column's decimal mark, from all the pieces of one file."""

    names: Sequence[str]
    decimal: DecimalMark | None = None
    _fitting: dict[str, list[DecimalMark]] = attrs.field(init=False, factory=dict)
    # For a cell that reads as two numbers: the error, by column and by whether it has a comma.
    _doubts: dict[tuple[str, bool], DataError] = attrs.field(init=False, factory=dict)
    _delimiter: str = attrs.field(init=False, default="")

    def read(self, table: Table) -> dict[str, Readings]:
        """Parse a piece under the marks that have fitted so far."""
        self._delimiter, readings = table.delimiter, {}
        every = [self.decimal] if self.decimal else list(DECIMAL_CHARACTER)
        for name in self.names:
            column = table.columns[name]
            if column.numbers is not None:
                readings[name] = dict.fromkeys(every, column.numbers)
            else:
                readings[name] = _readings(table, column, self._fitting.get(name, every))
            self._fitting[name] = list(readings[name])
            if len(readings[name]) > 1:
                self._note_doubts(table, column, readings[name])
        return readings

    def _note_doubts(self, table: Table, column: Column, readings: Readings) -> None:
        point, comma = readings["point"], readings["comma"]
        for place in np.flatnonzero((point != comma) & ~np.isnan(point)):
            cell = column.cells[place]
            if (column.name, "," in cell) not in self._doubts:
                problem = (
                    f"could be {point[place]:g} or {comma[place]:g}. Set task.decimal to point or "
                    "comma, whichever marks the decimals."
                )
                error = table.error(column, cell, problem, key="task.decimal")
                self._doubts[column.name, "," in cell] = error

    def settle(self) -> dict[str, DecimalMark]:
        """The mark of each column, once every piece has been read."""
        proven = {marks[0] for marks in self._fitting.values() if len(marks) == 1}
        if len(proven) == 1:
            return dict.fromkeys(self._fitting, proven.pop())
        # A lone point is a decimal point, except where the file shows European habits.
        is_european = self._delimiter == ";" or "comma" in proven
        for (name, has_comma), error in self._doubts.items():
            if len(self._fitting[name]) > 1 and (has_comma or is_european):
                raise error
        return {name: marks[0] for name, marks in self._fitting.items()}


def _readings(table: Table, column: Column, marks: list[DecimalMark]) -> Readings:
    readings: dict[DecimalMark, list[float]] = {mark: [] for mark in marks}
    for cell in column.cells:
        expected = next(iter(readings))
        for mark in list(readings):
            if (value := parse_number(cell, mark)) is None:
                del readings[mark]
            else:
                readings[mark].append(value)
        if readings:
            continue
        if any(parse_number(cell, mark) is not None for mark in DECIMAL_CHARACTER):
            problem = f"does not fit this column's decimal {expected}. Write its numbers one way."
        else:
            problem = "is not a finite number. Mend it, or leave the cell empty if it is missing."
        raise table.error(column, cell, problem)
    return {mark: np.array(values) for mark, values in readings.items()}
