"""A table's rows as the model's inputs, on disk if they are many."""

from collections.abc import Sequence

import numpy as np

from paramreg.data.spool import Spool
from paramreg.errors import DataError
from paramreg.tasks.tabular.features import Features
from paramreg.tasks.tabular.scan import Piece, Scan
from paramreg.tasks.tabular.target import Target, checked

_ID = np.dtype(np.int32)


class Samples:
    """A data set of fixed-size records, with the items of their bags stored separately.

    Numbers are standardised and bucketed when they are read, because a warm start may still change
    the statistics.
    """

    def __init__(
        self, scan: Scan, features: Features, target: Target, label: str | None, weight: str | None
    ) -> None:
        """``label`` and ``weight`` are the names of those columns, or None if there are none."""
        self._features, self._target, self._label = features, target, label
        self._records, self._items = Spool(), Spool()
        self._record = np.dtype(
            [
                ("numbers", np.float64, (len(features.numeric),)),
                ("category_ids", _ID, (len(features.categorical),)),
                ("bag_sizes", _ID, (len(features.bags),)),
                ("first_item", np.int64),
                ("label", np.float64),
                ("weight", np.float32),
            ]
        )
        total, path = 0.0, None
        for piece in scan:
            records = self._inputs(piece, is_first=piece.table.path != path)
            records["label"] = 0 if label is None else target.read(piece, label)
            records["weight"] = 1 if weight is None else _weights(piece, weight)
            self._records.append(records.tobytes())
            total, path = total + records["weight"].sum(), piece.table.path
        if not total:
            raise DataError(f"{path}, column {weight!r}: every weight is 0.", key="task.weight")

    def _inputs(self, piece: Piece, is_first: bool) -> np.ndarray:
        records = np.zeros(len(piece), self._record)
        for position, name in enumerate(self._features.numeric):
            records["numbers"][:, position] = piece.numbers[name]
        records["category_ids"] = self._features.category_ids(piece, is_first)
        if bags := self._features.bag_ids(piece, is_first):
            records["bag_sizes"] = np.reshape(list(map(len, bags)), (len(piece), -1))
            start, _ = self._items.append(np.concatenate(bags).astype(_ID).tobytes())
            sizes = records["bag_sizes"].sum(1)
            records["first_item"] = start + _ID.itemsize * (sizes.cumsum() - sizes)
        return records

    def __len__(self) -> int:
        return self._records.size // self._record.itemsize

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, np.ndarray]]:
        size = self._record.itemsize
        records = np.frombuffer(self._records.read((i * size, size) for i in indices), self._record)
        arrays: dict[str, Sequence | np.ndarray] = {
            "numbers": self._features.standardised(records["numbers"]),
            "ids": self._features.ids(records["numbers"], records["category_ids"]),
            "weights": records["weight"],
        }
        if self._label is not None:
            arrays["labels"] = self._target.labels(records["label"])
        if self._features.bags:
            sizes = records["bag_sizes"].sum(1)
            spans = zip(
                records["first_item"].tolist(), (sizes * _ID.itemsize).tolist(), strict=True
            )
            items = np.frombuffer(self._items.read(spans), _ID).astype(np.int64)
            arrays |= {"items": np.split(items, sizes.cumsum()[:-1]), "sizes": records["bag_sizes"]}
        return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def _weights(piece: Piece, name: str) -> np.ndarray:
    values = piece.numbers[name]
    is_valid = (values >= 0) & (values < 1e30)
    return checked(piece, name, is_valid, "is not a weight. Give a non-negative number.")
