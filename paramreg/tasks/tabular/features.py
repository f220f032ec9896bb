"""Turns a table's columns into model inputs: standardised numbers and embedding ids."""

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

from paramreg.data.categories import standard_notation
from paramreg.data.columns import ITEM_SEPARATOR
from paramreg.data.samplers import shuffled
from paramreg.tasks.tabular.crosses import Cross
from paramreg.tasks.tabular.scan import Piece, Scan, count_cells, count_items

_LARGEST = 1e100  # whose square is still finite
_MAX_Z_SCORE = 10
_MIN_ROWS_TO_WARN = 20
_ROWS_FOR_QUANTILES, _CELLS_FOR_QUANTILES = 2**16, 2**22


@attrs.define
class Moments:
    """A running mean and standard deviation (Chan et al., 1979). NaNs are skipped."""

    count: int = 0
    mean: float = 0.0
    _squares: float = 0.0

    def add(self, values: np.ndarray) -> None:
        values = values[~np.isnan(values)].clip(-_LARGEST, _LARGEST)
        if len(values):
            shift, fraction = (
                float(values.mean()) - self.mean,
                len(values) / (self.count + len(values)),
            )
            self._squares += float(values.var()) * len(values) + shift**2 * self.count * fraction
            self.mean += shift * fraction
            self.count += len(values)

    @property
    def deviation(self) -> float:
        return math.sqrt(self._squares / max(1, self.count)) or 1.0


@attrs.frozen
class Numeric:
    """The mean, standard deviation and quantile bucket edges of a numeric column."""

    mean: float
    deviation: float
    edges: list[float]

    @classmethod
    def fit(cls, moments: Moments, sample: np.ndarray, buckets: int) -> Self:
        present = sample[~np.isnan(sample)].clip(-_LARGEST, _LARGEST)
        quantiles = np.arange(1, buckets) / buckets
        edges = np.quantile(present, quantiles, method="lower") if len(present) else []
        return cls(moments.mean, moments.deviation, np.unique(edges).tolist())

    def buckets(self, values: np.ndarray) -> np.ndarray:
        """Return the bucket of each value. Missing values get bucket 0."""
        return np.where(np.isnan(values), 0, 1 + np.searchsorted(self.edges, values))


@attrs.define(slots=False)
class Features:
    """What was fitted for each column. The ids of all columns index one table, column by column.

    A categorical column or a bag lists the values that have a row of their own. All other values
    share its first row. Rare training values use that row too, so it has been trained by the time
    an unseen value appears.

    Attributes:
        keys: The number that is hashed for each row in a cross, if that is not the row's index. A
            warm start sets them, so that combinations keep their weights when rows move.
        folds_digits: The categories come from the first release, which read "2²" as "22".
    """

    numeric: dict[str, Numeric]
    categorical: dict[str, list[str]]
    bags: dict[str, list[str]]
    keys: np.ndarray | None = attrs.field(default=None, eq=False)
    folds_digits: bool = False

    @classmethod
    def fit(cls, scan: Scan, numeric: Sequence[str], buckets: int, min_count: int) -> Self:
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
                n: Numeric.fit(moments[n], np.concatenate(samples[n]), 1 if n in kept else buckets)
                for n in numeric
            },
            {name: kept[name] for name in scan.categorical},
            {name: kept[name] for name in scan.bags},
        )

    def extending(self, earlier: "Features", *, buckets: bool, categories: bool) -> "Features":
        """Return a copy with the earlier ``buckets``, and with the earlier ``categories`` first."""
        numeric = dict(self.numeric)
        for name in numeric.keys() & earlier.numeric.keys() if buckets else ():
            if (name in self.categorical) == (name in earlier.categorical):
                numeric[name] = earlier.numeric[name]
        if not categories:
            return attrs.evolve(self, numeric=numeric)

        def joined(name: str, values: list[str]) -> list[str]:
            if earlier.folds_digits:
                values = [unicodedata.normalize("NFKC", value) for value in values]
            return list(dict.fromkeys([*earlier.vocabularies.get(name, ()), *values]))

        categorical, bags = (
            {name: joined(name, values) for name, values in columns.items()}
            for columns in (self.categorical, self.bags)
        )
        return Features(numeric, categorical, bags, folds_digits=earlier.folds_digits)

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
        """The columns that have one id for each sample, in the order of those ids."""
        return [name for name in self.spans if name not in self.bags]

    @functools.cached_property
    def _ids_by_value(self) -> dict[str, dict[str, int]]:
        # Earlier releases saved floats and timestamps in the notation of the training file.
        return {
            name: dict(zip(map(standard_notation, values), itertools.count(1)))
            | dict(zip(values, itertools.count(1)))
            for name, values in self.vocabularies.items()
        }

    def _look_up(self, name: str, cells: Sequence[str]) -> np.ndarray:
        if self.folds_digits:
            cells = [unicodedata.normalize("NFKC", cell) for cell in cells]
        return np.array([self._ids_by_value[name].get(cell, 0) for cell in cells], np.int64)

    def category_ids(self, piece: Piece, is_first: bool) -> np.ndarray:
        """Return the id of each categorical cell, with shape (samples, columns)."""
        ids = np.empty((len(piece), len(self.categorical)), np.int64)
        for position, name in enumerate(self.categorical):
            column = piece.categories[name]
            own = self._look_up(name, column.cells)[column.codes]
            if is_first:
                self._warn_if_unknown(piece, name, own, column.cells[0])
            ids[:, position] = self.spans[name].start + own
        return ids

    def ids(self, numbers: np.ndarray, category_ids: np.ndarray) -> np.ndarray:
        """Return the id of each cell of the single columns, with shape (samples, columns)."""
        by_name = dict(zip(self.categorical, category_ids.T, strict=True))
        for (name, column), values in zip(self.numeric.items(), numbers.T, strict=True):
            if name not in by_name:
                by_name[name] = self.spans[name].start + column.buckets(values)
        columns = [by_name[name] for name in self.single_columns]
        return np.array(columns, np.int64).reshape(len(columns), len(numbers)).T

    def bag_ids(self, piece: Piece, is_first: bool) -> list[np.ndarray]:
        """Return the ids of each bag's items: all bags of the first sample, then the next."""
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
        if values and len(piece) >= _MIN_ROWS_TO_WARN and not ids.any():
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
        return scaled.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)

    def with_crosses(self, ids: np.ndarray, crosses: Sequence[Cross], rows: int) -> np.ndarray:
        """Add a column of ids for each cross. Blocks of ``rows`` rows follow the other ids."""
        keys = ids if self.keys is None else self.keys[ids]
        by_name = dict(zip(self.single_columns, keys.T, strict=True))
        crossed = [
            self.rows + block * rows + hash_cross(salt, [by_name[name] for name in columns], rows)
            for columns, salt, block in crosses
        ]
        return np.column_stack([ids, *crossed])


def _common(name: str, counts: Counter[str], min_count: int, is_bag: bool) -> list[str]:
    """Return the values that are frequent enough to get a row of their own."""
    rare = [cell for cell, count in counts.items() if count < min_count]
    fraction = sum(map(counts.__getitem__, rare)) / counts.total()
    if fraction > 0.5 and counts.total() >= _MIN_ROWS_TO_WARN:
        remedy = "If a cell lists several values, name the column under task.bags. Otherwise lower"
        warnings.warn(
            f"Column {name!r}: {fraction:.0%} of its {'items' if is_bag else 'cells'}, such as "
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
