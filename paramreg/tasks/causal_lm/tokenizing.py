"""Samples as rows of tokens, with the tokens marked that count in the loss."""

import itertools
import warnings
from typing import Any, NamedTuple

import attrs

from paramreg.data.prompts import Conversation, Exchange, Passage, Sample
from paramreg.errors import DataError

UNSCORED = -100  # cross_entropy's ignore_index


class Row(NamedTuple):
    """``labels`` repeats ``ids``, with ``UNSCORED`` for a token that is given, not predicted."""

    ids: list[int]
    labels: list[int]


@attrs.frozen
class Tokenizing:
    """Makes rows of at most ``context`` tokens."""

    tokenizer: Any
    context: int

    def rows(self, sample: Sample) -> list[Row]:
        """One row, or more for a long text or a template that rewrites earlier turns."""
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        if isinstance(sample, Passage):
            ids = self.ids(sample.text)
            ids += end if sample.ends and ids[-1:] != end else []
            # Rows overlap by one, so that each token but the first is predicted once.
            starts = range(0, len(ids) - 1, self.context - 1)
            return [Row(part := ids[start : start + self.context], part) for start in starts]
        if isinstance(sample, Conversation):
            return list(map(self._shortened, self._turns(sample.messages)))
        prompt = self.prompt(sample)
        ids = self.ids(sample.prompt + sample.completion)
        if ids[: len(prompt)] != prompt:  # a token spans the two, and `predict` would never see it
            ids = prompt + self.ids(sample.completion, special=False)
        ids += end if ids[-1:] != end or ids == prompt else []
        return [self._shortened(Row(ids, [UNSCORED] * len(prompt) + ids[len(prompt) :]))]

    def prompt(self, sample: Sample) -> list[int]:
        """What the model continues. A conversation's last answer, if it has one, is left out."""
        if isinstance(sample, Conversation):
            is_answered = sample.messages[-1]["role"] == "assistant" and len(sample.messages) > 1
            return self._chat(sample.messages[: -1 if is_answered else None], asking=True)
        ids = self.ids(sample.prompt if isinstance(sample, Exchange) else sample.text)
        if ids[-1:] == [self.tokenizer.eos_token_id] == self.ids("")[-1:]:
            ids.pop()  # this tokenizer closes every text
        start = self.tokenizer.bos_token_id
        return ids or [(self.tokenizer.eos_token_id or 0) if start is None else start]

    def ids(self, text: str, special: bool = True) -> list[int]:
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _turns(self, messages: list[dict[str, Any]]) -> list[Row]:
        rows: list[Row] = []
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant":
                asked = self._chat(messages[:turn], asking=True)
                ids = self._chat(messages[: turn + 1], asking=False)
                shared = zip(asked, ids, strict=False)
                given = sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], shared))
                goes_on = rows and ids[: len(rows[-1].ids)] == rows[-1].ids
                labels = rows.pop().labels[:given] if goes_on else []
                rows.append(Row(ids, labels + [UNSCORED] * (given - len(labels)) + ids[given:]))
        return rows

    def _chat(self, messages: list[dict[str, Any]], asking: bool) -> list[int]:
        if not self.tokenizer.chat_template:
            raise DataError(
                "The data has 'messages', but task.model has no chat template. Choose a model that "
                "was tuned on instructions, or write 'prompt' and 'completion'.",
                key="task.model",
            )
        try:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=asking, tokenize=False
            )
        except Exception as error:  # a template raises what its author chose
            start = messages[0]["content"][:40]
            raise DataError(
                f"The model's chat template refuses the conversation that starts {start!r}: {error}"
            ) from error
        return self.ids(text, special=False)

    def _shortened(self, row: Row) -> Row:
        """Drop the start of the prompt, down to half the context, and then the answer's end."""
        if len(row.ids) <= self.context:
            return row
        warnings.warn(
            f"Some samples have more than task.context, {self.context} tokens. They lose the start "
            "of their prompt, and then the end of their answer.",
            stacklevel=1,
        )
        answer = next((at for at, label in enumerate(row.labels) if label != UNSCORED), 0)
        start = min(len(row.ids) - self.context, max(0, answer - self.context // 2))
        return Row(*(part[start : start + self.context] for part in row))
