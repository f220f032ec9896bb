"""A data set of texts and their labels, read from disk on demand."""

import array
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import attrs
import numpy as np

from paramreg.data import text_formats
from paramreg.data.decoding import PathLike, read_lines, seekable_utf8
from paramreg.data.text_formats import BadLine, Example
from paramreg.errors import ConfigError, DataError

__all__ = ["Example", "LabelledText"]


@attrs.frozen(eq=False)
class LabelledText:
    """A sequence of ``Example(text, labels)``.

    Only an 8-byte offset per row and file is kept in memory. No file stays open, so the data set
    can be pickled, forked and read from several threads.
    """

    _files: dict[Path, int]  # each uncompressed UTF-8 file, and its size when it was indexed
    _offsets: np.ndarray = attrs.field(repr=False)  # [row, file]
    _parse: Callable[..., Example]

    @classmethod
    def from_file(
        cls,
        path: PathLike,
        *,
        labelled: bool = True,
        label_file: PathLike | None = None,
        label_separator: str | None = None,
        text_key: str = "text",
        labels_key: str = "labels",
    ) -> Self:
        """Index a file and check every line of it. Blank lines are skipped.

        Args:
            path: JSON Lines, or one text on each line. It may be gzipped.
            labelled: Whether to read labels. If false, the file does not need any.
            label_file: The labels of plain text, line for line. The default for ``train.txt`` is
                ``train.labels`` or ``train.labels.txt``.
            label_separator: The separator between labels in one string. For a label file, it is
                detected if that is unambiguous.
            text_key: The text's key in JSON Lines.
            labels_key: The labels' key in JSON Lines.
        """
        if label_separator == "":
            raise ConfigError("label_separator must not be empty. Give one such as ','.")
        sources, plain = [Path(path)], [seekable_utf8(path)]
        parse: Callable[..., Example] = text_formats.PlainLines(",")
        if label_file is None and text_formats.is_json_lines(sources[0], plain[0]):
            key = labels_key if labelled else None
            parse = text_formats.JsonLines(text_key, key, label_separator)
        elif labelled:
            labels = Path(label_file or text_formats.label_file_beside(sources[0]))
            sources.append(labels)
            plain.append(seekable_utf8(labels))
            parse = text_formats.PlainLines(label_separator or text_formats.find_separator(labels))
        files = {file: file.stat().st_size for file in plain}
        if len(files) < len(plain):
            raise DataError(f"{sources[1]} is the same as {path}. It should hold the labels.")
        return cls(files, _index(sources, parse), parse)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Example:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        offsets = self._offsets[list(indices)].T.tolist()
        try:
            columns = list(map(_lines_at, self._files, self._files.values(), offsets))
            return list(map(self._parse, *columns))
        except (OSError, UnicodeDecodeError, BadLine) as error:
            files = " or ".join(map(str, self._files))
            raise DataError(f"{files} changed while it was in use ({error}).") from error

    def __iter__(self) -> Iterator[Example]:
        return itertools.chain.from_iterable(self.batches(256))

    def batches(self, size: int) -> Iterator[list[Example]]:
        """Yield all the rows in order, ``size`` at a time."""
        for start in range(0, len(self), size):
            yield self.__getitems__(range(start, min(start + size, len(self))))

    def split(self, share: float) -> tuple[Self, Self | None]:
        """Split into (rest, held out). ``share`` is the fixed pseudo-random fraction held out."""
        held = np.arange(len(self)) < int(share * len(self))
        if not held.any():
            return self, None
        np.random.RandomState(0).shuffle(held)  # RandomState is stable across numpy versions
        rest, part = (attrs.evolve(self, offsets=self._offsets[rows]) for rows in (~held, held))
        return rest, part


def _lines_at(path: Path, size: int, offsets: list[int]) -> list[str]:
    if path.stat().st_size != size:
        raise BadLine(f"it had {size:,} bytes and has {path.stat().st_size:,}")
    lines = []
    with path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            lines.append(file.readline().decode())
    return lines


def _index(sources: list[Path], parse: Callable[..., Example]) -> np.ndarray:
    """Validate every row, and return its byte offset in the UTF-8 copy of each source."""
    offsets, starts = array.array("q"), [0] * len(sources)
    # Plain text without labels is read for predictions, and a skipped line would misalign them.
    may_shift, blank = len(sources) == 1 and isinstance(parse, text_formats.PlainLines), None
    for number, lines in enumerate(itertools.zip_longest(*map(read_lines, sources)), 1):
        if any(line and line.strip() for line in lines):
            if None in lines:
                short = lines.index(None)
                raise DataError(
                    f"{sources[1 - short]}, line {number}: {sources[short]} has only "
                    f"{number - 1} lines. Each text needs a line of labels, blank for none."
                )
            try:
                parse(*lines)
            except BadLine as problem:
                raise DataError(f"{sources[0]}, line {number}: {problem}") from None
            offsets.extend(starts)
            if blank and may_shift:
                text_formats.warn_of_gap(sources[0], blank)
                may_shift = False
        else:
            blank = blank or number
        for file, line in enumerate(lines):
            starts[file] += len((line or "").encode()) + 1
    return np.frombuffer(offsets, np.int64).reshape(-1, len(sources))
