"""A table's columns as model inputs: scaled numbers, and rows of embedding tables."""

import functools
import itertools
import math
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from paramreg.data.columns import ITEM_SEPARATOR
from paramreg.data.samplers import shuffled
from paramreg.tasks.tabular.scan import Piece, Scan, count_cells, count_items

_LARGEST = 1e100  # whose square is still finite
_MOST_DEVIATIONS = 10
_ENOUGH_ROWS_TO_JUDGE = 20
_ROWS_FOR_QUANTILES, _CELLS_FOR_QUANTILES = 2**16, 2**22


@attrs.define
class Moments:
    """The mean and deviation of numbers that come in parts (Chan et al., 1979). NaN is missing."""

    count: int = 0
    mean: float = 0.0
    _squares: float = 0.0

    def add(self, values: np.ndarray) -> None:
        values = values[~np.isnan(values)].clip(-_LARGEST, _LARGEST)
        if len(values):
            shift, share = (
                float(values.mean()) - self.mean,
                len(values) / (self.count + len(values)),
            )
            self._squares += float(values.var()) * len(values) + shift**2 * self.count * share
            self.mean += shift * share
            self.count += len(values)

    @property
    def deviation(self) -> float:
        return math.sqrt(self._squares / max(1, self.count)) or 1.0


@attrs.frozen
class Numeric:
    """How a column of numbers is standardised, and cut into buckets of about equal count."""

    mean: float
    deviation: float
    edges: list[float]

    @classmethod
    def learn(cls, moments: Moments, sample: np.ndarray, buckets: int) -> Self:
        present = sample[~np.isnan(sample)].clip(-_LARGEST, _LARGEST)
        shares = np.arange(1, buckets) / buckets
        edges = np.quantile(present, shares, method="lower") if len(present) else []
        return cls(moments.mean, moments.deviation, np.unique(edges).tolist())

    def buckets(self, values: np.ndarray) -> np.ndarray:
        """The bucket of each value, with 0 for a missing one."""
        return np.where(np.isnan(values), 0, 1 + np.searchsorted(self.edges, values))


@attrs.define(slots=False)
class Features:
    """What was learnt about each column. Their ids lie end to end in one table.

    A categorical column or a bag lists the values that have a row of their own. The rest share its
    first row. Rare training values go there too, so that it has been trained when an unseen one
    comes.

    Attributes:
        keys: What stands for each row in the hash of a cross, if not its own number. A warm start
            sets them, so that combinations keep their weights.
        folds_digits: The categories are from release 0.1.0, which took 2² for 22.
    """

    numeric: dict[str, Numeric]
    categorical: dict[str, list[str]]
    bags: dict[str, list[str]]
    keys: np.ndarray | None = attrs.field(default=None, eq=False)
    folds_digits: bool = False

    @classmethod
    def learn(cls, scan: Scan, numeric: Sequence[str], buckets: int, min_count: int) -> Self:
        moments = {name: Moments() for name in numeric}
        samples: dict[str, list[np.ndarray]] = {name: [] for name in numeric}
        counts = {name: Counter[str]() for name in (*scan.categorical, *scan.bags)}
        most, done = min(_ROWS_FOR_QUANTILES, _CELLS_FOR_QUANTILES // max(1, len(numeric))), 0
        for piece in scan:
            sampled = shuffled(done + np.arange(len(piece)), scan.rows, (0,)) < most
            done += len(piece)
            for name in numeric:
                moments[name].add(piece.numbers[name])
                samples[name].append(piece.numbers[name][sampled])
            for name, column in piece.categories.items():
                counts[name].update(count_cells(column))
            for name, bag in piece.bags.items():
                counts[name].update(count_items(bag))
        kept = {name: _common(name, counts[name], min_count, name in scan.bags) for name in counts}
        # A column that is both gets its ids from its categories, and so needs no buckets.
        return cls(
            {
                n: Numeric.learn(
                    moments[n], np.concatenate(samples[n]), 1 if n in kept else buckets
                )
                for n in numeric
            },
            {name: kept[name] for name in scan.categorical},
            {name: kept[name] for name in scan.bags},
        )

    @property
    def vocabularies(self) -> dict[str, list[str]]:
        return self.categorical | self.bags

    @functools.cached_property
    def spans(self) -> dict[str, range]:
        """The table rows of each column. Bags come last."""
        sizes = {name: len(column.edges) + 2 for name, column in self.numeric.items()}
        sizes |= {name: len(values) + 1 for name, values in self.vocabularies.items()}
        bounds = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
        return {name: range(*pair) for name, pair in zip(sizes, bounds, strict=True)}

    @property
    def rows(self) -> int:
        return sum(map(len, self.spans.values()))

    @property
    def single_columns(self) -> list[str]:
        """The columns with one id a row, in the order of those ids."""
        return [name for name in self.spans if name not in self.bags]

    @functools.cached_property
    def _places(self) -> dict[str, dict[str, int]]:
        return {name: dict(zip(v, itertools.count(1))) for name, v in self.vocabularies.items()}

    def _look_up(self, name: str, cells: Sequence[str]) -> np.ndarray:
        if self.folds_digits:
            cells = [unicodedata.normalize("NFKC", cell) for cell in cells]
        return np.array([self._places[name].get(cell, 0) for cell in cells], np.int64)

    def category_ids(self, piece: Piece, is_first: bool) -> np.ndarray:
        """The table row of each categorical cell, as (rows, columns)."""
        ids = np.empty((len(piece), len(self.categorical)), np.int64)
        for place, name in enumerate(self.categorical):
            column = piece.categories[name]
            own = self._look_up(name, column.cells)[column.codes]
            if is_first:
                self._warn_if_unknown(piece, name, own, column.cells[0])
            ids[:, place] = self.spans[name].start + own
        return ids

    def ids(self, numbers: np.ndarray, category_ids: np.ndarray) -> np.ndarray:
        """The table row of each cell of the single columns, as (rows, columns)."""
        by_name = dict(zip(self.categorical, category_ids.T, strict=True))
        for (name, column), values in zip(self.numeric.items(), numbers.T, strict=True):
            if name not in by_name:
                by_name[name] = self.spans[name].start + column.buckets(values)
        columns = [by_name[name] for name in self.single_columns]
        return np.array(columns, np.int64).reshape(len(columns), len(numbers)).T

    def bag_ids(self, piece: Piece, is_first: bool) -> list[np.ndarray]:
        """The table rows of each bag's items: the first row's bags, then the second's."""
        columns = []
        for name, bag in piece.bags.items():
            own = self._look_up(name, [item for items in bag.items for item in items])
            if is_first:
                self._warn_if_unknown(piece, name, own, bag.items[0][0])
            distinct = np.split(self.spans[name].start + own, np.cumsum(list(map(len, bag.items))))
            columns.append(map(distinct.__getitem__, bag.codes.tolist()))
        return list(itertools.chain.from_iterable(zip(*columns, strict=True)))

    def _warn_if_unknown(self, piece: Piece, name: str, ids: np.ndarray, example: str) -> None:
        values = self.vocabularies[name]
        if values and len(piece) >= _ENOUGH_ROWS_TO_JUDGE and not ids.any():
            warnings.warn(
                f"{piece.table.path}, column {name!r}: no value is known from training, which had "
                f"{values[-1]!r} where this file has {example!r}, for example.",
                stacklevel=2,
            )

    def standardised(self, numbers: np.ndarray) -> np.ndarray:
        """Scale a matrix with a column for each numeric column, to float32."""
        means = np.array([column.mean for column in self.numeric.values()])
        deviations = np.array([column.deviation for column in self.numeric.values()])
        scaled = np.nan_to_num((numbers.clip(-_LARGEST, _LARGEST) - means) / deviations)
        return scaled.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).astype(np.float32)

    def with_crosses(
        self, ids: np.ndarray, crosses: Sequence[Sequence[str]], rows: int
    ) -> np.ndarray:
        """Add a column of ids for each cross. They name ``rows`` more rows at the table's end."""
        keys = ids if self.keys is None else self.keys[ids]
        by_name = dict(zip(self.single_columns, keys.T, strict=True))
        crossed = [
            self.rows + hash_cross(salt, [by_name[name] for name in cross], rows)
            for salt, cross in enumerate(crosses)
        ]
        return np.column_stack([ids, *crossed])


def _common(name: str, counts: Counter[str], min_count: int, is_bag: bool) -> list[str]:
    """The values that are frequent enough for a row of their own."""
    rare = [cell for cell, count in counts.items() if count < min_count]
    share = sum(map(counts.__getitem__, rare)) / counts.total()
    if share > 0.5 and counts.total() >= _ENOUGH_ROWS_TO_JUDGE:
        remedy = "If a cell lists several values, name the column under task.bags. Otherwise lower"
        warnings.warn(
            f"Column {name!r}: {share:.0%} of its {'items' if is_bag else 'cells'}, such as "
            f"{rare[0].replace(ITEM_SEPARATOR, ' ')[:40]!r}, occur in fewer than task.min_count, "
            f"{min_count} rows, so the model cannot tell them apart. "
            f"{'Check its separator, lower' if is_bag else remedy} min_count or leave it out.",
            stacklevel=2,
        )
    return sorted(cell for cell, count in counts.items() if count >= min_count)


def hash_cross(salt: int, columns: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """Map each combination of ids to one of ``rows``. Saved weights depend on this function."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for ids in itertools.chain([np.array([salt + 1])], columns):
        hashes = (hashes + ids.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return (hashes % np.uint64(rows)).astype(np.int64)
