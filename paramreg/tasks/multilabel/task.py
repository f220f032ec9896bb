"""The ``multilabel`` task."""

import math
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paramreg.data.joined import Joined
from paramreg.data.labelled_text import Example, LabelledText
from paramreg.data.tokens import HashedWords, pad_rows
from paramreg.errors import ConfigError, DataError, list_names
from paramreg.model import ModelHelper, brew
from paramreg.schedules import is_number
from paramreg.tasks.fields import fitted, fraction, integer
from paramreg.tasks.files import FileTask
from paramreg.tasks.multilabel.clustering import arrange_labels
from paramreg.tasks.multilabel.encoders import BagOfWords, Pretrained
from paramreg.tasks.multilabel.heads import Heads
from paramreg.tasks.multilabel.search import Beam, beam_search, is_among, tree_loss
from paramreg.tasks.multilabel.tree import NO_NODE, Tree
from paramreg.tasks.saved import indices_in, read_fitted, write_fitted
from paramreg.training import Batches, from_first_rank

_SAVED, _ENCODER = "multilabel.json", "encoder"
_PRECISION_AT = (1, 3, 5)
_MAX_LEVELS = 32
_FIXED_FOR_THE_RUN = ("encoder", "encoder_config", "rows", "min_count", "width", "levels")


class Batch(NamedTuple):
    tokens: Any
    labels: Tensor  # leaf indices, padded with NO_NODE, which also stands for unknown labels
    salts: Tensor  # a hash of each text, which seeds its choice of negatives


class _Ranker(nn.Module):
    """The encoder and the beam search as one module, for export."""

    def __init__(self, model: ModelHelper, tree: Tree, beam: int, top_k: int) -> None:
        super().__init__()
        self.model, self.tree, self.beam, self.top_k = model, tree, beam, top_k

    def forward(self, *tokens: Tensor) -> Beam:
        return beam_search(Heads(self.model, self.tree), self.model(tokens), self.beam, self.top_k)


@attrs.define(kw_only=True, getstate_setstate=False)
class Multilabel(FileTask):
    """Rank labels for a text with a tree of linear heads, as XR-Transformer does.

    The model's parameters are ``encoder.*`` and, for each level so far, ``heads.<level>.weight``.

    Attributes:
        encoder: "hashed", or the name or folder of a Hugging Face model.
        rows: The vocabulary size of the hashed encoder, counting words and word bigrams.
        min_count: A term must occur in at least this many training texts to be kept.
        width: The size of the hashed encoder's embeddings.
        lead: The extra weight that the hashed encoder gives to a text's first words.
        max_length: Texts are truncated to this many tokens for a Hugging Face model.
        encoder_config: Fields to change in a Hugging Face model's config.
        dropout: Applied to the embeddings.
        levels: The depth of the label tree. With 1, every label is scored.
        level: The deepest level to train, counting from 1. The default is the labels' level.
        beam: The beam width: how many nodes of a level have their children scored.
        negatives: The maximum number of negative nodes for a text at each level.
        top_k: The number of labels that ``predict`` returns for a text.
        text_key: The text's key in JSON Lines.
        labels_key: The labels' key in JSON Lines.
        label_separator: The separator between labels in one string, if it is ambiguous.
        validation: The fraction of the rows that is held out if there is no ``data.test``.
    """

    encoder: Literal["hashed"] | str | Path = "hashed"  # "hashed" is never taken as a folder
    rows: int = integer(131_072)
    min_count: int = integer(2)
    width: int = integer(256)
    lead: float = 0.0
    max_length: int = integer(128, low=4)
    encoder_config: Mapping[str, Any] = attrs.field(factory=dict)
    dropout: float = fraction(0.0)
    levels: int = integer(2)
    level: int | None = None
    beam: int = integer(10)
    negatives: int = integer(256)
    top_k: int = integer(5)
    text_key: str = "text"
    labels_key: str = "labels"
    label_separator: str | None = None
    validation: float = fraction(0.1)
    _leaves: dict[str, int] = fitted()
    _labels: list[str] = fitted()
    _words: HashedWords = fitted()
    _pretrained: Pretrained | None = fitted()
    _fitted_to: LabelledText | Joined | None = fitted(formerly="_learnt_from")
    _fitted_with: dict[str, Any] = fitted(formerly="_learnt_with")
    _restored: bool = fitted(False)

    def __attrs_post_init__(self) -> None:
        if self.levels > _MAX_LEVELS:
            raise ConfigError(
                f"levels must be at most {_MAX_LEVELS}, got {self.levels}.", key="levels"
            )
        if self.level is not None and not (
            type(self.level) is int and 0 < self.level <= self.levels
        ):
            raise ConfigError(
                f"level must be from 1 to levels, which is {self.levels}, got {self.level!r}.",
                key="level",
            )
        if not (is_number(self.lead) and 0 <= self.lead < math.inf):
            raise ConfigError(
                f"lead must be a number of at least 0, got {self.lead!r}.", key="lead"
            )
        if self.encoder_config and self._is_hashed:
            raise ConfigError(
                "encoder_config is for a Hugging Face model, but encoder is hashed.",
                key="encoder_config",
            )

    @property
    def _is_hashed(self) -> bool:
        return str(self.encoder).strip().lower() == "hashed"

    def _without_file(self) -> None:
        raise DataError(
            'There is no data.train. Set it to a JSON Lines file of {"text": "...", '
            '"labels": ["..."]}, or to a text file with a .labels file beside it.',
            key="data.train",
        )

    def combined_dataset(self, paths: Sequence[Path], split: str) -> LabelledText | Joined:
        parts = [self._open(path, split) for path in paths]
        return parts[0] if len(parts) == 1 else Joined(parts)

    def _open(self, path: Path, split: str) -> LabelledText:
        return LabelledText.from_file(
            path,
            labelled=split != "predict",
            label_separator=self.label_separator,
            text_key=self.text_key,
            labels_key=self.labels_key,
        )

    def hold_out(self, data: Any) -> tuple[LabelledText, LabelledText | None]:
        return data.split(self.validation)

    def collate(self, samples: list[Example]) -> Batch:
        texts = [sample.text for sample in samples]
        leaves = [[self._leaves.get(label, NO_NODE) for label in row.labels] for row in samples]
        salts = torch.tensor([zlib.crc32(text.encode()) for text in texts])
        return Batch(self._tokenize(texts), pad_rows(leaves, NO_NODE), salts)

    def _tokenize(self, texts: Sequence[str]) -> Any:
        if self._pretrained is None:
            return self._words(texts, self.lead)
        return self._pretrained.tokenize(texts, self.max_length)

    def build_model(self, train_data: Any) -> ModelHelper:
        # Fit here and not in dataset(), so that held-out rows do not affect the vocabulary.
        if not self._restored and train_data is not self._fitted_to:
            self._fit(train_data)
        if self._pretrained is None:
            model = ModelHelper(BagOfWords(self.rows, self.width))
        else:
            model = self._pretrained.build(None if self._restored else self.encoder)
        device = torch.get_default_device()
        tokens = self._tokenize(["text"])
        with model.grow():
            width = model([part.to(device) for part in tokens]).shape[1]
        self._heads(model).grow(self.level or self.levels, width)
        return model

    def _fit(self, data: LabelledText | Joined) -> None:
        self._pretrained = None
        if not self._is_hashed:  # do this first, to report a wrong name before reading the data
            self._pretrained = Pretrained.fetch(self.encoder)
            self._pretrained.change_config(self.encoder_config)
        texts = ([example.text for example in batch] for batch in data.batches(256))
        self._words = HashedWords.learn(texts, self.rows, self.min_count)
        if self._is_hashed and not len(self._words.hashes):
            raise DataError(
                f"No word occurs in {self.min_count} texts of data.train. Lower task.min_count.",
                key="task.min_count",
            )
        self._set_labels(from_first_rank(arrange_labels(data, self._words, self.levels)))
        self._fitted_to = data

    def _set_labels(self, labels: list[str]) -> None:
        self._labels, self._leaves = labels, {label: leaf for leaf, label in enumerate(labels)}
        self._fitted_with = {name: getattr(self, name) for name in _FIXED_FOR_THE_RUN}

    def grow(self, model: Any, train_data: Any, batches: Batches) -> ModelHelper:
        for name, value in self._fitted_with.items():
            if getattr(self, name) != value:
                raise ConfigError(
                    f"A stage changes task.{name}, which must hold for the whole run."
                )
        heads, level = self._heads(model), self.level or self.levels
        if level < heads.depth:
            raise ConfigError(
                f"A stage goes back from task.level {heads.depth} to {level}. Put the stages in "
                "order from coarse to fine, and give each one its level."
            )
        heads.grow(level, model.get_param_info("heads.1.weight").shape[1] - 1)
        if self._restored:  # as the task is when a stage changes the data
            self._warn_of_new_labels(train_data)
        return model

    def _warn_of_new_labels(self, data: LabelledText | Joined) -> None:
        labels = {label for batch in data.batches(256) for row in batch for label in row.labels}
        if new := sorted(labels - self._leaves.keys()):
            warnings.warn(
                f"This stage's data has new labels, {list_names(new)}. A run cannot add labels, so "
                "they are not learnt. To learn them, start a new run with a warm_start.",
                stacklevel=2,
            )

    def _heads(self, model: ModelHelper) -> Heads:
        return Heads(model, Tree.over(len(self._labels), self.levels))

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, int]:
        return self._loss(model, brew.dropout(model, model(batch.tokens), self.dropout), batch)

    def _loss(self, model: ModelHelper, embeddings: Tensor, batch: Batch) -> tuple[Tensor, int]:
        heads = self._heads(model)
        total = tree_loss(heads, embeddings, batch.labels, batch.salts, self.beam, self.negatives)
        return total, len(embeddings)

    def metrics(self, model: Any, batches: Batches) -> dict[str, float]:
        def totals(batch: Batch) -> list[float]:
            embeddings = model(batch.tokens)
            best = beam_search(self._heads(model), embeddings, self.beam, max(_PRECISION_AT)).nodes
            hits = is_among(best, batch.labels)
            loss, count = self._loss(model, embeddings, batch)
            known = int((batch.labels != NO_NODE).sum())
            return [count, known, float(loss), *(int(hits[:, :k].sum()) / k for k in _PRECISION_AT)]

        count, known, *sums = np.sum(batches.map(totals), axis=0).tolist()
        if not known:
            warnings.warn(
                "The test data has none of the labels that were trained on, such as "
                f"{list_names(self._labels, most=3)}.",
                stacklevel=2,
            )
        names = ["loss", *(f"p@{k}" for k in _PRECISION_AT)]
        return {name: total / count for name, total in zip(names, sums, strict=True)}

    def predict(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        best = beam_search(self._heads(model), model(batch.tokens), self.beam, self.top_k)
        records = []
        for leaves, scores in zip(best.nodes.tolist(), best.scores.tolist(), strict=True):
            labels = [self._labels[leaf] for leaf in leaves if leaf != NO_NODE]
            rounded = [float(f"{score:.6g}") for score in scores[: len(labels)]]
            records.append({"labels": labels, "scores": rounded})
        return records

    def encode(self, model: Any, batch: Batch) -> Tensor:
        return model(batch.tokens)

    def export(self, model: Any, folder: Path, merge: bool) -> None:
        examples: list[tuple[Tensor, ...]] = []
        for lengths in (torch.tensor(x) for x in ([3, 1, 2, 3], [2], [4, 1, 2, 4, 3, 1, 2])):
            if self._pretrained is None:
                indices = torch.randint(len(self._words.hashes), (int(lengths.sum()),))
                examples.append((indices, lengths.cumsum(0) - lengths, torch.rand(len(indices))))
            else:
                mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
                examples.append((torch.randint(self._pretrained.vocab_size, mask.shape), mask))
        settings: dict[str, Any] = {"lead": self.lead}
        if self._pretrained is not None:
            longest, padding = self._pretrained.longest(self.max_length), self._pretrained.padding
            settings = {"max_length": longest, "padding": padding}
        ranker = _Ranker(model, self._heads(model).tree, self.beam, self.top_k)
        self._export_with_script("multilabel", ranker, examples, folder, **settings)

    def matching_rows(self, folder: Path) -> dict[str, Any]:
        if not (folder / _SAVED).exists():
            return {}
        labels, words, levels = read_fitted(folder / _SAVED, "labels", "words", levels=self.levels)
        if set(labels) == set(self._labels):
            self._set_labels(labels)  # the same order gives the same tree
        leaves, source = indices_in(labels, self._labels), Tree.over(len(labels), levels)
        tree = Tree.over(len(self._labels), self.levels)
        matches = {
            f"heads.{level}.weight": tree.counterparts(level, source, leaves)
            for level in range(1, self.levels + 1)
        }
        if words is not None and self._pretrained is None:
            rows = indices_in(words[0], self._words.hashes.tolist())
            matches["encoder.weight"] = F.pad(rows, (0, self.rows - len(rows)), value=-1)
        return matches

    def save(self, folder: Path) -> None:
        words = None
        if self._pretrained is None:
            words = [self._words.hashes.tolist(), self._words.idf.tolist()]
        else:
            self._pretrained.save(folder / _ENCODER)
        write_fitted(folder / _SAVED, labels=self._labels, words=words, levels=self.levels)

    def restore(self, folder: Path) -> None:
        labels, words = read_fitted(folder / _SAVED, "labels", "words")
        self._set_labels(labels)
        self._pretrained = None
        if words is None:
            self._pretrained = Pretrained.restore(folder / _ENCODER)
        else:
            self._words = HashedWords(*map(np.array, words))
        self._restored = True

    def _start_new_run(self) -> None:
        if self._restored and self._pretrained is not None:
            self._restored, self._fitted_to = False, None
