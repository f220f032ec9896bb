"""The text encoders: a bag of hashed words, or a Hugging Face model."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from paramreg.data.tokens import pad_rows
from paramreg.errors import ConfigError, suggest
from paramreg.model import ModelHelper, brew
from paramreg.registry.init import Uniform
from paramreg.tasks.hugging_face import ModelFiles

_SMALL = Uniform(-1e-3, 1e-3)  # so that a rare word has almost no effect until it is trained


@attrs.frozen
class BagOfWords:
    """The forward function of the hashed encoder: a sparse table, then a ReLU."""

    rows: int
    width: int

    def __call__(self, model: ModelHelper, bags: Sequence[Tensor]) -> Tensor:
        indices, offsets, weights = bags
        return brew.embedding_bag(
            model,
            indices,
            offsets,
            "encoder",
            self.rows,
            self.width,
            per_sample_weights=weights,
            weight_init=_SMALL,
        ).relu()


class Pretrained(ModelFiles):
    """A Hugging Face model as an encoder."""

    SETTING, CHOICES = "task.encoder", f"'hashed', {ModelFiles.CHOICES}"

    def change_config(self, changes: Mapping[str, Any]) -> None:
        for key, value in changes.items():
            if not hasattr(self.config, key):
                raise ConfigError(
                    f"task.encoder_config: {self.config.name_or_path} has no {key!r}. "
                    f"{suggest(key, self.config.to_dict())}",
                    key="task.encoder_config",
                )
            setattr(self.config, key, value)

    def tokenize(self, texts: Sequence[str], max_length: int) -> tuple[Tensor, Tensor]:
        """Return the token ids, padded to the longest text, and the attention mask."""
        limit = self.longest(max_length)
        rows = self.tokenizer(list(texts), truncation=True, max_length=limit)["input_ids"]
        self.require_embeddings(rows)
        mask = pad_rows([[1] * len(row) for row in rows], 0)
        return pad_rows(rows, self.padding), mask

    def longest(self, max_length: int) -> int:
        """Return ``max_length``, or the model's own limit if that is lower."""
        positions = getattr(self.config, "max_position_embeddings", None) or max_length
        return min(max_length, positions, self.tokenizer.model_max_length)

    @property
    def padding(self) -> int:
        """The padding token, unless it was added to the tokenizer without an embedding."""
        padding = self.tokenizer.pad_token_id or 0
        return padding if padding < self.vocab_size else 0

    def build(self, source: str | Path | None) -> ModelHelper:
        """Build the encoder with the weights of ``source``, or from its config if that is None."""
        auto = self.library().AutoModel
        config = copy.deepcopy(self.config)
        if source is None:
            module = self.empty_model(auto, torch.float32)
        else:
            module = self.load(auto.from_pretrained, source, config=config, dtype=torch.float32)
        model = ModelHelper(_mean_of_tokens)
        model.adopt("encoder", module.get_encoder() if config.is_encoder_decoder else module)
        return model


def _mean_of_tokens(model: ModelHelper, tokens: Sequence[Tensor]) -> Tensor:
    ids, mask = tokens
    states = model.get_submodule("encoder")(input_ids=ids, attention_mask=mask)[0].float()
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
