"""Call a task's hooks, and say what is wrong with what they return."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paramreg.errors import ConfigError, DataError
from paramreg.schedules import is_number
from paramreg.training.loading import OrderedBatches
from paramreg.training.settings import Data, Precision
from paramreg.training.task import Dataset, Task

# Each of torch's operators words this complaint in its own way.
_MIXED_DTYPES = re.compile(r"mixed dtype|^(?=.*\b[Ff]loat\b)(?=.*\b(Half|BFloat16)\b)")


def open_split(task: Task, path: Path | None, split: str) -> Dataset | None:
    try:
        data = task.dataset(path, split)
    except (TypeError, AttributeError) as error:
        if path is None and "NoneType" in str(error):
            raise DataError(
                f"There is no data.{split}, and {type(task).__name__}.dataset cannot do without "
                f"a path ({error}). Set it to a file.",
                key=f"data.{split}",
            ) from error
        raise
    indexable = hasattr(data, "__getitem__") or hasattr(data, "__getitems__")
    if data is not None and not (indexable and hasattr(data, "__len__")):
        raise _wrong(
            task, "dataset", "something with __len__ and __getitem__, such as a list", data
        )
    return data


def open_data(task: Task, data: Data) -> tuple[Dataset, Dataset | None]:
    """Return the training data and the test data, if there is any."""
    train = open_split(task, data.train, "train")
    if train is None or not len(train):
        raise DataError(
            f"{data.train or 'data.train'} holds no samples to train on.", key="data.train"
        )
    if data.test is not None:
        test = open_split(task, data.test, "test")
    else:
        train, test = task.hold_out(train)
        if test is None and data.train is None:
            test = open_split(task, None, "test")
    if test is not None and not len(test):
        raise DataError(
            f"{data.test or data.train or 'data.test'} holds no samples to test on.",
            key="data.test" if data.test or not data.train else "data.train",
        )
    return train, test


def checked_model(model: object, task: Task, hook: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise _wrong(task, hook, "an nn.Module", model)
    return model


def summed_loss(
    task: Task, model: nn.Module, batch: Any, precision: Precision
) -> tuple[Tensor, float]:
    """The task's loss as a tensor of one element, and its count of terms."""
    try:
        result = task.loss(model, batch)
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
    total, count = result if isinstance(result, tuple | list) and len(result) == 2 else (0, 0)
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.item()
    if not (isinstance(total, Tensor) and total.numel() == 1 and is_number(count)) or count < 0:
        expected = "(sum, count), such as (F.cross_entropy(logits, y, reduction='sum'), len(y))"
        raise _wrong(task, "loss", expected, result)
    return total, float(count)


def is_mean(total: Tensor, count: float) -> bool:
    """Whether the last operation behind a loss has divided by its count already."""
    last = total.grad_fn
    if last is None or count <= 1:
        return False
    if last.name() == "MeanBackward0":
        return getattr(last, "_saved_self_sym_numel", 1) % count == 0
    return getattr(last, "_saved_reduction", None) == 1  # torch's code for reduction="mean"


def checked_metrics(metrics: Any, task: Task) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise _wrong(task, "metrics", "a dict of numbers", metrics) from None


def checked_records(records: Any, task: Task, samples: int) -> list[dict[str, Any]]:
    is_list = isinstance(records, list | tuple) and len(records) == samples
    if not (is_list and all(isinstance(record, Mapping) for record in records)):
        expected = f"a list with a dict for each of the batch's {samples} samples"
        raise _wrong(task, "predict", expected, records)
    return records


def checked_embeddings(rows: Any, task: Task, samples: int) -> np.ndarray:
    if not (isinstance(rows, Tensor | np.ndarray) and rows.shape[:1] == (samples,)):
        expected = f"a tensor with a row for each of the batch's {samples} samples"
        raise _wrong(task, "encode", expected, rows)
    return torch.as_tensor(rows).detach().float().cpu().numpy()


def _wrong(task: Task, hook: str, expected: str, value: object) -> ConfigError:
    return ConfigError(
        f"{type(task).__name__}.{hook} must return {expected}, got {_outline(value)}."
    )


def _outline(value: object, nested: bool = False) -> str:
    """A value's kind and size, on one line."""
    if isinstance(value, Tensor | np.ndarray):
        return f"{type(value).__name__}(shape={list(value.shape)})"
    if isinstance(value, tuple | list | dict):
        if nested or len(value) > 4:
            return f"a {type(value).__name__} of {len(value)}"
        if isinstance(value, dict):
            items = (f"{key!r}: {_outline(item, True)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        inside = ", ".join(_outline(item, True) for item in value)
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
    """Turn to eval mode without gradients, then give each module back the mode it had."""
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
        metrics = batches.task.metrics(model, batches)
    return checked_metrics(metrics, batches.task)
