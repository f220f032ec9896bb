"""Turn a batch of texts into tensors: bags of hashed words, or rows padded to the longest."""

import re
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import attrs
import numpy as np
import torch
from torch import Tensor

# Saved models depend on how words are split and hashed, so neither may change.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese, each character is a word
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[{_UNSPACED}]")
_BITS = 22
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LEAD_WORDS = 10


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
        counts, total = np.zeros(2**_BITS, np.int64), 0
        for texts in batches:
            np.add.at(counts, _terms(texts).hashes, 1)
            total += len(texts)
        common = np.flatnonzero(counts >= min_count)
        hashes = np.sort(common[np.argsort(-counts[common], kind="stable")[:most]])
        return cls(hashes, 1 + np.log((1 + total) / (1 + counts[hashes])))

    def __call__(self, texts: Sequence[str], lead: float = 0.0) -> Bags:
        terms = _terms(texts)
        indices = np.searchsorted(self.hashes, terms.hashes)
        kept = indices < len(self.hashes)
        kept[kept] = self.hashes[indices[kept]] == terms.hashes[kept]
        indices, owners = indices[kept], terms.texts[kept]
        weights = (1 + np.log(terms.counts[kept])) * self.idf[indices]
        weights *= 1 + lead * np.exp(terms.positions[kept] / -_LEAD_WORDS)
        weights /= np.sqrt(np.bincount(owners, weights * weights))[owners]
        offsets = np.searchsorted(owners, np.arange(len(texts)))
        return Bags(*map(torch.from_numpy, (indices, offsets, weights.astype(np.float32))))


class _Terms(NamedTuple):
    """An entry for each distinct hash of each text, sorted by text."""

    texts: np.ndarray
    hashes: np.ndarray
    counts: np.ndarray
    positions: np.ndarray


def _terms(texts: Sequence[str]) -> _Terms:
    words = [_WORD.findall(text.casefold()) for text in texts]
    lengths = np.array([len(row) for row in words], np.int64)
    owners = np.repeat(np.arange(len(texts)), lengths)
    positions = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
    singles = np.array([zlib.crc32(word.encode()) for row in words for word in row], np.uint64)
    firsts = np.flatnonzero(owners[:-1] == owners[1:])
    pairs = (singles[firsts] + 1) * _MULTIPLIER + singles[firsts + 1]
    hashes = (np.concatenate([singles, pairs]) * _MULTIPLIER >> 64 - _BITS).astype(np.int64)
    starts = np.concatenate([np.arange(len(owners)), firsts])
    keys, first_uses, counts = np.unique(
        owners[starts] << _BITS | hashes, return_index=True, return_counts=True
    )
    return _Terms(keys >> _BITS, keys % 2**_BITS, counts, positions[starts[first_uses]])
