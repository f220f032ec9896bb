"""Write a fine-tuned model or its adapter for transformers and peft, and check the result."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paramreg.errors import CheckpointError, ConfigError, import_extra, list_names

_PROBE_LENGTH = 16
# The largest relative error of the logits. Merging an adapter in half precision rounds weights.
_FULL_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.15


def export_model(model: Any, folder: Path, load: Callable[[Path], Any], merge: bool) -> None:
    """Write the whole model. ``merge`` first folds its adapters into it, in place."""
    check = _make_check(model)
    if merge:
        _untie_adapted_embeddings(model.get_base_model())
        model = model.merge_and_unload()
    model.save_pretrained(folder)
    check(load(folder))


def export_adapter(model: Any, folder: Path, load_base: Callable[[], Any]) -> None:
    """Write only the adapter. This is refused if the run has changed the base model too."""
    model.save_pretrained(folder, save_embedding_layers=False)
    try:
        base = load_base()
    except ConfigError as error:
        warnings.warn(
            f"The adapter cannot be checked against its base model. {error}", stacklevel=2
        )
        return
    pretrained, ours = base.state_dict(), model.get_base_model().state_dict()
    ours = {name.replace(".base_layer.", "."): value for name, value in ours.items()}
    if changed := [name for name in pretrained if not _is_same(ours.get(name), pretrained[name])]:
        raise ConfigError(
            f"The adapter alone is not this run's model: {list_names(changed, most=3)} differ from "
            "the pretrained ones, as after unfreezing or a warm start. Add --merge."
        )
    with warnings.catch_warnings(action="ignore"):  # peft gave the same ones for the run's model
        adapted = import_extra("peft", "finetune").PeftModel.from_pretrained(
            base, folder, torch_device="cpu"
        )
    _make_check(model, base)(adapted)


def _is_same(ours: Tensor | None, pretrained: Tensor) -> bool:
    """Return whether they are equal, allowing for a cast by ``precision.params``."""
    dtypes = (pretrained.dtype, torch.bfloat16, torch.float16)
    return ours is not None and any(
        torch.equal(ours.cpu(), pretrained.to(dtype).to(ours.dtype)) for dtype in dtypes
    )


def _untie_adapted_embeddings(model: Any) -> None:
    """Give a tied head its own weight if merging would otherwise change the embedding too."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    embedding, head = bases = [getattr(layer, "base_layer", layer) for layer in layers]
    if head is not None and head.weight is embedding.weight and bases != layers:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def _make_check(model: Any, *others: Any) -> Callable[[Any], None]:
    """Record the model's logits on fixed tokens, and return a function that compares with them.

    The tolerance is wider if the model or one of ``others`` has half-precision parameters.
    """
    vocab_size = model.config.get_text_config().vocab_size
    length = min(_PROBE_LENGTH, getattr(model.config, "max_position_embeddings", None) or 2**31)
    ids = torch.randint(vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
    expected = _centred_logits(model, ids)
    is_half = any(p.element_size() < 4 for one in (model, *others) for p in one.parameters())

    def check(exported: Any) -> None:
        errors = (_centred_logits(exported, ids) - expected).norm(dim=-1) / expected.norm(dim=-1)
        # The median, since rounding can send a few tokens to other experts in a mixture.
        error = float(errors.median())
        if not error <= (_HALF_TOLERANCE if is_half else _FULL_TOLERANCE):
            raise CheckpointError(
                f"The exported model's logits differ from the run's by {error:.1%}, so the export "
                "was not kept. The run itself is intact, and `paramreg predict` can use it."
            )

    return check


@torch.no_grad()
def _centred_logits(model: Any, ids: Tensor) -> Tensor:
    ids = ids.to(next(model.parameters()).device)
    logits = model.eval()(
        input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False
    ).logits
    logits = logits.float().cpu()
    return logits - logits.mean(-1, keepdim=True)
