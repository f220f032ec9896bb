"""The ``causal_lm`` task."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn import functional as F

from paramreg.data.joined import Joined
from paramreg.data.prompts import Prompts, Sample, first_text
from paramreg.data.tokens import pad_rows
from paramreg.errors import CheckpointError, ConfigError, DataError
from paramreg.tasks.causal_lm.exporting import export_adapter, export_model
from paramreg.tasks.causal_lm.lora import Lora
from paramreg.tasks.causal_lm.tokenizing import IGNORE_INDEX, SampleTokenizer, TokenRow
from paramreg.tasks.fields import fitted, fraction, integer
from paramreg.tasks.files import FileTask
from paramreg.tasks.hugging_face import ModelFiles
from paramreg.training import keeps_model

_SAVED = "model"
_CHARACTERS_MEASURED = 20_000
_FILL = 0.85  # an average passage fills this much of the context, so that few need a second row


class _Files(ModelFiles):
    SETTING, EXTRA = "task.model", "finetune"


def _is_bidirectional(config: Any) -> bool:
    has_masked_form = type(config) in _Files.library().MODEL_FOR_MASKED_LM_MAPPING
    return has_masked_form and not getattr(config, "is_decoder", False)


class Batch(NamedTuple):
    ids: Tensor  # right-padded, which a causal model needs no mask for
    labels: Tensor
    prompts: list[list[int]]


class _Prompt(NamedTuple):
    """Marks a sample for ``predict`` to continue."""

    sample: Sample


@attrs.frozen
class _AsPrompts:
    samples: Joined

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> _Prompt:
        return _Prompt(self.samples[index])


@attrs.define(kw_only=True, getstate_setstate=False)
class CausalLM(FileTask):
    """Fine-tune a Hugging Face language model on texts, on prompts and completions, or on chats.

    Attributes:
        model: The model's name on the hub, or its folder.
        context: The maximum sequence length, in tokens.
        lora: Train low-rank adapters, and nothing else.
        max_new_tokens: The maximum number of tokens that ``predict`` generates.
        validation: The fraction of the samples that is held out if there is no other test data.
    """

    model: str | Path
    context: int = integer(256, low=2)
    lora: Lora | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.instance_of(Lora))
    )
    max_new_tokens: int = integer(64)
    validation: float = fraction(0.1)
    _files: _Files = fitted()
    _generation: Any = fitted()
    _built_with: tuple[object, ...] = fitted()
    _restored: bool = fitted(False)

    static_graph = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # ``static_graph`` vouches only for the methods of the class that set it. A subclass or a
        # mixin that runs the model in its own way must set it again.
        declaring = next(base for base in cls.__mro__ if "static_graph" in vars(base))
        for name in ("build_model", "grow", "loss", "metrics", "closing_text"):
            if getattr(cls, name) != getattr(declaring, name, getattr(CausalLM, name)):
                cls.static_graph = False

    def _fetch_files(self) -> _Files:
        self._files = self._files or _Files.fetch(self.model)
        # transformers would also load an encoder, which can see the token that it should predict.
        if self._files.config.is_encoder_decoder or _is_bidirectional(self._files.config):
            raise ConfigError(
                f"task.model: {self.model} is not a causal language model.",
                key="task.model",
            )
        return self._files

    @property
    def _max_positions(self) -> int | None:
        return getattr(self._files.config.get_text_config(), "max_position_embeddings", None)

    def _sample_tokenizer(self) -> SampleTokenizer:
        return SampleTokenizer(self._files, self.context)

    def _without_file(self) -> None:
        raise DataError(
            "There is no data.train. Set it to a text file, or to JSON Lines with "
            '"text", with "prompt" and "completion", or with "messages".',
            key="data.train",
        )

    def combined_dataset(self, paths: Sequence[Path], split: str) -> Joined | _AsPrompts:
        self._fetch_files()
        if split == "predict":
            return _AsPrompts(Joined([Prompts.from_file(path, None) for path in paths]))
        if self.context > (self._max_positions or self.context):
            raise ConfigError(
                f"task.context is {self.context}, but {self.model} takes at most "
                f"{self._max_positions} tokens.",
                key="task.context",
            )
        check = self._sample_tokenizer().check
        return Joined(
            [Prompts.from_file(path, self._passage_length(path), check) for path in paths]
        )

    def _passage_length(self, path: Path) -> int:
        text = first_text(path, _CHARACTERS_MEASURED)
        per_token = len(text) / max(1, len(self._sample_tokenizer().ids(text))) or 4
        return max(2, int(_FILL * self.context * per_token))

    def hold_out(self, data: Any) -> tuple[Joined, Joined | None]:
        return data.split(self.validation)

    def collate(self, samples: list[Any]) -> Batch:
        rows, prompts, tokenizer = [], [], self._sample_tokenizer()
        for sample in samples:
            if isinstance(sample, _Prompt):
                prompts.append(tokenizer.prompt(sample.sample))
            else:
                rows += tokenizer.rows(sample)
        ids, labels = zip(*(rows or [TokenRow([], [])]), strict=True)
        self._files.require_embeddings([*ids, *prompts])
        return Batch(pad_rows(ids, self._padding), pad_rows(labels, IGNORE_INDEX), prompts)

    @property
    def _padding(self) -> int:
        # Not the tokenizer's padding token, which may have been added without an embedding.
        eos = self._files.tokenizer.eos_token_id or 0
        return eos if eos < self._files.vocab_size else 0

    def build_model(self, train_data: object) -> Any:
        files = self._fetch_files()
        if self._restored or torch.get_default_device().type == "meta":
            model = files.empty_model(files.library().AutoModelForCausalLM, files.config.dtype)
            # peft records this name as the base model of an exported adapter.
            model.name_or_path = model.config.name_or_path = str(self.model)
            model.generation_config = self._generation or model.generation_config
        else:
            model = self._load_pretrained()
            files.config.dtype, self._generation = model.dtype, model.generation_config
        self._built_with = (self.model, self.lora)
        return self.lora.add_to(model) if self.lora else model

    def _load_pretrained(self, source: str | Path | None = None) -> Any:
        auto = self._files.library().AutoModelForCausalLM
        with _Files.quiet():
            return _Files.load(auto.from_pretrained, source or self.model, dtype="auto")

    def pretrained_source(self) -> str | Path | None:
        return self.model if self.lora and not self.lora.save_base else None

    @keeps_model
    def grow(self, model: Any, train_data: object, batches: object) -> Any:
        if self._built_with != (self.model, self.lora):
            raise ConfigError(
                "A stage changes task.model or task.lora, which must hold for the whole run. To "
                "train more of the model, give the stage a policy with frozen: false."
            )
        return model

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, int]:
        mask = torch.ones_like(batch.ids)
        logits = model(input_ids=batch.ids, attention_mask=mask, use_cache=False).logits[:, :-1]
        targets = batch.labels[:, 1:]
        is_target = targets != IGNORE_INDEX
        total = F.cross_entropy(logits[is_target].float(), targets[is_target], reduction="sum")
        return total, int(is_target.sum())

    def predict(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        prompts, tokenizer = self._truncate_prompts(batch.prompts), self._files.tokenizer
        # Padded on the left, so that every continuation starts in the same column.
        ids = pad_rows([prompt[::-1] for prompt in prompts], self._padding).flip(1)
        mask = pad_rows([[1] * len(prompt) for prompt in prompts], 0).flip(1)
        stop_ids = model.generation_config.eos_token_id
        stop_ids = {
            *(stop_ids if isinstance(stop_ids, list) else [stop_ids]),
            tokenizer.eos_token_id,
        } - {None}
        greedy = self._files.library().GenerationConfig(
            max_new_tokens=self.max_new_tokens,
            eos_token_id=sorted(stop_ids) or None,
            pad_token_id=self._padding,
        )
        # Swap the config, since `generate` fills in an argument's unset fields from the model's.
        base = model.get_base_model() if self.lora else model
        published, base.generation_config = base.generation_config, greedy
        try:
            device = batch.ids.device
            output = model.generate(input_ids=ids.to(device), attention_mask=mask.to(device))
        finally:
            base.generation_config = published
        texts = tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)
        return [{"completion": text} for text in texts]

    def _truncate_prompts(self, prompts: list[list[int]]) -> list[list[int]]:
        if self._max_positions is None:
            return prompts
        room = self._max_positions - self.max_new_tokens
        if room < 1:
            raise ConfigError(
                f"task.max_new_tokens must be below the model's {self._max_positions} positions, "
                f"got {self.max_new_tokens}.",
                key="task.max_new_tokens",
            )
        if max(map(len, prompts)) > room:
            warnings.warn(f"Some prompts are cut to their last {room} tokens.", stacklevel=1)
        tokenizer = self._sample_tokenizer()
        return [tokenizer.last_tokens(prompt, room) for prompt in prompts]

    def export(self, model: Any, folder: Path, merge: bool) -> None:
        with _Files.quiet():
            if self.lora and not merge:
                export_adapter(model, folder, self._load_pretrained)
            else:
                export_model(model, folder, self._load_pretrained, merge=self.lora is not None)
        self._files.tokenizer.save_pretrained(folder)

    def save(self, folder: Path) -> None:
        self._files.save(folder / _SAVED)
        self._generation.to_json_file(folder / _SAVED / "generation_config.json")

    def restore(self, folder: Path) -> None:
        self._files = _Files.restore(folder / _SAVED)
        try:
            self._generation = _Files.library().GenerationConfig.from_pretrained(folder / _SAVED)
        except OSError as error:
            raise CheckpointError(f"{folder} is damaged. Copy the whole run folder.") from error
        self._restored = True

    def _start_new_run(self) -> None:
        self._restored = False
