"""Order the labels so that those of similar texts share the nodes of the tree."""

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

_SKETCH = 128  # dimensions into which word features are folded
_GRID = 2**12  # steps to a unit: sums of squared distances stay exact up to 2**27 labels
_CANDIDATES = 16  # with a few, two centres often start in one topic and leave another without
_ROUNDS = 20


def arrange_labels(data: LabelledText | Joined, words: HashedWords, levels: int) -> list[str]:
    """Return the data's labels in the order of the tree's leaves, siblings most common first."""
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
    """The normalised sum of each label's texts, in a count sketch of their word features."""
    numbers = {label: number for number, label in enumerate(labels)}
    sums = np.zeros((len(labels), _SKETCH))
    for examples in data.batches(256):
        bags = words([example.text for example in examples])
        ids, offsets, weights = (part.numpy() for part in bags)
        texts = np.repeat(np.arange(len(examples)), np.diff(offsets, append=len(ids)))
        signed = np.where(ids // _SKETCH % 2, weights, -weights)
        flat = np.bincount(texts * _SKETCH + ids % _SKETCH, signed, len(examples) * _SKETCH)
        for example, sketch in zip(examples, flat.reshape(-1, _SKETCH), strict=True):
            sums[[numbers[label] for label in example.labels]] += sketch
    sums /= np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)
    return sums


def cluster(vectors: np.ndarray, tree: Tree) -> np.ndarray:
    """Return the vectors' numbers in leaf order. Siblings among the leaves keep their order.

    Labels that share their texts are equally far from many centres, and the last bit of a sum
    would decide between those. So points and centres are rounded to whole numbers, whose sums and
    products float64 holds exactly: every BLAS kernel and thread count gives the same tree. A
    library's k-means cannot be used, since it does not round its centres.
    """
    points, order = np.rint(vectors * _GRID), np.arange(len(vectors))
    for level in range(tree.levels - 1):
        bounds = np.array(tree.first_labels(level + 1))
        for start, end in itertools.pairwise(tree.first_labels(level)):
            room = np.diff(bounds[(start <= bounds) & (bounds <= end)])
            members = order[start:end]
            groups = _fill(-_k_means(points[members], len(room)), room)
            order[start:end] = members[np.argsort(groups, kind="stable")]
    return order


def _k_means(points: np.ndarray, count: int) -> np.ndarray:
    """The squared distance from each point to each of the ``count`` centres that k-means finds."""
    lengths = np.square(points).sum(1, keepdims=True)

    def distances_to(centres: np.ndarray) -> np.ndarray:
        return points @ (-2 * centres.T) + lengths + np.square(centres).sum(1)

    centres = points[_first_centres(distances_to, points, count)]
    for _ in range(_ROUNDS):
        distances = distances_to(centres)
        nearest = distances.argmin(1)
        moved = centres.copy()
        for group in np.unique(nearest):
            moved[group] = np.rint(points[nearest == group].mean(0))
        if np.array_equal(moved, centres):
            break
        centres = moved
    return distances


def _first_centres(
    distances_to: Callable[[np.ndarray], np.ndarray], points: np.ndarray, count: int
) -> list[int]:
    """Greedy k-means++: each centre is the best of several points, drawn by squared distance."""
    random = np.random.RandomState(0)  # its stream is the same in every version of numpy
    chosen = [random.randint(len(points))]
    gaps = distances_to(points[chosen])[:, 0]
    while len(chosen) < count:
        drawn = np.searchsorted(gaps.cumsum(), random.random_sample(_CANDIDATES) * gaps.sum())
        left = np.minimum(distances_to(points[drawn]), gaps[:, None])
        best = left.sum(0).argmin()
        chosen.append(drawn[best])
        gaps = left[:, best]
    return chosen


def _fill(nearness: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Give each vector the nearest group with room left. An overfull group keeps its nearest."""
    groups, room = np.full(len(nearness), -1), room.copy()
    while len(waiting := np.flatnonzero(groups < 0)):
        wishes = np.where(room > 0, nearness[waiting], -np.inf).argmax(1)
        for group in np.unique(wishes):
            keen = waiting[wishes == group]
            taken = keen[np.argsort(-nearness[keen, group], kind="stable")[: room[group]]]
            groups[taken] = group
            room[group] -= len(taken)
    return groups
