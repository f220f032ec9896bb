"""Files of JSON objects: JSON Lines, or one JSON array, which is converted to JSON Lines."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import attrs

from paramreg.data.cache import cached_text
from paramreg.data.decoding import MAX_LINE_LENGTH, read_chunks, read_lines, seekable_utf8
from paramreg.data.text_formats import BadLine
from paramreg.errors import DataError

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_STRING_OR_NEWLINE = re.compile(r'"(?:[^"\\]|\\.)*+"|\n')


@attrs.frozen
class JsonRecords:
    """The records of the user's file ``path``. ``lines`` is a UTF-8 file with one on each line."""

    path: Path
    lines: Path
    is_array: bool

    @classmethod
    def open(cls, path: Path) -> Self:
        if not next(filter(None, map(str.lstrip, read_chunks(path))), "").startswith("["):
            return cls(path, seekable_utf8(path), False)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(path, cached_text(f"{digest}-array", lambda: _array_as_lines(path)), True)

    def __iter__(self) -> Iterator[tuple[int, int, str]]:
        """Yield each record's number, its byte offset in ``lines``, and its text."""
        offset = 0
        for number, line in enumerate(read_lines(self.lines if self.is_array else self.path), 1):
            if line.strip():
                yield number, offset, line
            offset += len(line.encode()) + 1

    def error(self, number: int, problem: BadLine) -> DataError:
        return DataError(
            f"{self.path}, {'record' if self.is_array else 'line'} {number}: {problem}"
        )


def _array_as_lines(path: Path) -> Iterator[str]:
    """Yield each element of a JSON array as one line, without holding the file in memory."""
    chunks, text, position, line = read_chunks(path), "", 0, 1

    def read_more() -> bool:
        nonlocal text, position, line
        chunk = next(chunks, None)
        if chunk is not None:
            text, position, line = text[position:] + chunk, 0, line + text.count("\n", 0, position)
        return chunk is not None

    def peek() -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        nonlocal position
        while (position := _SPACE.match(text, position).end()) == len(text):  # type: ignore[union-attr]
            if not read_more():
                return ""
        return text[position]

    def error(index: int, cause: str) -> DataError:
        number = line + text.count("\n", 0, index)
        return DataError(
            f"{path}, line {number}: not valid JSON ({cause}). The file must hold one array of "
            "objects, or one object on each line."
        )

    peek()
    position += 1
    while peek() != "]":
        try:
            end = _DECODER.raw_decode(text, position)[1]
        except json.JSONDecodeError as problem:
            if len(text) - position < MAX_LINE_LENGTH and read_more():
                continue  # the element may go on in the next chunk
            raise error(problem.pos, problem.msg.removesuffix(" at")) from None
        except RecursionError:
            raise error(position, "it is nested too deeply") from None
        yield _STRING_OR_NEWLINE.sub(_without_newlines, text[position:end]) + "\n"
        position = end
        if peek() not in (",", "]"):
            raise error(position, "expected ',' or ']'")
        position += text[position] == ","
    position += 1
    if peek():
        raise error(position, "there is more after the array's closing ']'")


def _without_newlines(match: re.Match[str]) -> str:
    return " " if match[0] == "\n" else match[0].replace("\n", "\\n")
