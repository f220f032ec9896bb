"""Random access by character index to a text that stays on disk."""

import array
import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Self

import attrs
import numpy as np

from paramreg.data.cache import cached_text
from paramreg.data.decoding import PathLike, read_chunks, seekable_utf8
from paramreg.errors import DataError

_BLOCK = 2048


def code_points(text: str) -> np.ndarray:
    """Return the Unicode code point of each character."""
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


@attrs.frozen(eq=False)
class Corpus:
    """A text on disk that can be sliced like a string.

    Only one byte offset for every 2,048 characters is kept in memory. No file stays open, so a
    corpus can be pickled, forked and read from several threads.
    """

    alphabet: str
    _file: Path
    _offsets: array.array
    _length: int

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        """Index a text file in one pass, and collect its distinct characters."""
        plain = seekable_utf8(path)
        seen = np.zeros(sys.maxunicode + 1, bool)
        offsets, length = array.array("q", [0]), 0
        with plain.open(encoding="utf-8", newline="") as file:
            while block := file.read(_BLOCK):
                seen[code_points(block)] = True
                offsets.append(offsets[-1] + len(block.encode()))
                length += len(block)
        return cls("".join(map(chr, np.flatnonzero(seen))), plain, offsets, length)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Write ``text`` to the cache and index that file."""
        return cls.from_file(cached_text(hashlib.sha256(text.encode()).hexdigest(), lambda: [text]))

    @classmethod
    def from_files(cls, paths: Sequence[PathLike]) -> Self:
        """Concatenate several files in the cache, and index the result."""
        if len(paths) == 1:
            return cls.from_file(paths[0])

        def chunks() -> Iterator[str]:
            return (chunk for path in paths for chunk in read_chunks(path))

        digest = hashlib.sha256()
        for chunk in chunks():
            digest.update(chunk.encode())
        return cls.from_file(cached_text(digest.hexdigest(), chunks))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> str:
        return self.slices([span])[0]

    def slices(self, spans: Iterable[slice]) -> list[str]:
        """Read several slices, opening the file only once."""
        try:
            with open(self._file, "rb", buffering=0) as file:
                return [self._read(file, span) for span in spans]
        except (OSError, UnicodeDecodeError) as error:
            raise DataError(f"{self._file} changed while it was in use ({error}).") from error

    def _read(self, file: BinaryIO, span: slice) -> str:
        start, stop, step = span.indices(self._length)
        if stop <= start:
            return ""
        first, after_last = start // _BLOCK, -(-stop // _BLOCK)
        begin, end = self._offsets[first], self._offsets[after_last]
        file.seek(begin)
        text = file.read(end - begin).decode()
        skipped = first * _BLOCK
        if len(text) < stop - skipped:
            raise DataError(f"{self._file} changed while it was in use (it has become shorter).")
        return text[start - skipped : stop - skipped : step]
