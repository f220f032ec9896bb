"""Normalize the text of a categorical value.

Exports include this module's source, so it imports nothing from paramreg.
"""

import decimal
import re
import unicodedata

_INTEGER_WITH_ZERO_DECIMALS = re.compile(r"(-?\d+)[.,]00?")
# Superscripts, subscripts, fractions and circled numbers. NFKC would turn 2² into 22.
_SPECIAL_DIGITS = "\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u208e\u2150-\u215e\u2460-\u2473"
_NUMBER_AFTER_A_DIGIT = re.compile(rf"(?<=\d)([{_SPECIAL_DIGITS}]+)")
# The exponent must have a sign, so that a hexadecimal id such as 1e10 stays as it is.
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?e[-+]\d\d?", re.ASCII | re.IGNORECASE)
_TIME = re.compile(
    r"(?:(?P<date>\d{4}-\d\d-\d\d)[ T])?(?P<time>\d\d:\d\d:\d\d)(?P<fraction>\.\d+)?"
    r"(?P<zone>Z|[-+]\d\d:?\d\d)?",
    re.ASCII | re.IGNORECASE,
)


def category(cell: str, *, match_case: bool = False) -> str:
    """Normalize a cell, so that different ways of typing one value compare equal.

    A missing value becomes ``""``.
    """
    parts = _NUMBER_AFTER_A_DIGIT.split(cell)
    parts[::2] = [unicodedata.normalize("NFKC", part) for part in parts[::2]]
    text = " ".join("".join(parts).split()).removesuffix(".")
    if text == "?":
        return ""
    if integer := _INTEGER_WITH_ZERO_DECIMALS.fullmatch(text):
        return integer[1]
    text = standard_notation(text)
    return text if match_case else text.casefold()


def standard_notation(text: str) -> str:
    """Write a float without an exponent, and a timestamp in its shortest form.

    Programs differ in how they print these, and the unit of a Parquet column affects it too.
    """
    if _SCIENTIFIC.fullmatch(text):
        return f"{decimal.Decimal(text).normalize():f}"
    if not (match := _TIME.fullmatch(text)):
        return text
    date, time, fraction, zone = match.groups("")
    zone = "+00:00" if zone in ("Z", "z") else zone and f"{zone[:3]}:{zone[-2:]}"
    time += fraction.rstrip("0").rstrip(".") + zone
    return date if date and time == "00:00:00" else f"{date} {time}".strip()
