import itertools
import random

import pytest
import torch

from paramreg.registry import index_map
from paramreg.registry.index_map import IndexMap, ShapeMismatch
from paramreg.weights.tensor_files import LazyTensor


@pytest.mark.parametrize("seed", range(12))
def test_copying_agrees_with_a_loop_over_the_elements(seed, monkeypatch):
    monkeypatch.setattr(index_map, "_ELEMENTS_AT_ONCE", 3)
    draw = random.Random(seed)
    old = torch.rand([draw.randint(1, 3) for _ in range(seed % 4)])
    new = torch.full([size + draw.randint(0, 2) for size in old.shape], -1.0)
    sources = [
        draw.choice([None, [draw.randrange(-1, size) for _ in range(length)]])
        for size, length in zip(old.shape, new.shape, strict=True)
    ]
    expected = new.clone()
    for place in itertools.product(*map(range, new.shape)):
        origin = tuple(i if own is None else own[i] for i, own in zip(place, sources, strict=True))
        if all(0 <= i < size for i, size in zip(origin, old.shape, strict=True)):
            expected[place] = old[origin]
    mapping = IndexMap.between(old.shape, new.shape, tuple(s and torch.tensor(s) for s in sources))
    for source in (old, LazyTensor(tuple(old.shape), lambda: old, old.__getitem__)):
        mapping.copy(source, copied := new.clone())
        assert torch.equal(copied, expected)
    mapping.over(range(new.ndim)).copy(old.flatten(), flat := new.flatten())
    assert torch.equal(flat, expected.flatten())


def test_of_several_copies_of_a_row_only_the_first_is_the_old_one():
    mapping = IndexMap.between([3], [5], torch.tensor([2, 0, -1, 2, 0]))
    assert mapping.without_copies().indices(0).tolist() == [2, 0, -1, -1, -1]


@pytest.mark.parametrize(
    ("shape", "rows", "message"),
    [
        ((2, 3), [0, 1], "grow: true"),
        ((2, 1), None, "shrunk"),
        ((2, 2), [0, 2], "matching_rows"),
        ((3, 2), [0, 1], "matching_rows"),
        ((4,), None, "dimensions"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shape, rows, message):
    with pytest.raises(ShapeMismatch, match=message):
        IndexMap.between((2, 2), shape, rows and torch.tensor(rows), grow=False)
