"""Decode users' text files. Every text reader goes through this module.

A file may be gzipped, and may be in UTF-8, UTF-16, UTF-32 or Windows-1252, regardless of its name.
The decoded text has no byte-order mark (BOM), and its lines end with ``\\n``. Every failure is a
``DataError`` that names the file.
"""

import codecs
import contextlib
import errno
import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias, cast

import charset_normalizer

from paramreg.data.cache import cached_text
from paramreg.errors import DataError, suggest

PathLike: TypeAlias = str | os.PathLike[str]

MAX_LINE_LENGTH = 16 * 2**20
_CHUNK = 2**18
_GZIP_MAGIC = b"\x1f\x8b"
_SAVE_AS_UTF8 = "Save the file as UTF-8."

# UTF-32 comes first, because its little-endian BOM starts with that of UTF-16.
_ENCODING_BY_BOM = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Byte sequences that point to UTF-8. Windows-1252 text can be valid UTF-8 by accident, as "ß“"
# and "é »" are, so such sequences are left out.
_LOOKS_LIKE_UTF8 = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\x9f][\x80-\xbf]|\xf0\x9f"
    rb"|(?:[\xc2-\xef][\x80-\xbf]{1,2}){2}"
)
# Matches a Windows-1252 word of two or more letters or symbols, at least one of them not ASCII.
_NOT_ASCII = rb"\x81-\x83\x86-\x90\x98-\x9f\xa1-\xaa\xac-\xba\xbc-\xff"
_ACCENTED_WORD = re.compile(
    rb"(?<![a-z%s])(?=[a-z]*[%s])[a-z%s]{2,}" % ((_NOT_ASCII,) * 3), re.IGNORECASE
)
_WORDS_SAMPLED = 2000


@contextlib.contextmanager
def open_bytes(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file for reading bytes, and decompress it if it is gzipped."""
    try:
        _require_file(Path(path))
        with open(path, "rb") as file:
            if file.peek(2).startswith(_GZIP_MAGIC):
                with gzip.open(file) as unpacked:
                    yield cast(IO[bytes], unpacked)
            else:
                yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is damaged or cut short ({error}). Fetch it again.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_chunks(path: PathLike) -> Iterator[str]:
    """Yield the text in chunks of bounded size, however long its lines are."""
    return _decode(path, _detect_encoding(path))


def read_lines(path: PathLike) -> Iterator[str]:
    """Yield every line, including blank ones, without its line ending."""
    count, unfinished = 0, ""
    for chunk in read_chunks(path):
        lines = (unfinished + chunk).split("\n")
        if len(lines[0]) > MAX_LINE_LENGTH:
            raise DataError(
                f"{path}, line {count + 1}: longer than the limit of {MAX_LINE_LENGTH:,} "
                "characters. Put one record on each line."
            )
        unfinished = lines.pop()
        count += len(lines)
        yield from lines
    if unfinished:
        yield unfinished


def read_text(path: PathLike, *, max_bytes: int | None = None) -> str:
    """Return the whole text. A file of more than ``max_bytes``, uncompressed, is an error."""
    if max_bytes is not None:
        with open_bytes(path) as file:
            if len(file.read(max_bytes + 1)) > max_bytes:
                raise DataError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    return "".join(read_chunks(path))


def seekable_utf8(path: PathLike) -> Path:
    """Return the path of an uncompressed UTF-8 file with the same text and line numbers.

    This is ``path`` itself if it already is such a file. Otherwise it is a copy in the cache, which
    is keyed by content and written once. Several processes may call this at the same time.
    """
    if _is_plain_utf8(path):
        return Path(path).absolute()
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return cached_text(digest, lambda: read_chunks(path))


def _require_file(path: Path) -> None:
    if path.is_dir():
        raise DataError(f"{path} is a folder. Give the path of a file.")
    if not path.exists():
        neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = suggest(path.name, neighbours)
        message = f"{path} does not exist. {hint if 'Did you' in hint else ''}".strip()
        raise DataError(message) from FileNotFoundError(errno.ENOENT, "No such file", str(path))
    if not path.is_file():
        raise DataError(f"{path} is a pipe or device, which cannot be reread. Save it to a file.")


def _byte_chunks(path: PathLike) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(_CHUNK), b"")


def _is_plain_utf8(path: PathLike) -> bool:
    with open_bytes(path) as file:
        if isinstance(file, gzip.GzipFile):
            return False
    try:
        texts = codecs.iterdecode(_byte_chunks(path), "utf-8")
        return not any(mark in text for text in texts for mark in "\0\r\ufeff")
    except UnicodeDecodeError:
        return False


def _detect_encoding(path: PathLike) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _ENCODING_BY_BOM.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 without a BOM is recognized by its ASCII characters: every second byte is zero.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 4, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    if 0 in head:
        raise _zero_byte(path, 1 + head.count(b"\n", 0, head.index(0)))
    bad_line = _first_undecodable_line(path, "utf-8")
    if bad_line is None:
        return "utf-8"
    _require_windows_1252(path, bad_line)
    return "cp1252"


def _zero_byte(path: PathLike, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: holds a zero byte, so it is damaged or not a text file. Remove the "
        "byte, export a spreadsheet as CSV, or unpack an archive (only gzip is read directly)."
    )


def _require_windows_1252(path: PathLike, bad_line: int) -> None:
    """Reject a file that looks like another encoding, since almost any bytes decode as cp1252."""
    overlap, words = b"", list[bytes]()
    for chunk in _byte_chunks(path):
        window, overlap = overlap + chunk, chunk[-8:]
        if _LOOKS_LIKE_UTF8.search(window):
            raise DataError(
                f"{path}, line {bad_line}: not UTF-8, though other parts of the file seem to "
                f"be. It may be damaged or joined from files in two encodings. {_SAVE_AS_UTF8}"
            )
        if len(words) < _WORDS_SAMPLED and not window.isascii():
            words += _ACCENTED_WORD.findall(window)
    # charset_normalizer scores by the proportion of odd characters. On a whole file it accepts one
    # Cyrillic word among many numbers, and it rejects a short "été". So give it only the non-ASCII
    # words, and ask it only if some word has no ASCII letter at all.
    sample = (b" ".join(words[:_WORDS_SAMPLED]) + b" ") * 8
    is_western = all(min(word) < 0x80 for word in words) or charset_normalizer.from_bytes(
        sample, cp_isolation=["cp1252"], threshold=0.3, enable_fallback=False
    )
    if not is_western or _first_undecodable_line(path, "cp1252"):
        raise DataError(
            f"{path}, line {bad_line}: not UTF-8, and the file does not look like UTF-16 or "
            f"Windows-1252 either. {_SAVE_AS_UTF8}"
        )


def _first_undecodable_line(path: PathLike, encoding: str) -> int | None:
    line = 1
    try:
        for text in codecs.iterdecode(_byte_chunks(path), encoding):
            line += text.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding).count("\n")
    return None


def _decode(path: PathLike, encoding: str) -> Iterator[str]:
    line = 1
    try:
        with open_bytes(path) as file, io.TextIOWrapper(file, encoding, newline=None) as text:
            while chunk := text.read(_CHUNK):
                if "\0" in chunk:
                    raise _zero_byte(path, line + chunk.count("\n", 0, chunk.index("\0")))
                line += chunk.count("\n")
                # Files concatenated with `cat` have BOMs in the middle.
                yield chunk.replace("\ufeff", "")
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: not valid "
            f"{encoding.upper()}, although it starts that way ({error.reason}). {_SAVE_AS_UTF8}"
        ) from error
