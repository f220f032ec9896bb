"""What a language model learns from or continues: texts, prompts and conversations, on disk."""

import array
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import attrs
import numpy as np

from paramreg.data.decoding import read_chunks, read_lines, seekable_utf8
from paramreg.data.text_formats import (
    BadLine,
    is_json_lines,
    read_keys,
    require_valid_unicode,
    warn_of_gap,
)
from paramreg.errors import DataError

_FORMS = 'Each line needs "text", or "prompt" and "completion", or "messages".'
_MESSAGE = '{"role": "user", "content": "..."}'
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Passage(NamedTuple):
    """A text or a part of one. ``ends`` says that a record's text ends here."""

    text: str
    ends: bool


class Exchange(NamedTuple):
    prompt: str
    completion: str


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]


Sample: TypeAlias = Passage | Exchange | Conversation


@attrs.frozen(eq=False)
class Prompts:
    """The samples of a text or JSON Lines file. Memory holds 24 bytes a sample, and no text."""

    _file: Path  # plain UTF-8
    _size: int
    # A sample's first byte. Then for plain text its count of bytes, and for a JSON line whose
    # text was cut the first character of the passage and the one after its last.
    _places: np.ndarray = attrs.field(repr=False)
    _is_json: bool
    _answered: bool

    @classmethod
    def from_file(cls, path: Path, passage_length: int | None) -> Self:
        """Index a file and check every line of it.

        Long texts are cut into passages of up to ``passage_length`` characters. With None, the
        file holds prompts: answers are not needed, and each line of plain text is one prompt.
        """
        plain, answered = seekable_utf8(path), passage_length is not None
        is_json = is_json_lines(path, plain)
        if is_json:
            places = _index_records(path, passage_length)
        else:
            places = _index_passages(path, passage_length) if passage_length else _index_lines(path)
        flat = np.frombuffer(array.array("q", itertools.chain.from_iterable(places)), np.int64)
        if not len(flat):
            raise DataError(f"{path} is empty.")
        return cls(plain, plain.stat().st_size, flat.reshape(-1, 3), is_json, answered)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        samples: list[Sample] = []
        try:
            if self._file.stat().st_size != self._size:
                raise BadLine("its size is another")
            with self._file.open("rb") as file:
                for offset, start, stop in self._places[list(indices)].tolist():
                    file.seek(offset)
                    if not self._is_json:
                        samples.append(Passage(file.read(stop).decode(), ends=False))
                        continue
                    sample = _parse(file.readline().decode(), self._answered)
                    if isinstance(sample, Passage):
                        sample = Passage(sample.text[start:stop], stop == len(sample.text))
                    samples.append(sample)
        except (OSError, UnicodeDecodeError, BadLine) as error:
            raise DataError(f"{self._file} changed while it was in use ({error}).") from error
        return samples


def first_text(path: Path, length: int) -> str:
    """About ``length`` characters from the start of a file, without any JSON around them."""
    if not is_json_lines(path, seekable_utf8(path)):
        return next(read_chunks(path), "")[:length]
    text = ""
    for _, sample in itertools.islice(_records(path, answered=True), 100):
        text += sample.text[: length - len(text)] if isinstance(sample, Passage) else ""
    return text


def _cuts(text: str, length: int) -> Iterator[tuple[int, int]]:
    """Spans that cover a text, each ending at a line's end or before a space if one is near."""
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
        rest = passages.pop() if chunk else ""  # it may go on in the next chunk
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


def _index_records(path: Path, length: int | None) -> Iterator[tuple[int, int, int]]:
    for offset, sample in _records(path, answered=length is not None):
        text = sample.text if isinstance(sample, Passage) else ""
        # A text a little over the length may still fit the context, so it stays whole.
        spans = _cuts(text, length) if length and len(text) > 2 * length else [(0, len(text))]
        yield from ((offset, *span) for span in spans)


def _records(path: Path, answered: bool) -> Iterator[tuple[int, Sample]]:
    offset = 0
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                sample = _parse(line, answered)
                require_valid_unicode(json.dumps(sample, ensure_ascii=False))
            except BadLine as problem:
                raise DataError(f"{path}, line {number}: {problem}") from None
            yield offset, sample
        offset += len(line.encode()) + 1


def _parse(line: str, answered: bool) -> Sample:
    given = read_keys(line, ("messages", "prompt", "completion", "text"))
    # A data frame writes null for the keys of the other forms.
    record = {key: value for key, value in given.items() if value is not None}
    if "messages" in record:
        return _conversation(record["messages"], answered)
    for key, value in record.items():
        if not isinstance(value, str):
            raise BadLine(f"{key!r} must be a string, got {json.dumps(value):.40}. {_FORMS}")
    if "prompt" in record and ("completion" in record or not answered):
        return Exchange(record["prompt"], record.get("completion", ""))
    if "text" not in record:
        raise BadLine(f"there is nothing to {'learn' if answered else 'continue'}. {_FORMS}")
    return Passage(record["text"], ends=True)


def _conversation(messages: Any, answered: bool) -> Conversation:
    for message in messages if isinstance(messages, list) and messages else [messages]:
        is_whole = isinstance(message, dict) and isinstance(message.get("content"), str)
        if not (is_whole and isinstance(messages, list)):
            raise BadLine(
                f"'messages' must be a list of {_MESSAGE}, got {json.dumps(message):.60}."
            )
        message["role"] = str(message.get("role")).strip().lower()
        if message["role"] not in _ROLES:
            raise BadLine(f"a message has the role {message['role']!r}. Use {', '.join(_ROLES)}.")
    if answered and not any(message["role"] == "assistant" for message in messages[1:]):
        raise BadLine("no message is an answer with the role 'assistant', so nothing is learnt.")
    return Conversation(messages)
