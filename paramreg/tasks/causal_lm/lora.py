"""Low-rank adapters (Hu et al., 2021), which peft adds to a model."""

import warnings
from typing import Any

import attrs

from paramreg.errors import ConfigError, import_extra, list_names
from paramreg.tasks.fields import fraction, integer, names


@attrs.frozen(kw_only=True)
class Lora:
    """Freeze the model, and train an update ``alpha / rank * B @ A`` to some of its matrices.

    Attributes:
        rank: The inner dimension of ``B @ A``.
        alpha: Scales the update. The default is twice the rank.
        dropout: Applied to an adapter's input.
        targets: Suffixes of the names of the layers to adapt, or "all-linear". The default is
            peft's choice for the architecture.
        save_base: Copy the frozen model into the run folder. By default the run refers to it.
    """

    rank: int = integer(8)
    alpha: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.gt(0))
    )
    dropout: float = fraction(0.0)
    targets: tuple[str, ...] = attrs.field(default=(), converter=names)
    save_base: bool = attrs.field(default=False, validator=attrs.validators.instance_of(bool))

    def add_to(self, model: Any) -> Any:
        peft = import_extra("peft", "finetune")
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            lora_dropout=self.dropout,
            target_modules=self._targets_in(model),
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it by itself
                warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # export unties them
                return peft.get_peft_model(model, config)
        except ValueError as error:
            raise _wrong_targets(str(error).strip().partition("\n")[0], model) from error

    def _targets_in(self, model: Any) -> str | list[str] | None:
        if self.targets == ("all-linear",):
            return "all-linear"
        layers = [f".{name}" for name, _ in model.named_modules()]
        for target in self.targets:  # peft complains only if none of them matches
            if not any(layer.endswith(f".{target}") for layer in layers):
                raise _wrong_targets(f"There is no layer {target!r}.", model)
        return list(self.targets) or None


def _wrong_targets(problem: str, model: Any) -> ConfigError:
    layers = {name.split(".")[-2] for name, p in model.named_parameters() if p.ndim == 2}
    return ConfigError(
        f"task.lora.targets: {problem} Give all-linear, or some of "
        f"{list_names(sorted(layers), most=20)}.",
        key="task.lora.targets",
    )
