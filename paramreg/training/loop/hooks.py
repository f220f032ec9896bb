"""Call a task's methods, and check what they return."""

import contextlib
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paramreg import torch_private
from paramreg.errors import ConfigError
from paramreg.schedules import is_number
from paramreg.training.inputs.loading import OrderedBatches, needed_gradients
from paramreg.training.settings import Precision
from paramreg.training.task import Task

# The wording of this error differs between torch's operators.
_MIXED_DTYPES = re.compile(r"mixed dtype|^(?=.*\b[Ff]loat\b)(?=.*\b(Half|BFloat16)\b)")


def checked_model(model: object, task: Task, hook: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise wrong_return(task, hook, "an nn.Module", model)
    return model


class Loss(NamedTuple):
    """What ``Task.loss`` returned: the summed loss, its number of terms, and numbers to log."""

    total: Tensor
    terms: float
    extras: Mapping[str, Any]


def summed_loss(
    task: Task, loss: Callable[..., Any], model: nn.Module, batch: Any, precision: Precision
) -> Loss:
    """Call ``loss``, which is the task's or a compiled form of it, and check what it returns."""
    try:
        result = loss(model, batch)
    except RuntimeError as error:
        if (
            precision.params == "float32"
            or precision.autocast
            or not _MIXED_DTYPES.search(f"{error}")
        ):
            raise
        raise ConfigError(
            f"precision.params is {precision.params}, and the model mixes it with float32: "
            f"{error}. Set precision.autocast to {precision.params}, or cast the inputs.",
            key="precision.params",
        ) from error
    is_parts = isinstance(result, tuple | list) and len(result) in (2, 3)
    parts: Any = (*result, {})[:3] if is_parts else (0, 0, {})
    total, count, extras = parts
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.item()
    if not (isinstance(total, Tensor) and total.numel() == 1 and is_number(count)) or count < 0:
        expected = "(sum, count), such as (F.cross_entropy(logits, y, reduction='sum'), len(y))"
        raise wrong_return(task, "loss", expected, result)
    if not (isinstance(extras, Mapping) and all(map(_is_one_number, extras.values()))):
        raise wrong_return(task, "loss", "a dict of single numbers as its third part", extras)
    return Loss(total, float(count), extras)


def _is_one_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)


def is_mean(total: Tensor, count: float) -> bool:
    """Whether the loss's last operation was a mean over ``count`` terms."""
    last = total.grad_fn
    if last is None or count <= 1:
        return False
    if last.name() == "MeanBackward0":
        return torch_private.saved_argument(last, "self_sym_numel", 1) % count == 0
    return torch_private.saved_argument(last, "reduction") == 1  # torch's code for "mean"


def checked_metrics(metrics: Any, task: Task) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise wrong_return(task, "metrics", "a dict of numbers", metrics) from None


def checked_records(records: Any, task: Task, samples: int) -> list[dict[str, Any]]:
    is_list = isinstance(records, list | tuple) and len(records) == samples
    if not (is_list and all(isinstance(record, Mapping) for record in records)):
        expected = f"a list with a dict for each of the batch's {samples} samples"
        raise wrong_return(task, "predict", expected, records)
    return records


def checked_embeddings(rows: Any, task: Task, samples: int) -> np.ndarray:
    if not (isinstance(rows, Tensor | np.ndarray) and rows.shape[:1] == (samples,)):
        expected = f"a tensor with a row for each of the batch's {samples} samples"
        raise wrong_return(task, "encode", expected, rows)
    return torch.as_tensor(rows).detach().float().cpu().numpy()


def wrong_return(task: Task, hook: str, expected: str, value: object) -> ConfigError:
    return ConfigError(
        f"{type(task).__name__}.{hook} must return {expected}, got {_summarize(value)}."
    )


def _summarize(value: object, nested: bool = False) -> str:
    """Describe a value's type and size on one line."""
    if isinstance(value, Tensor | np.ndarray):
        return f"{type(value).__name__}(shape={list(value.shape)})"
    if isinstance(value, tuple | list | dict):
        if nested or len(value) > 4:
            return f"a {type(value).__name__} of {len(value)}"
        if isinstance(value, dict):
            items = (f"{key!r}: {_summarize(item, True)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        inside = ", ".join(_summarize(item, True) for item in value)
        return f"[{inside}]" if isinstance(value, list) else f"({inside})"
    if value is None or isinstance(value, int | float | str):
        return f"{value!r:.40}"
    return type(value).__name__


def autocast(precision: Precision, device: torch.device) -> contextlib.AbstractContextManager:
    if precision.autocast is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, getattr(torch, precision.autocast))


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode without gradients, and afterwards restore each module's mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def measure(model: nn.Module, batches: OrderedBatches, precision: Precision) -> dict[str, float]:
    """Evaluate the model, and return the task's metrics as plain numbers."""
    with evaluating(model), autocast(precision, batches.device):
        try:
            metrics = batches.task.metrics(model, batches)
        except RuntimeError as error:
            if not needed_gradients(error):
                raise
            raise ConfigError(
                f"{type(batches.task).__name__}.metrics needs gradients, which are off during "
                "evaluation. Use batches.map, or put that code in `with torch.enable_grad():`."
            ) from error
    return checked_metrics(metrics, batches.task)
