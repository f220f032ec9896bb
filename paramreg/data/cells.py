"""Numbers and categories out of a table's cells."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from paramreg.data.tables import Column, Table

DecimalMark: TypeAlias = Literal["point", "comma"]

_MISSING = frozenset(["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"])
_DECIMAL_CHARACTER: dict[DecimalMark, str] = {"point": ".", "comma": ","}
_NUMBER = {
    mark: re.compile(
        r"(?P<sign>[-+]?)"
        rf"(?P<whole>[1-9]\d{{0,2}}(?P<gap>[{gap} '\u2019])\d{{3}}(?:(?P=gap)\d{{3}})*|\d*)"
        rf"(?:[{_DECIMAL_CHARACTER[mark]}](?P<fraction>\d*))?(?P<exponent>e[-+]?\d+)?",
        re.ASCII,
    )
    for mark, gap in zip(_DECIMAL_CHARACTER, ",.", strict=True)
}
_WHOLE_NUMBER_WITH_ZEROS = re.compile(r"(-?\d+)[.,]00?")


def category(cell: str, *, match_case: bool = False) -> str:
    """The spelling that all the ways of typing one value share; ``""`` if it is missing."""
    text = _tidy(cell).removesuffix(".")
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
    marks = [decimal] if decimal else list(_DECIMAL_CHARACTER)
    readings = {name: _readings(table, table.columns[name], marks) for name in names}
    proven = {mark for by_mark in readings.values() if len(by_mark) == 1 for mark in by_mark}
    return {
        name: _choose(table, table.columns[name], by_mark, proven)[table.columns[name].codes]
        for name, by_mark in readings.items()
    }


def _tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def _parse(cell: str, mark: DecimalMark) -> float | None:
    # Compatibility forms are mended only where they cannot change the value, as in "10²".
    if any(character.isnumeric() and not character.isdecimal() for character in cell):
        return None
    text = _tidy(cell).lower().replace("\N{MINUS SIGN}", "-")
    if text in _MISSING:
        return math.nan
    match = _NUMBER[mark].fullmatch(text)
    if not match or not (match["whole"] or match["fraction"]):
        return None
    parts = match.groupdict("")
    whole = parts["whole"].replace(parts["gap"], "")
    value = float(f"{parts['sign']}{whole}.{parts['fraction']}{parts['exponent']}")
    return value if math.isfinite(value) else None


def _readings(
    table: Table, column: Column, marks: list[DecimalMark]
) -> dict[DecimalMark, np.ndarray]:
    """The column's distinct values under each decimal mark that fits all of them."""
    readings: dict[DecimalMark, list[float]] = {mark: [] for mark in marks}
    for cell in column.cells:
        expected = next(iter(readings))
        for mark in list(readings):
            if (value := _parse(cell, mark)) is None:
                del readings[mark]
            else:
                readings[mark].append(value)
        if readings:
            continue
        if any(_parse(cell, mark) is not None for mark in _DECIMAL_CHARACTER):
            problem = f"does not fit this column's decimal {expected}. Write its numbers one way."
        else:
            problem = "is not a finite number. Mend it, or leave the cell empty if it is missing."
        raise table.error(column, cell, problem)
    return {mark: np.array(values) for mark, values in readings.items()}


def _choose(
    table: Table, column: Column, by_mark: dict[DecimalMark, np.ndarray], proven: set[DecimalMark]
) -> np.ndarray:
    if len(by_mark) == 1:
        return next(iter(by_mark.values()))
    if len(proven) == 1:
        return by_mark[next(iter(proven))]
    point, comma = by_mark["point"], by_mark["comma"]
    for place in np.flatnonzero((point != comma) & ~np.isnan(point)):
        cell = column.cells[place]
        # A lone point is a decimal point, except where the file shows European habits.
        if "," in cell or table.delimiter == ";" or "comma" in proven:
            error = table.error(
                column,
                cell,
                f"could be {point[place]:g} or {comma[place]:g}. Set task.decimal to point or "
                "comma, whichever marks the decimals.",
            )
            error.key = "task.decimal"
            raise error
    return point
