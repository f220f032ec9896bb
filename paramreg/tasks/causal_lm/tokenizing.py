"""Turn samples into rows of token ids, with labels that mark the tokens to train on."""

import contextlib
import functools
import itertools
import json
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from paramreg.data.records import Conversation, Exchange, Message, Passage, Sample, trained_turns
from paramreg.data.text_formats import BadLine
from paramreg.errors import DataError
from paramreg.tasks.hugging_face import ModelFiles

IGNORE_INDEX = -100  # cross_entropy's default
# Characters that rarely merge with the next one. See ``_continuations``.
_ANCHORS = ("\n", "\N{SNOWMAN}", "|")


class TokenRow(NamedTuple):
    """``labels`` repeats ``ids``, with ``IGNORE_INDEX`` for tokens that are not in the loss."""

    ids: list[int]
    labels: list[int]


@attrs.define(slots=False)
class SampleTokenizer:
    """Makes rows of at most ``context`` tokens with a model's tokenizer and chat template."""

    files: ModelFiles
    context: int
    _checked_structures: set[tuple] = attrs.field(factory=set, init=False)

    @property
    def tokenizer(self) -> Any:
        return self.files.tokenizer

    def rows(self, sample: Sample) -> list[TokenRow]:
        """Return a sample's training rows. A long text or conversation takes several."""
        sample = self._in_supported_form(sample)
        if isinstance(sample, Conversation):
            return self._conversation_rows(sample)
        if isinstance(sample, Passage):
            return self._passage_rows(sample)
        prompt = self.prompt(sample)
        ids = self._with_completion(prompt, sample)
        ids += self._eos if ids[-1:] != self._eos or ids == prompt else []
        return [self._truncated(TokenRow(ids, [IGNORE_INDEX] * len(prompt) + ids[len(prompt) :]))]

    def prompt(self, sample: Sample) -> list[int]:
        """Return the tokens that the model continues. A conversation's last answer is left out."""
        sample = self._in_supported_form(sample)
        if isinstance(sample, Conversation):
            messages = sample.messages
            is_answered = messages[-1]["role"] == "assistant" and len(messages) > 1
            return self._chat(messages[:-1] if is_answered else messages, sample.tools, True)
        ids = self._with_bos(sample.prompt if isinstance(sample, Exchange) else sample.text)
        bos = self.tokenizer.bos_token_id
        return ids or [(self.tokenizer.eos_token_id or 0) if bos is None else bos]

    def ids(self, text: str) -> list[int]:
        """Tokenize a text without adding special tokens."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def last_tokens(self, ids: list[int], count: int) -> list[int]:
        """Shorten ``ids`` to ``count`` tokens by dropping the earliest ones, except for BOS."""
        bos = self._leading_bos(ids)[: count - 1]
        return ids if len(ids) <= count else bos + ids[len(ids) - count + len(bos) :]

    def check(self, sample: Sample) -> None:
        """Raise ``BadLine`` now for a sample that would fail, or be learnt wrongly, in training.

        To keep this fast, it renders only the first conversation of each structure, and tokenizes
        only those samples that contain a token without an embedding.
        """
        sample = self._in_supported_form(sample)
        structure: tuple = ()
        if isinstance(sample, Conversation):
            structure = (bool(sample.tools), *map(_structure, sample.messages))
        is_new = structure not in self._checked_structures
        if not is_new and not self._has_token_without_embedding(sample):
            return
        self._checked_structures.add(structure)
        try:
            if isinstance(sample, Conversation):
                self._check_tools(sample)
            self.files.require_embeddings(row.ids for row in self.rows(sample))
        except DataError as error:
            raise BadLine(str(error)) from error

    def _has_token_without_embedding(self, sample: Sample) -> bool:
        tokens = self._tokens_without_embedding
        text = json.dumps(sample, ensure_ascii=False) if tokens else ""
        return any(token in text for token in tokens)

    @functools.cached_property
    def _tokens_without_embedding(self) -> list[str]:
        added = self.tokenizer.get_added_vocab()
        missing = [token for token, index in added.items() if index >= self.files.vocab_size]
        return [json.dumps(token, ensure_ascii=False)[1:-1] for token in missing]

    @functools.cached_property
    def _bos(self) -> list[int]:
        """The special tokens that the tokenizer puts before every text."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        count = len(list(itertools.takewhile(bool, encoded["special_tokens_mask"])))
        return encoded["input_ids"][:count]

    @property
    def _eos(self) -> list[int]:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def _leading_bos(self, ids: list[int]) -> list[int]:
        """Return the BOS tokens at the start of ``ids``, which a chat template may have added."""
        bos = self._bos or [self.tokenizer.bos_token_id]
        return bos if ids[: len(bos)] == bos else []

    def _with_bos(self, text: str) -> list[int]:
        ids = self.ids(text)
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def _in_supported_form(self, sample: Sample) -> Sample:
        if isinstance(sample, Conversation) and not self.tokenizer.chat_template:
            return sample.as_text or sample
        return sample

    def _passage_rows(self, passage: Passage) -> list[TokenRow]:
        ids = self._with_bos(passage.text)
        ids += self._eos if passage.ends and ids[-1:] != self._eos else []
        rows = [TokenRow(ids[: self.context], ids[: self.context])] if len(ids) > 1 else []
        # A further row has BOS and the previous row's last token, neither of which is a target.
        bos = self._leading_bos(ids)[: self.context - 2]
        length = self.context - len(bos) - 1
        for start in range(self.context, len(ids), length):
            given, targets = [*bos, ids[start - 1]], ids[start : start + length]
            rows.append(TokenRow(given + targets, [IGNORE_INDEX] * len(given) + targets))
        return rows

    def _with_completion(self, prompt: list[int], sample: Exchange) -> list[int]:
        joined = self._with_bos(sample.prompt + sample.completion)
        if joined[: len(prompt)] == prompt:
            return joined
        # A token spans the boundary. `predict` never sees that token, so keep the prompt's own.
        expected = self._decode(joined)
        for ids in self._continuations(sample.completion):
            if self._decode(prompt + ids) == expected:
                return prompt + ids
        return prompt + self.ids(sample.completion)

    def _continuations(self, text: str) -> Iterator[list[int]]:
        """Yield ways to tokenize ``text`` as the rest of a longer text.

        SentencePiece puts a space before any text that is tokenized alone. Tokenizing it after
        another character, whose tokens are then removed, avoids that.
        """
        yield self.ids(text)
        for anchor in _ANCHORS:
            yield self.ids(anchor + text)[len(self.ids(anchor)) :]

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _conversation_rows(self, sample: Conversation) -> list[TokenRow]:
        """Put each answer in exactly one row. Consecutive answers share a row while they fit."""
        messages, rows = sample.messages, list[TokenRow]()
        users = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
        # The messages before the first question, such as the system prompt, start every row.
        preamble = messages[: users[0]] if users else []
        first = len(preamble)
        for turn in trained_turns(messages):
            ids, given = self._answer(preamble + messages[first : turn + 1], sample.tools)
            if len(ids) > self.context:
                # Drop the earliest exchanges, until there is room for several more answers.
                for first in [user for user in users if first < user < turn]:
                    _warn_of_length(self.context, "Later answers see only the most recent turns.")
                    ids, given = self._answer(preamble + messages[first : turn + 1], sample.tools)
                    if len(ids) <= self.context and given <= self.context // 2:
                        break
            # Some templates rewrite earlier turns, and then a row cannot be extended.
            extends = rows and ids[:given][: len(rows[-1].ids)] == rows[-1].ids
            labels = rows.pop().labels if extends and len(ids) <= self.context else []
            rows.append(
                TokenRow(ids, labels + [IGNORE_INDEX] * (given - len(labels)) + ids[given:])
            )
        return list(map(self._truncated, rows))

    def _answer(self, messages: list[Message], tools: Any) -> tuple[list[int], int]:
        """Return the tokens of ``messages``, and how many of them precede the last answer."""
        prompt, ids = self._chat(messages[:-1], tools, True), self._chat(messages, tools, False)
        pairs = zip(prompt, ids, strict=False)
        return ids, sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _chat(self, messages: list[Message], tools: Any, add_generation_prompt: bool) -> list[int]:
        return self.ids(self._render(messages, tools, add_generation_prompt))

    def _render(self, messages: list[Message], tools: Any, add_generation_prompt: bool) -> str:
        if not self.tokenizer.chat_template:
            raise DataError(
                "The data has 'messages', but task.model has no chat template. Choose an "
                "instruction-tuned model, or write 'prompt' and 'completion'.",
                key="task.model",
            )
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except Exception as error:  # a template can raise anything
            start = messages[0]["content"][:40]
            raise DataError(
                f"The model's chat template refuses the conversation that starts {start!r}: {error}"
            ) from error

    def _check_tools(self, sample: Conversation) -> None:
        """Detect a template that leaves out tool calls or definitions, by changing each."""
        messages, tools = sample.messages, sample.tools
        for turn in trained_turns(messages):
            for index, call in enumerate(calls := messages[turn].get("tool_calls", [])):
                name = call["function"]["name"]
                renamed = call | {"function": call["function"] | {"name": f"{name}_"}}
                other = messages[turn] | {
                    "tool_calls": [*calls[:index], renamed, *calls[index + 1 :]]
                }
                text = self._render(messages[: turn + 1], tools, False)
                if text == self._render([*messages[:turn], other], tools, False):
                    raise DataError(
                        f"The model's chat template leaves out the tool call {name!r}, so the "
                        "model would learn an answer without it. Choose a model whose template "
                        "supports tools, or write the call into the message's content."
                    )
        with contextlib.suppress(DataError):  # a template that needs the tools does use them
            if tools and self._render(messages, tools, False) == self._render(
                messages, None, False
            ):
                warnings.warn(
                    "The data has 'tools', but the model's chat template leaves them out.",
                    stacklevel=1,
                )

    def _truncated(self, row: TokenRow) -> TokenRow:
        """Drop the start of the prompt, down to half the context, and then the answer's end."""
        if len(row.ids) <= self.context:
            return row
        _warn_of_length(
            self.context, "They lose the start of their prompt, and then the end of their answer."
        )
        given = next((i for i, label in enumerate(row.labels) if label != IGNORE_INDEX), 0)
        kept = min(given, max(self.context // 2, self.context - (len(row.ids) - given)))
        prompt = self.last_tokens(row.ids[:given], kept)
        answer = slice(given, given + self.context - kept)
        return TokenRow(prompt + row.ids[answer], [IGNORE_INDEX] * kept + row.labels[answer])


def _structure(message: Message) -> tuple:
    calls = len(message.get("tool_calls", ()))
    return message["role"], bool(message["content"]), calls, message.get("weight", 1)


def _warn_of_length(context: int, consequence: str) -> None:
    warnings.warn(
        f"Some samples have more than task.context, {context} tokens. {consequence}", stacklevel=1
    )
