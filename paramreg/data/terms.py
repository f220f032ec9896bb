"""Hash the words and word bigrams of texts, and weight them by TF-IDF.

Exports include this module's source, so it imports nothing from paramreg.
"""

import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Saved models depend on how words are split and hashed, so neither may change.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese, each character is a word
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[{_UNSPACED}]")
HASH_BITS = 22
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LEAD_WORDS = 10


class Terms(NamedTuple):
    """An entry for each distinct hash of each text, sorted by text."""

    texts: np.ndarray
    hashes: np.ndarray
    counts: np.ndarray
    positions: np.ndarray


def hash_terms(texts: Sequence[str]) -> Terms:
    words = [_WORD.findall(text.casefold()) for text in texts]
    lengths = np.array([len(row) for row in words], np.int64)
    owners = np.repeat(np.arange(len(texts)), lengths)
    positions = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
    singles = np.array([zlib.crc32(word.encode()) for row in words for word in row], np.uint64)
    firsts = np.flatnonzero(owners[:-1] == owners[1:])
    pairs = (singles[firsts] + 1) * _MULTIPLIER + singles[firsts + 1]
    hashes = (np.concatenate([singles, pairs]) * _MULTIPLIER >> 64 - HASH_BITS).astype(np.int64)
    starts = np.concatenate([np.arange(len(owners)), firsts])
    keys, first_uses, counts = np.unique(
        owners[starts] << HASH_BITS | hashes, return_index=True, return_counts=True
    )
    return Terms(keys >> HASH_BITS, keys % 2**HASH_BITS, counts, positions[starts[first_uses]])


def tf_idf(
    texts: Sequence[str], hashes: np.ndarray, idf: np.ndarray, lead: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (indices, offsets, weights) of ``embedding_bag``, given sorted ``hashes``."""
    terms = hash_terms(texts)
    indices = np.searchsorted(hashes, terms.hashes)
    kept = indices < len(hashes)
    kept[kept] = hashes[indices[kept]] == terms.hashes[kept]
    indices, owners = indices[kept], terms.texts[kept]
    weights = (1 + np.log(terms.counts[kept])) * idf[indices]
    weights *= 1 + lead * np.exp(terms.positions[kept] / -_LEAD_WORDS)
    weights /= np.sqrt(np.bincount(owners, weights * weights))[owners]
    offsets = np.searchsorted(owners, np.arange(len(texts)))
    return indices, offsets, weights.astype(np.float32)
