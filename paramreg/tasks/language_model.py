"""Predict the next character of a text with a small transformer."""

import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paramreg.data.corpus import Corpus, code_points
from paramreg.data.joined import Joined
from paramreg.data.prompts import Conversation, Exchange, Passage, Prompts, Sample
from paramreg.data.text_formats import BadLine
from paramreg.data.tokens import pad_rows
from paramreg.errors import ConfigError, DataError, list_names
from paramreg.model import ModelHelper, brew
from paramreg.registry.init import Normal
from paramreg.tasks.fields import fitted, fraction, integer
from paramreg.tasks.files import FileTask
from paramreg.tasks.saved import indices_in, read_fitted, write_fitted

_SAVED = "language_model.json"
_IGNORE_INDEX = -100  # cross_entropy's default
_INITIAL_STD = 0.02
_TEMPERATURE = 0.8
_SAMPLE_LENGTH = 300


@attrs.frozen
class Windows:
    """Windows over ``corpus[start:stop]``, each with ``context`` inputs and one more character.

    For training, a window starts at every character. If ``tiled``, the windows' inputs do not
    overlap and the last window may be shorter, so every character except the first is a target
    exactly once.
    """

    corpus: Corpus
    start: int
    stop: int
    context: int
    tiled: bool

    @property
    def _starts(self) -> range:
        if self.tiled:
            return range(self.start, self.stop - 1, self.context)
        return range(self.start, self.stop - self.context)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> str:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[str]:
        starts = map(self._starts.__getitem__, indices)
        return self.corpus.slices(slice(s, min(s + self.context + 1, self.stop)) for s in starts)


@attrs.define(kw_only=True, getstate_setstate=False)
class LanguageModel(FileTask):
    """A GPT over characters: pre-norm blocks and no biases.

    Without ``data.train`` it reads the language reference that comes with Python.

    Attributes:
        layers: Transformer blocks.
        heads: Attention heads in each block.
        width: The embedding size. The blocks' hidden layers are four times as wide.
        base_head_size: Use muP's attention scale, ``sqrt(base_head_size) / head_size``. It equals
            the usual ``1 / sqrt(head_size)`` when ``width / heads`` is this number.
        tied_head: Compute the logits with the embedding, instead of a matrix of their own.
        context: Characters that the model sees at once.
        dropout: Applied to the embeddings, the attention weights and each block's outputs.
        validation: The fraction held out from the end of the text if there is no ``data.test``.
        sample_length: Characters to generate when training ends, and for each prompt in
            ``predict``. With 0, training prints no sample and ``predict`` uses the default.
    """

    layers: int = integer(4)
    heads: int = integer(4)
    width: int = integer(128)
    base_head_size: int | None = integer(None)
    tied_head: bool = True
    context: int = integer(64)
    dropout: float = fraction(0.0)
    validation: float = fraction(0.1)
    sample_length: int = integer(_SAMPLE_LENGTH, low=0)
    _alphabet: str = fitted("")
    _restored: bool = fitted(False)

    def __attrs_post_init__(self) -> None:
        if self.width % self.heads:
            raise ConfigError(
                f"width {self.width} must be a multiple of heads, {self.heads}.", key="width"
            )

    def _without_file(self) -> Windows:
        return self._windows(Corpus.from_text(_python_reference()), "The built-in text", "train")

    def combined_dataset(self, paths: Sequence[Path], split: str) -> Windows | Joined:
        if split == "predict":
            return Joined([Prompts.from_file(path, None, _refuse_conversation) for path in paths])
        return self._windows(Corpus.from_files(paths), " with ".join(map(str, paths)), split)

    def _windows(self, corpus: Corpus, path: str, split: str) -> Windows:
        windows = Windows(corpus, 0, len(corpus), self.context, tiled=split != "train")
        if not len(windows):
            raise DataError(
                f"{path} has {len(corpus)} characters, too few for a "
                f"task.context of {self.context}. Give a longer text.",
                key="task.context",
            )
        if split == "train" and not self._restored:
            self._alphabet = corpus.alphabet
        if unknown := sorted(set(corpus.alphabet) - set(self._alphabet)):
            warnings.warn(
                f"{path} has characters that the training text lacks, and the loss leaves them "
                f"out: {list_names(unknown)}.",
                stacklevel=2,
            )
        return windows

    def hold_out(self, data: Any) -> tuple[Windows, Windows | None]:
        cut = int((1 - self.validation) * data.stop)
        train, test = attrs.evolve(data, stop=cut), attrs.evolve(data, start=cut, tiled=True)
        if not len(train):
            raise DataError(
                f"data.train has {cut} characters outside its validation part, too few for a "
                f"task.context of {self.context}. Give a longer text.",
                key="task.context",
            )
        return train, test if len(test) else None

    def collate(self, samples: list[Any]) -> tuple[Tensor, Tensor] | list[list[int]]:
        """Return (inputs, targets) for windows, or a list of ids for each prompt.

        Padding and unknown characters are ignored as targets.
        """
        if not isinstance(samples[0], str):
            return list(map(self._prompt_ids, samples))
        known = code_points(self._alphabet)
        points = code_points("".join(text.ljust(self.context + 1, "\0") for text in samples))
        ids = np.searchsorted(known, points).clip(max=len(known) - 1)
        ids = np.where(known[ids] == points, ids, _IGNORE_INDEX).reshape(len(samples), -1)
        return torch.from_numpy(ids[:, :-1].clip(min=0)), torch.from_numpy(ids[:, 1:].copy())

    def _prompt_ids(self, sample: Passage | Exchange) -> list[int]:
        text = (sample.prompt if isinstance(sample, Exchange) else sample.text)[-self.context :]
        if unknown := sorted(set(text) - set(self._alphabet)):
            warnings.warn(
                f"A prompt has characters that the training text lacks, and they are read as "
                f"{self._alphabet[0]!r}: {list_names(unknown)}.",
                stacklevel=2,
            )
        return [max(self._alphabet.find(character), 0) for character in text or "\n"]

    def build_model(self, train_data: object) -> ModelHelper:
        sizes = (len(self._alphabet), self.layers, self.heads, self.width, self.context)
        scale = None
        if self.base_head_size is not None:
            scale = math.sqrt(self.base_head_size) / (self.width // self.heads)
        forward = _Gpt(*sizes, self.dropout, scale, self.tied_head)
        return ModelHelper(forward).build(torch.zeros(1, 1, dtype=torch.long))

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        inputs, targets = batch
        logits = model(inputs).flatten(0, 1).float()
        total = F.cross_entropy(logits, targets.flatten(), reduction="sum")
        return total, (targets != _IGNORE_INDEX).sum()

    def predict(self, model: nn.Module, batch: list[list[int]]) -> list[dict[str, Any]]:
        """Continue each prompt greedily."""
        device, length = next(model.parameters()).device, self.sample_length or _SAMPLE_LENGTH
        texts = [list(ids) for ids in batch]
        for _ in range(length):
            windows = [ids[-self.context :] for ids in texts]
            logits = model(pad_rows(windows, 0).to(device))  # causal, so padding has no effect
            last = logits[range(len(windows)), [len(window) - 1 for window in windows]]
            for ids, best in zip(texts, last.argmax(1).tolist(), strict=True):
                ids.append(best)
        return [{"completion": "".join(self._alphabet[i] for i in ids[-length:])} for ids in texts]

    def export(self, model: nn.Module, folder: Path, merge: bool) -> None:
        shapes = [(4, max(self.context - 1, min(self.context, 2))), (1, 1), (7, self.context)]
        examples = [(torch.randint(len(self._alphabet), shape),) for shape in shapes]
        settings = {"context": self.context, "sample_length": self.sample_length}
        self._export_with_script("language_model", model, examples, folder, **settings)

    @torch.no_grad()
    def closing_text(self, model: nn.Module) -> str | None:
        device = next(model.parameters()).device
        generator = torch.Generator().manual_seed(0)
        ids = [max(self._alphabet.find("\n"), 0)]
        for _ in range(self.sample_length):
            logits = model(torch.tensor([ids[-self.context :]], device=device))[0, -1]
            probabilities = (logits.float().cpu() / _TEMPERATURE).softmax(0)
            ids.append(int(torch.multinomial(probabilities, 1, generator=generator)))
        return "".join(self._alphabet[i] for i in ids[1:]) or None

    def matching_rows(self, folder: Path) -> dict[str, Any]:
        if not (folder / _SAVED).exists():
            return {}
        (alphabet,) = read_fitted(folder / _SAVED, "alphabet")
        names = ["tokens.weight"] if self.tied_head else ["tokens.weight", "head.weight"]
        return dict.fromkeys(names, indices_in(alphabet, self._alphabet))

    def save(self, folder: Path) -> None:
        write_fitted(folder / _SAVED, alphabet=self._alphabet)

    def restore(self, folder: Path) -> None:
        (self._alphabet,) = read_fitted(folder / _SAVED, "alphabet")
        self._restored = True


@attrs.frozen
class _Gpt:
    characters: int
    layers: int
    heads: int
    width: int
    context: int
    dropout: float
    attention_scale: float | None = None
    tied_head: bool = True

    def __call__(self, model: ModelHelper, ids: Tensor) -> Tensor:
        # Each block adds to the residual stream twice, so those layers get a smaller init.
        weight_init, residual_init = (
            Normal(_INITIAL_STD),
            Normal(_INITIAL_STD / math.sqrt(2 * self.layers)),
        )
        x = brew.embedding(
            model, ids, "tokens", self.characters, self.width, weight_init=weight_init
        )
        shape = (self.context, self.width)
        positions = model.create_param("positions.weight", shape, weight_init, tags="embedding")
        x = x + positions[: ids.shape[1]]
        x = brew.dropout(model, x, self.dropout)
        for layer in range(self.layers):
            x = brew.block(
                model, f"blocks.{layer}", self._block, model, x, weight_init, residual_init
            )
        x = brew.layer_norm(model, x, "norm", bias=False)
        if getattr(self, "tied_head", True):  # older pickles lack the field
            return brew.fc(model, x, "tokens", self.characters, bias=False)  # the same name ties it
        return brew.fc(
            model, x, "head", self.characters, bias=False, weight_init=weight_init, tags="head"
        )

    def _block(
        self, model: ModelHelper, x: Tensor, weight_init: Normal, residual_init: Normal
    ) -> Tensor:
        attended = brew.causal_attention(
            model,
            brew.layer_norm(model, x, "attention_norm", bias=False),
            "attention",
            self.heads,
            bias=False,
            dropout=self.dropout,
            scale=getattr(self, "attention_scale", None),  # older pickles lack the field
            weight_init=weight_init,
            out_init=residual_init,
        )
        x = x + brew.dropout(model, attended, self.dropout)
        hidden = brew.layer_norm(model, x, "mlp_norm", bias=False)
        hidden = brew.fc(
            model, hidden, "mlp.up", 4 * self.width, bias=False, weight_init=weight_init
        )
        out = brew.fc(
            model, F.gelu(hidden), "mlp.down", self.width, bias=False, weight_init=residual_init
        )
        return x + brew.dropout(model, out, self.dropout)


def _refuse_conversation(sample: Sample) -> None:
    if isinstance(sample, Conversation):
        raise BadLine('language_model cannot answer a conversation. Give "text" or "prompt".')


def _python_reference() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise DataError("This Python has no pydoc_data. Set data.train to a text file.") from error
    # Topics quote each other. Drop the repeats, or training text would leak into validation.
    paragraphs = re.split(r"\n\n+", "\n\n".join(topics[name] for name in sorted(topics)))
    return "\n\n".join(dict.fromkeys(paragraphs))
