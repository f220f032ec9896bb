"""Parse a number in the forms that people and spreadsheets write."""

import math
import re
import unicodedata
from typing import Literal, TypeAlias

DecimalMark: TypeAlias = Literal["point", "comma"]

DECIMAL_CHARACTER: dict[DecimalMark, str] = {"point": ".", "comma": ","}
_MISSING = frozenset(["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"])
_PLAIN = {
    mark: re.compile(rf"-?[0-9]{{1,99}}(?:[{character}][0-9]*)?")
    for mark, character in DECIMAL_CHARACTER.items()
}
_NUMBER = {
    mark: re.compile(
        r"(?P<sign>[-+]?)"
        rf"(?P<whole>[1-9]\d{{0,2}}(?P<gap>[{gap} '\u2019])\d{{3}}(?:(?P=gap)\d{{3}})*|\d*)"
        rf"(?:[{DECIMAL_CHARACTER[mark]}](?P<fraction>\d*))?(?P<exponent>e[-+]?\d+)?",
        re.ASCII,
    )
    for mark, gap in zip(DECIMAL_CHARACTER, ",.", strict=True)
}


def parse_number(cell: str, mark: DecimalMark) -> float | None:
    """Parse a cell with the given decimal mark. Returns NaN if missing, and None if invalid."""
    if _PLAIN[mark].fullmatch(cell):  # a fast path for the common case
        return float(cell.replace(",", "."))
    # NFKC normalization would change the value of a cell such as "10²", so reject those.
    if any(character.isnumeric() and not character.isdecimal() for character in cell):
        return None
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    if text in _MISSING:
        return math.nan
    match = _NUMBER[mark].fullmatch(text)
    if not match or not (match["whole"] or match["fraction"]):
        return None
    parts = match.groupdict("")
    whole = parts["whole"].replace(parts["gap"], "")
    value = float(f"{parts['sign']}{whole}.{parts['fraction']}{parts['exponent']}")
    return value if math.isfinite(value) else None
