"""Parses tables once into a temporary file, so that they can be reread in pieces."""

import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from paramreg.data.cells import DecimalMarks, category
from paramreg.data.columns import ITEM_SEPARATOR, Column, Table
from paramreg.data.numbers import DecimalMark
from paramreg.data.spool import Spool
from paramreg.data.tables import read_pieces


@attrs.frozen(eq=False)
class Bag:
    """A column of sets: row ``i`` holds ``items[codes[i]]``."""

    items: list[list[str]]
    codes: np.ndarray


@attrs.frozen(eq=False)
class Piece:
    """Consecutive rows of a file, as raw text and parsed into numbers, categories and bags."""

    table: Table
    numbers: dict[str, np.ndarray]
    categories: dict[str, Column]
    bags: dict[str, Bag]

    def __len__(self) -> int:
        return len(self.table.lines)


@attrs.define(kw_only=True, eq=False)
class Scan:
    """The rows of several files. ``others`` lists the columns that are needed only as raw text."""

    numeric: Sequence[str]
    categorical: Sequence[str]
    bags: Mapping[str, str]
    others: Sequence[str]
    match_case: bool
    rows: int = attrs.field(init=False, default=0)
    _spool: Spool = attrs.field(init=False, factory=Spool)
    _files: list[tuple[dict[str, DecimalMark], list[tuple[int, int]]]] = attrs.field(
        init=False, factory=list
    )

    def add(self, path: Path, decimal: DecimalMark | None, warn_of_gaps: bool) -> None:
        names = list(dict.fromkeys([*self.numeric, *self.categorical, *self.bags, *self.others]))
        marks, spans = DecimalMarks(self.numeric, decimal), []
        for table in read_pieces(path, names, warn_of_gaps=warn_of_gaps):
            spans.append(self._spool.append(pickle.dumps((table, marks.read(table)))))
            self.rows += len(table.lines)
        self._files.append((marks.settle(), spans))

    def __iter__(self) -> Iterator[Piece]:
        for marks, spans in self._files:
            for span in spans:
                table, readings = pickle.loads(self._spool.read([span]))  # written just above
                columns = table.columns
                numbers = {n: readings[n][mark][columns[n].codes] for n, mark in marks.items()}
                categories = {
                    n: self._as_categories(columns[n], numbers.get(n)) for n in self.categorical
                }
                bags = {n: self._bag(columns[n], separator) for n, separator in self.bags.items()}
                yield Piece(table, numbers, categories, bags)

    def tables(self) -> Iterator[Table]:
        """Yield the raw text of each piece, which is faster than iterating over the pieces."""
        spans = (span for _, spans in self._files for span in spans)
        return (pickle.loads(self._spool.read([span]))[0] for span in spans)

    def _as_categories(self, column: Column, numbers: np.ndarray | None) -> Column:
        """Normalise a column's cells into categories. If it is numeric too, compare by value."""
        if numbers is None:
            cells = [category(cell, match_case=self.match_case) for cell in column.cells]
            return Column(column.name, cells, column.codes)
        distinct, codes = np.unique(numbers, return_inverse=True)
        return Column(column.name, [repr(value + 0.0) for value in distinct.tolist()], codes)

    def _bag(self, column: Column, separator: str) -> Bag:
        """Split each cell into its items. An empty cell has one item, the missing value."""
        parts = [cell.replace(ITEM_SEPARATOR, separator).split(separator) for cell in column.cells]
        normalised = {
            item: category(item, match_case=self.match_case) for item in set().union(*parts)
        }
        return Bag(
            [sorted(set(map(normalised.__getitem__, p)) - {""}) or [""] for p in parts],
            column.codes,
        )


def count_cells(column: Column) -> Counter[str]:
    """Count the rows that have each value."""
    counts: Counter[str] = Counter()
    for cell, count in zip(column.cells, np.bincount(column.codes).tolist(), strict=True):
        counts[cell] += count
    return counts


def count_items(bag: Bag) -> Counter[str]:
    """Count the rows that have each item."""
    counts: Counter[str] = Counter()
    for items, count in zip(bag.items, np.bincount(bag.codes).tolist(), strict=True):
        counts.update(dict.fromkeys(items, count))
    return counts
