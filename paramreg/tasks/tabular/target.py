"""The column to predict, under each objective: its labels, loss, metrics and predictions.

A model's ``outputs`` have shape (samples, width). ``scores`` reduces them to the two numbers for
each sample that ``metrics`` needs, since those are kept for the whole test set.
"""

from collections import Counter
from typing import Any, Self, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from paramreg.data.cells import category
from paramreg.errors import DataError, list_names
from paramreg.tasks.tabular.features import Moments
from paramreg.tasks.tabular.scan import Piece, Scan, count_cells

_SYNONYMS = dict.fromkeys(["true", "yes", "t", "y", "+1"], "1") | dict.fromkeys(
    ["false", "no", "f", "n"], "0"
)
_FEW_CLASSES = 100


@attrs.frozen
class Binary:
    """Two classes. ``classes`` has the names of the negative and the positive one."""

    classes: list[str]
    width = 1

    @classmethod
    def fit(cls, scan: Scan, name: str, positive: str | None, source: str) -> Self:
        counts: Counter[str] = Counter()
        for cell, count in _count_target(scan, name).items():
            counts[_normalised(cell)] += count
        found = [label for label, _ in counts.most_common() if label]
        wanted = _normalised(positive or "1")
        others = [label for label in found if label != wanted]
        if wanted in found and others and (positive or others[0] in ("0", "-1")):
            return cls([others[0], wanted])
        raise DataError(
            f"{source}, column {name!r}: expected two classes, "
            f"{f'one of them {positive!r}' if positive else 'such as 0 and 1 or no and yes'}, and "
            f"found {list_names(found) or 'none'}. If there are two, set task.positive to the one "
            "whose probability you want. For more, set task.objective to multiclass or regression.",
            key="task.objective" if len(found) > 2 else "task.positive",
        )

    def read(self, piece: Piece, name: str) -> np.ndarray:
        problem = (
            f"is neither {self.classes[0]!r} nor {self.classes[1]!r}. Correct or remove the row, "
            "or set task.objective to multiclass or regression."
        )
        normalised = list(map(_normalised, piece.table.columns[name].cells))
        return _class_numbers(piece, name, normalised, self.classes, problem)

    def labels(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.float32)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs[:, 0], labels, reduction="none")

    def scores(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, 0], labels

    def metrics(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict:
        metrics = {
            "loss": np.average(np.logaddexp(0, logits) - labels * logits, weights=weights),
            "accuracy": np.average((logits > 0) == labels, weights=weights),
        }
        if np.ptp(labels[weights > 0]):
            metrics["auc"] = area_under_roc(logits, labels, weights)
        return metrics

    def records(self, outputs: Tensor) -> list[dict[str, Any]]:
        return [{"probability": float(f"{p:.7g}")} for p in outputs[:, 0].sigmoid().tolist()]


@attrs.frozen
class Multiclass:
    """``classes`` are normalised names, and ``names`` their most frequent spellings in the data."""

    classes: list[str]
    names: list[str]
    match_case: bool

    @classmethod
    def fit(cls, scan: Scan, name: str, positive: None, source: str) -> Self:
        names: dict[str, str] = {}
        for cell, _ in _count_target(scan, name).most_common():
            names.setdefault(category(cell, match_case=scan.match_case), cell)
        classes = sorted(filter(None, names))
        if not 2 <= len(classes) <= max(_FEW_CLASSES, scan.rows // 2):
            raise DataError(
                f"{source}, column {name!r}: expected two or more classes that recur, and found "
                f"{list_names(classes, most=4) or 'none'} in {scan.rows:,} rows. For a quantity, "
                "set task.objective to regression.",
                key="task.objective",
            )
        return cls(classes, [names[label] for label in classes], scan.match_case)

    def extending(self, earlier: "Multiclass") -> Self:
        """Return a copy that has the earlier classes first."""
        names = dict(zip(earlier.classes, earlier.names, strict=True))
        names |= {k: v for k, v in zip(self.classes, self.names, strict=True) if k not in names}
        return attrs.evolve(self, classes=list(names), names=list(names.values()))

    @property
    def width(self) -> int:
        return len(self.classes)

    def read(self, piece: Piece, name: str) -> np.ndarray:
        problem = f"is none of the classes, {list_names(self.names)}. Correct or remove the row."
        normalised = [
            category(c, match_case=self.match_case) for c in piece.table.columns[name].cells
        ]
        return _class_numbers(piece, name, normalised, self.classes, problem)

    def labels(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.int64)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs, labels, reduction="none")

    def scores(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.losses(outputs, labels), outputs.argmax(1) == labels

    def metrics(self, losses: np.ndarray, right: np.ndarray, weights: np.ndarray) -> dict:
        loss, accuracy = np.average([losses, right], axis=1, weights=weights)
        return {"loss": loss, "accuracy": accuracy}

    def records(self, outputs: Tensor) -> list[dict[str, Any]]:
        probabilities, numbers = outputs.softmax(1).max(1)
        return [
            {"label": self.names[number], "probability": float(f"{probability:.7g}")}
            for number, probability in zip(numbers.tolist(), probabilities.tolist(), strict=True)
        ]


@attrs.define
class Regression:
    """The model predicts the standardised target, so that one learning rate suits any units."""

    mean: float
    deviation: float
    width = 1

    @classmethod
    def fit(cls, scan: Scan, name: str, positive: None, source: str) -> Self:
        moments = Moments()
        for piece in scan:
            moments.add(piece.numbers[name])
        return cls(moments.mean, moments.deviation)

    def read(self, piece: Piece, name: str) -> np.ndarray:
        values = piece.numbers[name]
        return checked(piece, name, ~np.isnan(values), "is missing. Fill it in or remove the row.")

    def labels(self, stored: np.ndarray) -> np.ndarray:
        return ((stored - self.mean) / self.deviation).astype(np.float32)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs[:, 0] - labels).square()

    def scores(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, 0] - labels, labels

    def metrics(self, errors: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict:
        loss, absolute, mean = np.average([errors**2, abs(errors), labels], axis=1, weights=weights)
        metrics = {
            "loss": loss,
            "rmse": loss**0.5 * self.deviation,
            "mae": absolute * self.deviation,
        }
        if np.ptp(labels[weights > 0]):
            metrics["r2"] = 1 - loss / np.average((labels - mean) ** 2, weights=weights)
        return metrics

    def records(self, outputs: Tensor) -> list[dict[str, Any]]:
        values = outputs[:, 0].cpu().to(torch.float64) * self.deviation + self.mean
        return [{"prediction": float(f"{value:.10g}")} for value in values.tolist()]


Target: TypeAlias = Binary | Multiclass | Regression
TARGETS: dict[str, Any] = {"binary": Binary, "multiclass": Multiclass, "regression": Regression}


def checked(piece: Piece, name: str, is_valid: np.ndarray, problem: str) -> np.ndarray:
    """Return a numeric column, or raise an error about its first invalid row."""
    if not is_valid.all():
        column = piece.table.columns[name]
        raise piece.table.error(column, column.cells[column.codes[is_valid.argmin()]], problem)
    return piece.numbers[name]


def area_under_roc(scores: np.ndarray, labels: np.ndarray, weights: Any = 1) -> float:
    """The probability that a positive row outscores a negative one, a tie counting as half."""
    _, level = np.unique(scores, return_inverse=True)
    positives, negatives = (np.bincount(level, side * weights) for side in (labels, 1 - labels))
    beaten = np.cumsum(negatives) - negatives / 2
    return float(positives @ beaten / (positives.sum() * negatives.sum()))


def _count_target(scan: Scan, name: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for table in scan.tables():
        counts.update(count_cells(table.columns[name]))
    return counts


def _class_numbers(
    piece: Piece, name: str, normalised: list[str], classes: list[str], problem: str
) -> np.ndarray:
    column, numbers = piece.table.columns[name], {label: n for n, label in enumerate(classes)}
    for cell, label in zip(column.cells, normalised, strict=True):
        if label not in numbers:
            raise piece.table.error(column, cell, problem)
    return np.array([numbers[label] for label in normalised])[column.codes]


def _normalised(cell: str) -> str:
    label = category(cell)
    return _SYNONYMS.get(label, label)
