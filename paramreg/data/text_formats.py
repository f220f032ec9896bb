"""Parse labelled text: JSON Lines, or plain text with a parallel file of labels."""

import json
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from paramreg.data.columns import column_key
from paramreg.data.decoding import read_lines
from paramreg.errors import DataError, list_names

_SEPARATORS = ",;\t|"
_LABEL_SUFFIXES = (".labels", ".labels.txt", ".labels.gz", ".labels.txt.gz")
_NAME_THE_SEPARATOR = "Set label_separator to the separator between labels."


class Example(NamedTuple):
    """A text and its labels, without duplicates."""

    text: str
    labels: tuple[str, ...]


class BadLine(Exception):
    """A problem with one line. The caller adds the file name and the line number."""


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _example(text: str, labels: Iterable[str]) -> Example:
    names = (_clean(" ".join(label.split())) for label in labels)
    return Example(_clean(text), tuple(dict.fromkeys(filter(None, names))))


@attrs.frozen
class PlainLines:
    """Parses a line of text together with the same line of the label file."""

    separator: str

    def __call__(self, text: str, labels: str = "") -> Example:
        if not text.strip():
            raise BadLine("blank, but the label file's line is not. Are the files misaligned?")
        return _example(text, labels.split(self.separator))


class _Pairs(list):
    """A JSON object as (key, value) pairs, because a dict would hide duplicate keys."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Pairs, strict=False)


@attrs.frozen
class JsonLines:
    """Parses a line that holds one JSON object. If ``labels_key`` is None, labels are not read."""

    text_key: str
    labels_key: str | None
    separator: str | None

    def __call__(self, line: str) -> Example:
        pairs = _decode(line, self._expected_format)
        text = _value(pairs, self.text_key, "text_key")
        if not isinstance(text, str):
            raise BadLine(f"{self.text_key!r} must be a string, got {json.dumps(text):.40}.")
        labels = [] if self.labels_key is None else self._labels(pairs, self.labels_key)
        require_valid_unicode("".join([text, *labels]))
        return _example(text, labels)

    @property
    def _expected_format(self) -> str:
        keys = {self.text_key: "..."} | ({self.labels_key: ["..."]} if self.labels_key else {})
        return f"Each line must hold one whole object, such as {json.dumps(keys)}."

    def _labels(self, pairs: _Pairs, key: str) -> list[str]:
        value = _value(pairs, key, "labels_key")
        if isinstance(value, str) and self.separator is not None:
            return value.split(self.separator)
        if isinstance(value, str) and any(mark in value.strip() for mark in _SEPARATORS + " "):
            raise BadLine(
                f"{value!r:.60} may be one label or several. Write a list, or set label_separator."
            )
        labels = value if type(value) is list else [value]
        # Data frames often write the integer 3 as 3.0.
        labels = [int(x) if type(x) is float and x.is_integer() else x for x in labels]
        if not all(type(label) in (str, int) for label in labels):
            raise BadLine(
                f"{key!r} must be a list of strings or integers, or [] for none, got "
                f"{json.dumps(value):.40}."
            )
        return list(map(str, labels))


def require_valid_unicode(text: str) -> None:
    """Reject unpaired surrogates, which JSON escapes allow but UTF-8 cannot encode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadLine("a \\u escape is half of a surrogate pair. Remove it.") from None


def read_keys(line: str, keys: Sequence[str]) -> dict[str, Any]:
    """Return those of ``keys`` that the line's JSON object has. Letter case is ignored."""
    pairs = _decode(line, "Each line must hold one whole object.")
    return {key: _to_dicts(value) for key in keys for value in _matching(pairs, key)}


def _decode(line: str, hint: str) -> _Pairs:
    try:
        pairs = _DECODER.decode(line.strip())
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 column", "column")
        raise BadLine(f"not valid JSON ({cause}). {hint}") from None
    if not isinstance(pairs, _Pairs):
        raise BadLine(f"not a JSON object: {line.strip():.40}. {hint}")
    return pairs


def _to_dicts(value: Any) -> Any:
    if isinstance(value, _Pairs):
        return {key: _to_dicts(inner) for key, inner in value}
    return list(map(_to_dicts, value)) if isinstance(value, list) else value


def _matching(pairs: _Pairs, key: str) -> list[Any]:
    """Return the key's value as a list of one item, or an empty list if the key is absent."""
    values = [value for name, value in pairs if name == key]
    values = values or [value for name, value in pairs if column_key(name) == column_key(key)]
    if len(values) > 1:
        raise BadLine(f"the key {key!r} appears {len(values)} times. Keep one.")
    return values


def _value(pairs: _Pairs, key: str, setting: str) -> Any:
    if not (values := _matching(pairs, key)):
        found = list_names(name for name, _ in pairs) or "none"
        raise BadLine(f"there is no key {key!r}; the keys are {found}. Add it, or set {setting}.")
    return values[0]


def warn_of_gap(path: Path, line: int) -> None:
    """Warn that a blank line is skipped, which misaligns the results with the input."""
    warnings.warn(
        f"{path}, line {line} is empty. Such lines get no result, so later results do not line up "
        "with the file.",
        stacklevel=2,
    )


def _without_gz(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def is_json_lines(path: Path, plain: Path) -> bool:
    """Detect JSON from the suffix of ``path``, or from the first lines of its UTF-8 copy."""
    suffix = _without_gz(path).suffix.lower()
    if suffix in (".csv", ".tsv"):
        raise DataError(
            f"{path} is a table. Give JSON Lines, or a .txt file with one text on each line."
        )
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    with plain.open("rb") as file:
        starts = [line.lstrip() for line in file.read(2**16).split(b"\n") if line.strip()]
    if b"".join(starts[:3]).replace(b" ", b"").startswith(b'[{"'):  # an indented array
        return True
    # Check the second line too, so that a title above the records is an error and not a text.
    return any(line.startswith((b'{"', b'{ "', b'[{"')) for line in starts[:2])


def label_file_beside(path: Path) -> Path:
    """Find ``train.labels`` or ``train.labels.txt``, gzipped or not, for ``train.txt``."""
    names = [(_without_gz(path).stem + suffix).casefold() for suffix in _LABEL_SUFFIXES]
    found = sorted(other for other in path.parent.iterdir() if other.name.casefold() in names)
    if len(found) > 1:
        raise DataError(
            f"{path} has several label files, {list_names(x.name for x in found)}. Keep one."
        )
    if not found:
        raise DataError(
            f"{path} is plain text, so its labels belong in {_without_gz(path).stem}.labels "
            "beside it, which does not exist. Write each line's labels on the same line there, "
            "with commas between them, or give JSON Lines."
        )
    return found[0]


def find_separator(path: Path) -> str:
    """Detect the separator between labels in a label file, and raise if it is ambiguous."""
    first_lines: dict[str, int] = {}
    for number, line in enumerate(map(str.strip, read_lines(path)), 1):
        if line.startswith(("[", '"', "'")):
            raise DataError(
                f"{path}, line {number}: {line:.40} has quotes or brackets. Write bare labels. "
                "If those are part of the labels, set label_separator."
            )
        for mark in _SEPARATORS + " ":
            if mark in line:
                first_lines.setdefault(mark, number)
    marks = [mark for mark in first_lines if mark != " "]
    if len(marks) > 1:
        raise DataError(
            f"{path}, line {first_lines[marks[1]]}: has {marks[1]!r}, and line "
            f"{first_lines[marks[0]]} has {marks[0]!r}. {_NAME_THE_SEPARATOR}"
        )
    if first_lines and not marks:
        raise DataError(
            f"{path}, line {first_lines[' ']}: the space could lie within a label or between "
            f"two. {_NAME_THE_SEPARATOR}"
        )
    return marks[0] if marks else ","
