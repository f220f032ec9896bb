"""Load a Hugging Face model's config and tokenizer from the hub, a folder or a run folder."""

import contextlib
import copy
import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import attrs
from torch import nn

from paramreg.errors import CheckpointError, ConfigError, DataError, import_extra
from paramreg.registry.declaration import PRETRAINED_MARK


@attrs.frozen
class ModelFiles:
    """A model's config and tokenizer. Each run saves its own copy of them.

    For error messages, a subclass gives the task setting that names the model, the values which
    that setting accepts, and the pip extra that the task needs.
    """

    SETTING: ClassVar[str]
    CHOICES: ClassVar[str] = "the name of a model on the Hugging Face hub"
    EXTRA: ClassVar[str] = "transformers"

    config: Any
    tokenizer: Any

    @classmethod
    def library(cls) -> Any:
        return import_extra("transformers", cls.EXTRA)

    @classmethod
    def fetch(cls, source: str | Path) -> Self:
        """Load the config and the tokenizer from a folder or from the hub."""
        config = cls.load(cls.library().AutoConfig.from_pretrained, source)
        if any(getattr(c, "quantization_config", None) for c in (config, config.get_text_config())):
            raise ConfigError(
                f"{cls.SETTING}: {source} is quantized, and paramreg cannot save, resume or export "
                "quantized weights. Name the model that it was made from.",
                key=cls.SETTING,
            )
        tokenizer = cls.load(
            cls.library().AutoTokenizer.from_pretrained, source, "the tokenizer of "
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers made an empty default
            raise ConfigError(
                f"{cls.SETTING}: {source} has no tokenizer. Write one there with save_pretrained.",
                key=cls.SETTING,
            )
        return cls(config, tokenizer)

    @classmethod
    def load(
        cls, from_pretrained: Callable[..., Any], source: str | Path, part: str = "", **options: Any
    ) -> Any:
        """Call a ``from_pretrained`` method, without running any code that comes with the model."""
        try:
            loaded = from_pretrained(source, trust_remote_code=False, **options)
        except Exception as error:  # the hub client, tokenizers and safetensors share no base class
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(
                f"{cls.SETTING}: cannot load {part}{str(source)!r} ({cause}). Give {cls.CHOICES}, "
                "or a folder written by save_pretrained.",
                key=cls.SETTING,
            ) from error
        for param in loaded.parameters() if isinstance(loaded, nn.Module) else ():
            setattr(param, PRETRAINED_MARK, True)  # transformers 4 does not mark them itself
        return loaded

    @classmethod
    @contextlib.contextmanager
    def quiet(cls) -> Iterator[None]:
        """Hide transformers' progress bars, which every rank would draw over the trainer's."""
        logging = cls.library().utils.logging
        was_shown = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            if was_shown:
                logging.enable_progress_bar()

    def empty_model(self, auto_class: Any, dtype: Any) -> Any:
        """Build a model whose weights are about to be loaded, skipping the slow random init."""
        library, config = self.library(), copy.deepcopy(self.config)
        is_version_4 = library.__version__.startswith("4.")
        home = "transformers.modeling_utils" if is_version_4 else "transformers.initialization"
        with importlib.import_module(home).no_init_weights():
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
        model.tie_weights()  # this was skipped along with the initialization
        return model

    @property
    def vocab_size(self) -> int:
        """The model's number of embeddings. Its tokenizer may have more tokens."""
        return getattr(self.config.get_text_config(), "vocab_size", None) or len(self.tokenizer)

    def require_embeddings(self, rows: Iterable[Sequence[int]]) -> None:
        """Raise if the rows have a token that was added to the tokenizer but not to the model."""
        largest = max(itertools.chain.from_iterable(rows), default=0)
        if largest >= self.vocab_size:
            raise DataError(
                f"The token {self.tokenizer.convert_ids_to_tokens(largest)!r} has the id "
                f"{largest}, but the model has only {self.vocab_size} embeddings. Call "
                "model.resize_token_embeddings(len(tokenizer)), and save the model again.",
                key=self.SETTING,
            )

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    @classmethod
    def restore(cls, folder: Path) -> Self:
        hint = "Copy the whole run folder, or train again."
        if not folder.is_dir():  # transformers would look the name up on the hub
            raise CheckpointError(f"{folder} is missing. {hint}")
        try:
            return cls.fetch(folder)
        except ConfigError as error:
            raise CheckpointError(
                f"{folder} is damaged. {hint} ({error.__cause__ or error})"
            ) from error
