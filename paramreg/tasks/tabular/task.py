"""A wide and deep model (Cheng et al., 2016) of one column of a table."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from paramreg.data.columns import column_key
from paramreg.data.joined import Joined
from paramreg.data.numbers import DecimalMark
from paramreg.data.rows import stack_rows
from paramreg.errors import ConfigError, DataError, suggest
from paramreg.model import ModelHelper
from paramreg.tasks.fields import fitted, fraction, integer, integers, names
from paramreg.tasks.files import FileTask
from paramreg.tasks.saved import read_fitted, write_fitted
from paramreg.tasks.tabular.crosses import Cross, count_blocks, place_crosses
from paramreg.tasks.tabular.features import Features, Numeric
from paramreg.tasks.tabular.network import WideAndDeep
from paramreg.tasks.tabular.samples import Samples
from paramreg.tasks.tabular.scan import Scan
from paramreg.tasks.tabular.schema import Schema, match_rows
from paramreg.tasks.tabular.target import TARGETS, Multiclass, Target
from paramreg.training import Batches

_SAVED = "tabular.json"


def _groups(groups: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], ...]:
    return tuple(map(names, groups))


@attrs.define(kw_only=True, getstate_setstate=False)
class Tabular(FileTask):
    """Predict a column of a CSV, TSV or Parquet file from named columns.

    The wide part, ``wide.*``, has a weight for each category, bucket of numbers and hashed cross.
    The deep part, ``deep.*``, is an MLP on the numbers and on embeddings of the categories
    and buckets. Both tables get sparse gradients.

    Attributes:
        target: The column to predict.
        objective: Whether it has two classes, more, or numbers.
        weight: A column of sample weights, for the loss and the metrics.
        positive: The target value whose probability is wanted. Not needed for 1, true or yes.
        numeric: Columns of numbers.
        categorical: Columns of names. One that is also numeric has a category for each number.
        bags: Columns whose cells list several names, each with its separator.
        crosses: Groups of the first two kinds. Each combination of values gets a wide weight.
        cross_rows: The number of weights into which those combinations are hashed.
        buckets: The maximum number of quantile buckets of a numeric column.
        min_count: Categories with fewer training rows than this share the row of unseen ones.
        match_case: Whether categories that differ only in letter case are distinct.
        decimal: The decimal mark, for a file in which it is ambiguous.
        embedding: The size of an embedding.
        hidden: The widths of the deep part's layers.
        dropout: Applied after each of those layers.
        validation: The fraction of the rows that is held out if there is no ``data.test``.
    """

    target: str
    objective: Literal["binary", "multiclass", "regression"] = "binary"
    weight: str | None = None
    positive: str | None = None
    numeric: tuple[str, ...] = attrs.field(default=(), converter=names)
    categorical: tuple[str, ...] = attrs.field(default=(), converter=names)
    bags: Mapping[str, str] = attrs.field(factory=dict)
    crosses: tuple[tuple[str, ...], ...] = attrs.field(default=(), converter=_groups)
    cross_rows: int = integer(65_536)
    buckets: int = integer(16)
    min_count: int = integer(3)
    match_case: bool = False
    decimal: DecimalMark | None = None
    embedding: int = integer(8)
    hidden: tuple[int, ...] = integers(64, 32)
    dropout: float = fraction(0.0)
    validation: float = fraction(0.1)
    _features: Features = fitted()
    _predicted: Target = fitted()
    # The settings under which the features are final, as they are once restored or warm-started.
    _fitted_for: list[Any] | None = fitted(formerly="_settled_for")
    _crosses: list[Cross] | None = fitted()
    _grown_from: tuple[list[Any], Schema] | None = fitted()

    @property
    def _feature_settings(self) -> list[Any]:
        """If a stage changes one of these, the features must be fitted again."""
        columns = [self.target, self.positive, list(self.numeric), list(self.categorical)]
        settings = [*columns, self.buckets, self.min_count, self.match_case]
        is_like_first_release = self.objective == "binary" and not self.bags
        return settings if is_like_first_release else [*settings, self.objective, dict(self.bags)]

    @property
    def _schema(self) -> Schema:
        crosses = place_crosses(self.crosses, self._crosses or ())
        sizes = self.cross_rows, self.embedding, bool(self.hidden)
        return Schema(self._features, self._predicted, self.target, crosses, *sizes)

    def __attrs_post_init__(self) -> None:
        singles = list(dict.fromkeys(self.numeric + self.categorical))
        if not (singles or self.bags):
            raise ConfigError("Name at least one column under numeric, categorical or bags.")
        if column_key(self.target) in map(column_key, [*singles, *self.bags]):
            raise ConfigError(
                f"target {self.target!r} must not also be an input column.", key="target"
            )
        if self.decimal not in (None, "point", "comma"):
            raise ConfigError(
                f"decimal must be 'point' or 'comma', got {self.decimal!r}.", key="decimal"
            )
        if self.objective not in TARGETS:
            raise ConfigError(
                f"objective must be binary, multiclass or regression, got {self.objective!r}.",
                key="objective",
            )
        if self.positive is not None and self.objective != "binary":
            raise ConfigError("positive is only for the objective 'binary'.", key="positive")
        for name, separator in self.bags.items():
            if name in singles or not (isinstance(separator, str) and separator):
                raise ConfigError(
                    f"bags takes columns that are neither numeric nor categorical, each with its "
                    f'separator, as in {{genres: "|"}}. Got {name!r} with {separator!r}.',
                    key="bags",
                )
        for cross in self.crosses:
            if len(cross) < 2:
                raise ConfigError(
                    f"crosses takes groups of two or more columns, as in [[a, b]], got {cross}.",
                    key="crosses",
                )
            for name in set(cross).difference(singles):
                raise ConfigError(
                    f"crosses has {name!r}, which is under neither numeric nor categorical. "
                    f"{suggest(name, singles)}",
                    key="crosses",
                )

    def _without_file(self) -> None:
        raise DataError(
            "There is no data.train. Set it to a CSV, TSV or Parquet file.", key="data.train"
        )

    def combined_dataset(self, paths: Sequence[Path], split: str) -> Joined:
        label, weight = (None, None) if split == "predict" else (self.target, self.weight)
        amounts = [label if self.objective == "regression" else None, weight]
        scan = Scan(
            numeric=list(dict.fromkeys([*self.numeric, *filter(None, amounts)])),
            categorical=self.categorical,
            bags=self.bags,
            others=[] if label is None else [label],
            match_case=self.match_case,
        )
        for path in paths:
            scan.add(path, self.decimal, warn_of_gaps=split == "predict")
        if split == "train" and self._fitted_for != self._feature_settings:
            self._fit(scan, str(paths[0]) if len(paths) == 1 else "data.train")
        return Joined([Samples(scan, self._features, self._predicted, label, weight)])

    def _fit(self, scan: Scan, source: str) -> None:
        """Fit the features and the target to the data. A model that grows keeps what it knew."""
        numeric = list(dict.fromkeys(self.numeric))
        self._features = Features.fit(scan, numeric, self.buckets, self.min_count)
        self._fitted_for, kind, old_target = None, TARGETS[self.objective], None
        if self._grown_from is not None:
            (target, positive, _, _, buckets, min_count, match_case, *_), old = self._grown_from
            self._features = self._features.extending(
                old.features,
                buckets=buckets == self.buckets,
                categories=min_count >= self.min_count and match_case == self.match_case,
            )
            is_same = (target, positive, match_case) == (
                self.target,
                self.positive,
                self.match_case,
            )
            old_target = old.target if is_same and isinstance(old.target, kind) else None
        if old_target is None:
            self._predicted = kind.fit(scan, self.target, self.positive, source)
        elif isinstance(old_target, Multiclass):
            self._predicted = kind.fit(scan, self.target, None, source).extending(old_target)
        else:
            self._predicted = old_target

    def hold_out(self, data: Any) -> tuple[Joined, Joined | None]:
        return data.split(self.validation)

    def collate(self, samples: list[dict[str, np.ndarray]]) -> dict[str, Any]:
        batch = stack_rows(samples, apart="items")
        crosses = self._schema.crosses
        ids = self._features.with_crosses(batch["ids"].numpy(), crosses, self.cross_rows)
        batch["ids"] = torch.from_numpy(ids)
        if self.bags:
            items = torch.from_numpy(np.concatenate(batch.pop("items")))
            sizes = batch.pop("sizes").flatten()
            batch["bags"] = (items, sizes.cumsum(0) - sizes)
        return batch

    def build_model(self, train_data: object) -> ModelHelper:
        features = self._features
        forward = WideAndDeep(
            columns=len(features.single_columns),
            rows=features.rows,
            cross_rows=self.cross_rows * count_blocks(self._schema.crosses),
            embedding=self.embedding,
            hidden=self.hidden,
            dropout=self.dropout,
            outputs=self._predicted.width,
            linear=self.objective != "binary"
            and bool(self.numeric),  # released binary models lack it
        )
        ids, bags = torch.zeros(1, forward.columns, dtype=torch.long), torch.arange(len(self.bags))
        inputs = (torch.zeros(1, len(features.numeric)), ids, (bags, bags) if self.bags else None)
        return ModelHelper(forward).build(*inputs)

    def _outputs(self, model: nn.Module, batch: dict[str, Any], encode: bool = False) -> Tensor:
        return model(batch["numbers"], batch["ids"], batch.get("bags"), encode)

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        losses = self._predicted.losses(self._outputs(model, batch), batch["labels"])
        return (losses * batch["weights"]).sum(), batch["weights"].sum()

    def metrics(self, model: nn.Module, batches: Batches) -> dict[str, float]:
        def scores(batch: dict[str, Any]) -> bytes:
            parts = self._predicted.scores(self._outputs(model, batch), batch["labels"])
            return torch.stack([*parts, batch["weights"]], dim=1).cpu().numpy().tobytes()

        columns = np.frombuffer(b"".join(batches.map(scores)), np.float32).reshape(-1, 3).T
        if not columns[-1].any():
            raise DataError("Every test row has the weight 0.", key="task.weight")
        metrics = self._predicted.metrics(*columns.astype(np.float64))
        return {name: float(value) for name, value in metrics.items()}

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, Any]]:
        return self._predicted.records(self._outputs(model, batch))

    def encode(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        return self._outputs(model, batch, encode=True)

    def export(self, model: nn.Module, folder: Path, merge: bool) -> None:
        features, examples = self._features, []
        for size in (4, 1, 7):
            ids = np.random.randint(features.rows, size=(size, len(features.single_columns)))
            ids = features.with_crosses(ids, self._schema.crosses, self.cross_rows)
            inputs: list[Any] = [torch.randn(size, len(features.numeric)), torch.from_numpy(ids)]
            if self.bags:
                sizes = 1 + torch.arange(size * len(self.bags)) % 3
                items = torch.randint(features.rows, (int(sizes.sum()),))
                inputs.append((items, sizes.cumsum(0) - sizes))
            examples.append(tuple(inputs))
        settings = {"bags": dict(self.bags), "match_case": self.match_case}
        self._export_with_script("tabular", model, examples, folder, **settings)

    def start_from(self, folder: Path, grow: bool) -> None:
        if (folder / _SAVED).exists():
            settings, source = self._read(folder)
            trained = source.crosses if source.cross_rows == self.cross_rows else []
            self._crosses = place_crosses(self.crosses, trained)
            self._grown_from = (settings, source) if grow else None
            self._fitted_for = None

    def matching_rows(self, folder: Path) -> dict[str, Any]:
        if not (folder / _SAVED).exists():
            return {}
        self._fitted_for = self._feature_settings
        grows, source = self._grown_from is not None, self._read(folder)[1]
        return match_rows(self._schema, source, copy_unknown=grows)

    def save(self, folder: Path) -> None:
        schema, keys = self._schema, self._features.keys
        write_fitted(
            folder / _SAVED,
            settings=self._feature_settings,
            target=[self.objective, attrs.asdict(self._predicted)],
            crosses=[[cross.columns for cross in schema.crosses], schema.cross_rows],
            cross_hashes=[[cross.salt, cross.block] for cross in schema.crosses],
            network=[schema.embedding, schema.has_hidden],
            **attrs.asdict(self._features) | {"keys": None if keys is None else keys.tolist()},
        )

    def _read(self, folder: Path) -> tuple[list[Any], Schema]:
        """Return a run's feature settings and schema. What older runs lack is taken from here."""
        settings, numeric, categorical, bags, keys, folds_digits, classes, target, *rest = (
            read_fitted(
                folder / _SAVED,
                *("settings", "numeric", "categorical"),
                bags={},
                keys=None,
                folds_digits=True,
                classes=None,
                target=None,
                crosses=[self.crosses, self.cross_rows],
                cross_hashes=None,
                network=[self.embedding, bool(self.hidden)],
            )
        )
        (groups, cross_rows), hashes, network = rest
        crosses = place_crosses(groups)
        if hashes is not None:
            crosses = [Cross(tuple(g), *own) for g, own in zip(groups, hashes, strict=True)]
        numeric = {name: Numeric(**fields) for name, fields in numeric.items()}
        features = Features(numeric, categorical, bags, keys and np.array(keys), folds_digits)
        objective, fields = target or ["binary", {"classes": classes}]
        predicted = TARGETS[objective](**fields)
        return settings, Schema(features, predicted, settings[0], crosses, cross_rows, *network)

    def restore(self, folder: Path) -> None:
        self._fitted_for, schema = self._read(folder)
        self._features, self._predicted = schema.features, schema.target
        self._crosses, self._grown_from = schema.crosses, None
