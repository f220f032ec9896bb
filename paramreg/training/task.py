"""What to train: the data, the model and the loss."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import attrs
import torch
from torch import nn
from torch.utils.data import ConcatDataset, default_collate

from paramreg.errors import ConfigError, DataError, suggest
from paramreg.registry import Registry
from paramreg.training.inputs import streams
from paramreg.training.models.growth import inherit_values

Result = TypeVar("Result")


class Dataset(Protocol):
    """An indexable data set. With ``__getitems__(indices)``, a batch is fetched in one call."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class _Concatenation(ConcatDataset):
    """torch's ConcatDataset, for parts that may have only ``__getitems__``."""

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self.cumulative_sizes, index)
        part: Any = self.datasets[number]
        index -= self.cumulative_sizes[number - 1] if number else 0
        return part.__getitems__([index])[0] if hasattr(part, "__getitems__") else part[index]


class Batches(Protocol):
    """Every sample of a data set once, in order, collated and on the model's device."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]:
        """Yield all the batches, on every rank."""

    def map(self, function: Callable[[Any], Result]) -> list[Result]:
        """Return ``[function(batch) for batch in self]``, with the work shared between ranks.

        Every rank gets the whole list. Tensors in it are on the CPU.
        """


class Task:
    """What to train. Subclass it with attrs: the fields are the YAML file's ``task`` section.

    Only ``dataset``, ``build_model`` and ``loss`` are required. Keep what the task fits to its
    data, such as a vocabulary, in ``init=False`` fields, and write ``save`` and ``restore`` for it.
    Every rank calls every method except ``save``, and all must build the same model.

    Attributes:
        static_graph: Set it to True if every batch makes the model call the same modules in the
            same order, and parameters are read only inside their own modules. The ``fsdp``
            strategy then leaves the scheduling to torch's FSDP2.
    """

    __slots__ = ()

    static_graph = False

    def dataset(self, path: Path | None, split: str) -> Dataset | None:
        """Open ``path`` as an indexable, lazy data set, or as an ``IterableDataset``.

        A stream yields all its samples on every rank; the trainer shuffles and divides them.
        ``split`` is "train", "test" (validation files too), or "predict" for data that may lack
        labels. ``path`` is None where the config names no file: supply built-in data, or raise
        DataError saying how to get some. None is a valid answer for the test split only. The
        training split is opened first, unless ``restore`` has been called, and again whenever a
        stage changes the task's settings.
        """
        raise ConfigError(f"{type(self).__name__} must define dataset(path, split).")

    def combined_dataset(self, paths: Sequence[Path], split: str) -> Dataset | None:
        """Open several files as one data set. The default joins what ``dataset`` gives for each.

        Override it if the task learns from its training data, such as a vocabulary.
        """
        parts: list[Any] = [self.dataset(path, split) for path in paths]
        if all(map(streams.is_stream, parts)):
            return cast(Dataset, streams.chain(parts))
        if any(part is None or streams.is_stream(part) for part in parts):
            raise ConfigError(
                f"To join files, {type(self).__name__}.dataset must return a stream for each, or "
                "an indexable data set for each. Otherwise define combined_dataset(paths, split)."
            )
        return _Concatenation(parts)

    def hold_out(self, data: Dataset) -> tuple[Dataset, Dataset | None]:
        """Divide the training data into (train, test), if no validation or test file is named."""
        return data, None

    def collate(self, samples: list[Any]) -> Any:
        """Join one or more samples into a batch. The trainer moves its tensors to the device."""
        return default_collate(samples)

    def build_model(self, train_data: Dataset | None) -> nn.Module:
        """Return any module, on the CPU. torch's random state has been seeded.

        After ``restore``, the weights are about to be loaded, so the model must have the shape
        it had when ``save`` was called, and ``train_data`` may be None.
        """
        raise ConfigError(f"{type(self).__name__} must define build_model(train_data).")

    def loss(self, model: nn.Module, batch: Any) -> tuple[Any, ...]:
        """Return the loss summed over the batch, and the count of terms in the sum.

        The trainer divides by the count over all micro-batches and ranks. An optional third
        part is a dict of numbers to log, each a mean over the batch.
        """
        raise ConfigError(f"{type(self).__name__} must define loss(model, batch).")

    def after_step(self, model: nn.Module, step: int) -> None:
        """Called after each update that was applied, with gradients off. ``step`` counts from 1."""

    def metrics(self, model: nn.Module, batches: Batches) -> dict[str, float]:
        """Evaluate the model, which is in eval mode without gradients. The default is the loss."""
        parts = batches.map(lambda batch: self.loss(model, batch)[:2])
        count = sum(float(count) for _, count in parts)
        if not count:
            raise DataError("The test data holds nothing to measure: the loss counted 0 terms.")
        return {"loss": sum(float(total) for total, _ in parts) / count}

    def grow(self, model: nn.Module, train_data: Dataset, batches: Batches) -> nn.Module:
        """Return the model for a stage whose task settings or training data have changed.

        ``self`` has the new settings and the old fitted state. ``model`` is the trained one, in
        eval mode, and ``batches`` runs over ``train_data``. Change it in place or make another.
        A parameter that keeps its name and class of rule keeps the optimizer state of its leading
        part. The default builds a new model, and fills it as a warm start with ``grow`` does.
        If yours never touches the model, decorate it with ``paramreg.training.keeps_model``.
        """
        grown = self.build_model(train_data)
        inherit_values(self, Registry.from_module(grown), Registry.from_module(model))
        return grown

    def save(self, folder: Path) -> None:
        """Write the task's fitted state into the empty ``folder``, as plain files.

        Rank 0 calls it for each checkpoint and at the end of the run.
        """

    def restore(self, folder: Path) -> None:
        """Read back what ``save`` wrote. On resume and for inference, this is called first."""

    def _start_new_run(self) -> None:
        """Make ``build_model`` load pretrained weights again, if ``restore`` turned that off."""

    def pretrained_source(self) -> str | Path | None:
        """Return the Hugging Face model, by folder or name, that frozen parameters come from.

        The run then refers to that model's files instead of copying them, and needs them to load.
        """
        return None

    def start_from(self, folder: Path, grow: bool) -> None:
        """Read what an earlier task saved, before the training data is opened.

        This is called for a warm start, and with ``grow`` for a stage that calls ``Task.grow``.
        With ``grow``, a task that fits a vocabulary should keep the old one and add to it.
        """

    def matching_rows(self, folder: Path) -> dict[str, Any]:
        """Say which rows of a warm start's source, or of the previous stage, are which rows here.

        ``folder`` holds what the earlier task saved. For a parameter whose rows stand for
        categories, give a tensor with the old row of each new row, or -1 for one that starts
        fresh. Give a tuple to match columns too, with None for a dimension that goes by position.
        If several rows name one old row, all get its value, and the first gets its optimizer
        state. This is called after ``build_model``.
        """
        return {}

    def predict(self, model: nn.Module, batch: Any) -> list[dict[str, Any]]:
        """Return one JSON-able record for each sample of the batch."""
        raise ConfigError(f"{type(self).__name__} cannot predict: it has no predict method.")

    def encode(self, model: nn.Module, batch: Any) -> torch.Tensor:
        """Return one embedding for each sample of the batch, as the rows of a matrix."""
        raise ConfigError(f"{type(self).__name__} cannot encode: it has no encode method.")

    def export(self, model: nn.Module, folder: Path, merge: bool) -> None:
        """Write the model into the empty ``folder`` for other libraries to load.

        Without this method, ``paramreg export`` traces the calls that ``predict`` or ``loss`` makes
        to the model, and writes them as ``torch.export`` programs next to what ``save`` writes. To
        choose the module or its example inputs yourself, call ``export_program`` here. ``merge``
        asks for an adapter to be folded into the model.
        """
        raise ConfigError(
            f"{type(self).__name__} has no export method. The default export needs the run's data, "
            "so call `paramreg export` or TrainedModel.export."
        )

    def closing_text(self, model: nn.Module) -> str | None:
        """Return something to show when training ends, such as a sample of generated text."""
        return None


def with_settings(task: Task, changes: Mapping[str, Any], setter: str = "A stage") -> Task:
    """Return a validated copy of ``task`` with ``changes`` and the same fitted state."""
    kind: type = type(task)
    fields = attrs.fields(kind) if attrs.has(kind) else ()
    known = [field.alias for field in fields if field.init]
    for key in changes:
        if key not in known:
            raise ConfigError(
                f"{setter} sets task.{key}, which {type(task).__name__} lacks. "
                f"{suggest(key, known)}",
                key=key,
            )
    changed = attrs.evolve(task, **changes)  # type: ignore[misc]
    names = {field.name for field in fields}
    fitted = [field.name for field in fields if not field.init and hasattr(task, field.name)]
    fitted += [name for name in getattr(task, "__dict__", ()) if name not in names]
    for name in fitted:
        object.__setattr__(changed, name, getattr(task, name))
    return changed
