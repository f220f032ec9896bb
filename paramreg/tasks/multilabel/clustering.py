"""Cluster the labels, so that labels of similar texts are close together in the tree."""

import collections
import itertools
import warnings
from collections.abc import Callable

import numpy as np

from paramreg.data.joined import Joined
from paramreg.data.labelled_text import LabelledText
from paramreg.data.tokens import HashedWords
from paramreg.errors import DataError
from paramreg.tasks.multilabel.tree import Tree

_SKETCH_SIZE = 128  # word features are hashed into this many dimensions
_GRID = 2**12  # fixed-point scale; sums of squared distances stay exact up to 2**27 labels
_CANDIDATES = 16  # for k-means++; with fewer, two centres often start in the same cluster
_MAX_ITERATIONS = 20


def arrange_labels(data: LabelledText | Joined, words: HashedWords, levels: int) -> list[str]:
    """Return the data's labels in leaf order. Among siblings, frequent labels come first."""
    counts = collections.Counter(label for example in data for label in example.labels)
    if not counts:
        raise DataError(
            "No row of data.train has a label, so there is nothing to learn.", key="data.train"
        )
    labels = sorted(counts, key=lambda label: (-counts[label], label))
    _warn_of_other_cases(labels)
    if levels == 1:
        return labels
    order = cluster(label_vectors(data, words, labels), Tree.over(len(labels), levels))
    return [labels[number] for number in order]


def _warn_of_other_cases(labels: list[str]) -> None:
    spellings: dict[str, str] = {}
    for label in labels:
        if (first := spellings.setdefault(label.casefold(), label)) != label:
            warnings.warn(
                f"data.train has both {first!r} and {label!r}. Labels that differ in letter case "
                "are learnt as different labels.",
                stacklevel=2,
            )
            return


def label_vectors(data: LabelledText | Joined, words: HashedWords, labels: list[str]) -> np.ndarray:
    """Return a unit vector per label: the sum of its texts' word features, in a count sketch."""
    numbers = {label: number for number, label in enumerate(labels)}
    sums = np.zeros((len(labels), _SKETCH_SIZE))
    for examples in data.batches(256):
        bags = words([example.text for example in examples])
        ids, offsets, weights = (part.numpy() for part in bags)
        texts = np.repeat(np.arange(len(examples)), np.diff(offsets, append=len(ids)))
        signed = np.where(ids // _SKETCH_SIZE % 2, weights, -weights)
        flat = np.bincount(
            texts * _SKETCH_SIZE + ids % _SKETCH_SIZE, signed, len(examples) * _SKETCH_SIZE
        )
        for example, sketch in zip(examples, flat.reshape(-1, _SKETCH_SIZE), strict=True):
            sums[[numbers[label] for label in example.labels]] += sketch
    sums /= np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)
    return sums


def cluster(vectors: np.ndarray, tree: Tree) -> np.ndarray:
    """Return the vectors' indices in leaf order. Sibling leaves keep their relative order.

    Labels that share their texts are equally far from many centres, so floating-point rounding
    would break the ties. Points and centres are therefore rounded to integers, whose sums and
    products are exact in float64, and every BLAS kernel and thread count gives the same tree. A
    library's k-means cannot be used, because it does not round its centres.
    """
    points, order = np.rint(vectors * _GRID), np.arange(len(vectors))
    for level in range(tree.levels - 1):
        bounds = np.array(tree.first_labels(level + 1))
        for start, end in itertools.pairwise(tree.first_labels(level)):
            capacity = np.diff(bounds[(start <= bounds) & (bounds <= end)])
            members = order[start:end]
            groups = _assign_with_capacity(-_k_means(points[members], len(capacity)), capacity)
            order[start:end] = members[np.argsort(groups, kind="stable")]
    return order


def _k_means(points: np.ndarray, count: int) -> np.ndarray:
    """Run k-means with ``count`` centres, and return each point's squared distance to each."""
    lengths = np.square(points).sum(1, keepdims=True)

    def distances_to(centres: np.ndarray) -> np.ndarray:
        return points @ (-2 * centres.T) + lengths + np.square(centres).sum(1)

    centres = points[_initial_centres(distances_to, points, count)]
    for _ in range(_MAX_ITERATIONS):
        distances = distances_to(centres)
        nearest = distances.argmin(1)
        moved = centres.copy()
        for group in np.unique(nearest):
            moved[group] = np.rint(points[nearest == group].mean(0))
        if np.array_equal(moved, centres):
            break
        centres = moved
    return distances


def _initial_centres(
    distances_to: Callable[[np.ndarray], np.ndarray], points: np.ndarray, count: int
) -> list[int]:
    """Greedy k-means++: each centre is the best of several points, drawn by squared distance."""
    random = np.random.RandomState(0)  # stable across numpy versions
    chosen = [random.randint(len(points))]
    to_nearest = distances_to(points[chosen])[:, 0]
    while len(chosen) < count:
        drawn = np.searchsorted(
            to_nearest.cumsum(), random.random_sample(_CANDIDATES) * to_nearest.sum()
        )
        left = np.minimum(distances_to(points[drawn]), to_nearest[:, None])
        best = left.sum(0).argmin()
        chosen.append(drawn[best])
        to_nearest = left[:, best]
    return chosen


def _assign_with_capacity(similarity: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    """Assign each vector to the nearest group with room. A full group keeps the nearest vectors."""
    groups, capacity = np.full(len(similarity), -1), capacity.copy()
    while len(unassigned := np.flatnonzero(groups < 0)):
        preferred = np.where(capacity > 0, similarity[unassigned], -np.inf).argmax(1)
        for group in np.unique(preferred):
            applicants = unassigned[preferred == group]
            taken = applicants[
                np.argsort(-similarity[applicants, group], kind="stable")[: capacity[group]]
            ]
            groups[taken] = group
            capacity[group] -= len(taken)
    return groups
