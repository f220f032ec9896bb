"""Turn a batch of texts into tensors: bags of hashed words, or rows padded to the longest."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from paramreg.data.terms import HASH_BITS, hash_terms, tf_idf


class Bags(NamedTuple):
    """The arguments of ``embedding_bag``."""

    indices: Tensor
    offsets: Tensor
    weights: Tensor


def pad_rows(rows: Sequence[Sequence[int]], fill: int) -> Tensor:
    """Right-pad the rows into an int64 matrix, which has at least one column."""
    padded = np.full((len(rows), max([1, *map(len, rows)])), fill, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


@attrs.frozen(eq=False)
class HashedWords:
    """TF-IDF features of a text's words and word bigrams, in bounded memory.

    Terms are hashed to 22 bits. ``hashes`` is the sorted vocabulary, a term's index is its position
    there, and other terms are dropped. Each bag is normalized to unit length, from

        weight = (1 + log(count)) * idf * (1 + lead * exp(-position of first use / 10))
    """

    hashes: np.ndarray = attrs.field(repr=False)
    idf: np.ndarray = attrs.field(repr=False)

    @classmethod
    def learn(cls, batches: Iterable[Sequence[str]], most: int, min_count: int = 2) -> Self:
        """Keep up to ``most`` of the commonest hashes that occur in ``min_count`` texts or more."""
        counts, total = np.zeros(2**HASH_BITS, np.int64), 0
        for texts in batches:
            np.add.at(counts, hash_terms(texts).hashes, 1)
            total += len(texts)
        common = np.flatnonzero(counts >= min_count)
        hashes = np.sort(common[np.argsort(-counts[common], kind="stable")[:most]])
        return cls(hashes, 1 + np.log((1 + total) / (1 + counts[hashes])))

    def __call__(self, texts: Sequence[str], lead: float = 0.0) -> Bags:
        return Bags(*map(torch.from_numpy, tf_idf(texts, self.hashes, self.idf, lead)))
