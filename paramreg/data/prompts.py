"""A data set of texts, prompts and conversations for a language model, read from disk on demand."""

import array
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import attrs
import numpy as np

from paramreg.data.decoding import read_chunks, read_lines, seekable_utf8
from paramreg.data.json_records import JsonRecords
from paramreg.data.records import Conversation, Exchange, Passage, Sample, parse_record
from paramreg.data.text_formats import BadLine, is_json_lines, require_valid_unicode, warn_of_gap
from paramreg.errors import DataError

__all__ = ["Conversation", "Exchange", "Passage", "Prompts", "Sample", "first_text"]

Check = Callable[[Sample], None]


@attrs.frozen(eq=False)
class Prompts:
    """The samples of a text or JSON file. Only 24 bytes per sample are kept in memory."""

    _file: Path  # uncompressed UTF-8
    _size: int
    # One (byte offset, start, stop) per sample. For plain text, stop is the length in bytes. For a
    # JSON record with a long text, start and stop are the passage's range of characters.
    _spans: np.ndarray = attrs.field(repr=False)
    _is_json: bool
    _needs_answer: bool

    @classmethod
    def from_file(
        cls, path: Path, passage_length: int | None, check: Check = lambda sample: None
    ) -> Self:
        """Index a file and validate every record.

        Args:
            path: Plain text, JSON Lines or a JSON array.
            passage_length: Long texts are split into passages of up to this many characters. None
                means that the file holds prompts: they need no answers, and each line of plain
                text is one prompt.
            check: Called with each JSON record's sample. It may raise ``BadLine``.
        """
        plain = seekable_utf8(path)
        if is_json := is_json_lines(path, plain):
            records = JsonRecords.open(path)
            plain, spans = records.lines, _index_records(records, passage_length, check)
        else:
            spans = _index_passages(path, passage_length) if passage_length else _index_lines(path)
        flat = np.frombuffer(array.array("q", itertools.chain.from_iterable(spans)), np.int64)
        if not len(flat):
            raise DataError(f"{path} is empty.")
        needs_answer = passage_length is not None
        return cls(plain, plain.stat().st_size, flat.reshape(-1, 3), is_json, needs_answer)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        samples: list[Sample] = []
        try:
            if self._file.stat().st_size != self._size:
                raise BadLine("its size is different")
            with self._file.open("rb") as file:
                for offset, start, stop in self._spans[list(indices)].tolist():
                    file.seek(offset)
                    if not self._is_json:
                        samples.append(Passage(file.read(stop).decode(), ends=False))
                        continue
                    sample = parse_record(file.readline().decode(), self._needs_answer)
                    if isinstance(sample, Passage):
                        sample = Passage(sample.text[start:stop], stop == len(sample.text))
                    samples.append(sample)
        except (OSError, UnicodeDecodeError, BadLine) as error:
            raise DataError(f"{self._file} changed while it was in use ({error}).") from error
        return samples


def first_text(path: Path, length: int) -> str:
    """Return up to ``length`` characters from the file's first texts, without any JSON syntax."""
    if not is_json_lines(path, seekable_utf8(path)):
        return next(read_chunks(path), "")[:length]
    text = ""
    for _, sample in itertools.islice(_samples(JsonRecords.open(path), True, lambda _: None), 100):
        text += sample.text[: length - len(text)] if isinstance(sample, Passage) else ""
    return text


def _cuts(text: str, length: int) -> Iterator[tuple[int, int]]:
    """Split a text into spans of up to ``length``, at a line break or a space where possible."""
    start = 0
    while len(text) - start > length:
        near = (start + length // 2 + 1, start + length)
        stop = text.rfind("\n", *near) + 1 or max(text.rfind(" ", *near), 0) or start + length
        yield start, stop
        start = stop
    if text:
        yield start, len(text)


def _index_passages(path: Path, length: int) -> Iterator[tuple[int, int, int]]:
    offset, rest = 0, ""
    for chunk in itertools.chain(filter(None, read_chunks(path)), [""]):
        text = rest + chunk
        passages = [text[start:stop] for start, stop in _cuts(text, length)]
        rest = passages.pop() if chunk else ""  # it may continue in the next chunk
        for passage in passages:
            size = len(passage.encode())
            if passage.strip():
                yield offset, 0, size
            offset += size


def _index_lines(path: Path) -> Iterator[tuple[int, int, int]]:
    offset, blank, gap = 0, None, None
    for number, line in enumerate(read_lines(path), 1):
        size = len(line.encode())
        if line.strip():
            gap = gap or blank
            yield offset, 0, size
        else:
            blank = blank or number
        offset += size + 1
    if gap:
        warn_of_gap(path, gap)


def _index_records(
    records: JsonRecords, length: int | None, check: Check
) -> Iterator[tuple[int, int, int]]:
    for offset, sample in _samples(records, length is not None, check):
        text = sample.text if isinstance(sample, Passage) else ""
        # A text that is a little too long may still fit the context, so it is not split.
        spans = _cuts(text, length) if length and len(text) > 2 * length else [(0, len(text))]
        yield from ((offset, *span) for span in spans)


def _samples(
    records: JsonRecords, needs_answer: bool, check: Check
) -> Iterator[tuple[int, Sample]]:
    for number, offset, line in records:
        try:
            sample = parse_record(line, needs_answer)
            require_valid_unicode(json.dumps(sample, ensure_ascii=False))
            check(sample)
        except BadLine as problem:
            raise records.error(number, problem) from None
        yield offset, sample
