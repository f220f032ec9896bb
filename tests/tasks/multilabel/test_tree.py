import collections
import json

import numpy as np
import pytest
import torch

import paramreg as pr
from paramreg.data.labelled_text import LabelledText
from paramreg.data.tokens import HashedWords, pad_rows
from paramreg.tasks.multilabel import heads as heads_module
from paramreg.tasks.multilabel.clustering import arrange_labels, cluster
from paramreg.tasks.multilabel.heads import Heads
from paramreg.tasks.multilabel.search import beam_search, candidates, tree_loss
from paramreg.tasks.multilabel.tree import Tree

TREE = Tree.over(100, 3)  # 1, 5, 22 and 100 nodes, so siblings are uneven
LABELS = [[0, 1, 57, 99], [], [30], list(range(0, 100, 3))]
SALTS = torch.tensor([11, 2**32 - 1, 0, 123_456_789])


def real(nodes):
    return [node for node in nodes.tolist() if node >= 0]


def children(nodes, level, tree=TREE):
    return real(tree.children(torch.tensor(list(nodes), dtype=torch.long), level).flatten())


def above(labels, level):
    """The nodes of a level that have one of the labels under them."""
    for lower in range(TREE.levels, level, -1):
        nodes = range(TREE.sizes[lower - 1])
        labels = [node for node in nodes if set(children([node], lower - 1)) & set(labels)]
    return set(labels)


@pytest.fixture(params=["one product", "a product a text"])
def heads(request, monkeypatch):
    if request.param == "a product a text":
        monkeypatch.setattr(heads_module, "_FEW_NODES", 0)
        monkeypatch.setattr(heads_module, "_GATHERED", 200)
    torch.manual_seed(0)
    heads = Heads(pr.ModelHelper(), TREE)
    heads.grow(3, width=6)
    for param in heads.model.parameters():
        param.detach().normal_()
    return heads


def dense_scores(heads, embeddings, level):
    table = heads.model.state_dict(keep_vars=True)[f"heads.{level}.weight"]
    return embeddings @ table[:, :-1].T + table[:, -1]


def plain_beam(scores, width):
    """The best nodes of each level, from the root down."""
    beams = [[0]]
    for level, row in enumerate(scores):
        beams.append(sorted(children(beams[-1], level), key=lambda n: -row[n].item())[:width])
    return beams


@pytest.mark.parametrize("labels", [1, 2, 3, 10, 563, 100_000])
@pytest.mark.parametrize("levels", [1, 2, 5])
def test_each_node_has_one_parent_and_siblings_are_balanced(labels, levels):
    tree = Tree.over(labels, levels)
    assert (tree.sizes[0], tree.sizes[-1]) == (1, labels)
    for level in range(levels):
        below = tree.children(torch.arange(tree.sizes[level]), level)
        assert real(below.flatten()) == list(range(tree.sizes[level + 1]))
        counts = (below >= 0).sum(1)
        assert counts.min() >= max(1, counts.max() - 1)
        owners = torch.arange(len(below))[:, None].where(below >= 0, -1)
        assert torch.equal(tree.ancestors(below, level + 1, level), owners)


def test_labels_with_similar_texts_become_siblings(tmp_path):
    rows = [{"text": f"about{n % 4} topic{n % 4} own{n}", "labels": [n]} for n in range(16)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = LabelledText.from_file(tmp_path / "a.jsonl")
    words = HashedWords.learn([[example.text for example in data]], most=512, min_count=1)
    topics = np.array(arrange_labels(data, words, levels=2), int).reshape(4, 4) % 4
    assert sorted(topics.tolist()) == [[topic] * 4 for topic in range(4)]


def tied_topics():
    """Four topics of four labels, with every distance the same as many others."""
    return np.hstack([0.43**0.5 * np.eye(4)[np.arange(16) % 4], 0.57**0.5 * np.eye(16)])


def test_rounding_errors_and_the_order_of_sums_do_not_change_the_tree():
    rng, vectors, tree = np.random.default_rng(0), tied_topics(), Tree.over(16, 2)
    for _ in range(30):
        nudged = vectors * (1 + rng.integers(-1, 2, vectors.shape) * 2.0**-52)
        assert np.array_equal(cluster(rng.permutation(nudged, 1), tree), cluster(vectors, tree))


def test_topics_are_found_in_any_order_of_the_labels():
    rng = np.random.default_rng(0)
    for _ in range(50):
        numbers = rng.permutation(16)
        leaves = numbers[cluster(tied_topics()[numbers], Tree.over(16, 2))]
        assert not np.ptp(leaves.reshape(4, 4) % 4, axis=1).any()


def test_nested_clusters_are_found_on_every_level():
    rng = np.random.default_rng(0)
    numbers = rng.permutation(27)
    vectors = np.hstack([3 * np.eye(3)[numbers // 9], np.eye(9)[numbers // 3]])
    leaves = numbers[cluster(vectors + rng.normal(0, 0.05, vectors.shape), Tree.over(27, 3))]
    for size in (9, 3):
        assert not np.ptp(leaves.reshape(-1, size) // size, axis=1).any()


def test_lopsided_and_identical_vectors_still_fill_the_tree():
    vectors = np.repeat(np.eye(2), [95, 5], axis=0)
    order = cluster(vectors, TREE)
    assert sorted(order) == list(range(100))
    assert len(above(np.flatnonzero(order >= 95).tolist(), 1)) == 1


@pytest.mark.parametrize("negatives", [1, 5, 1000])
def test_negatives_come_from_true_and_predicted_parents_and_no_positive_is_dropped(negatives):
    predicted = [[3, 0], [21], [7, 8], [2]]
    arguments = pad_rows(LABELS, -1), pad_rows(predicted, -1), SALTS
    nodes, true = candidates(TREE, 3, *arguments, negatives)
    for row, labels in enumerate(LABELS):
        pool = set(children(above(labels, 2) | set(predicted[row]), 2)) - set(labels)
        wrong = real(nodes[row][~true[row]])
        assert sorted(nodes[row][true[row]].tolist()) == labels
        assert set(wrong) <= pool
        assert len(wrong) == len(set(wrong)) == min(negatives, len(pool))
        alone, _ = candidates(TREE, 3, *(part[row, None] for part in arguments), negatives)
        assert set(real(alone[0])) == set(real(nodes[row]))


def test_negatives_are_spread_evenly_over_texts():
    salts = torch.from_numpy(np.random.default_rng(0).integers(2**32, size=2000))
    none, top = torch.full((2000, 1), -1), torch.zeros(2000, 1, dtype=torch.long)
    nodes, _ = candidates(Tree.over(20, 1), 1, none, top, salts, 5)
    counts = collections.Counter(nodes.flatten().tolist())
    assert all(420 < counts[node] < 580 for node in range(20))


@pytest.mark.parametrize("width", [1, 3, 100])
def test_beam_search_matches_a_plain_one(heads, width):
    embeddings = torch.randn(8, 6)
    found = beam_search(heads, embeddings, width, count=7)
    for row, embedding in enumerate(embeddings):
        scores = [dense_scores(heads, embedding, level).detach() for level in (1, 2, 3)]
        best = sorted(children(plain_beam(scores, width)[2], 2), key=lambda n: -scores[2][n])[:7]
        assert real(found.nodes[row]) == best
        torch.testing.assert_close(found.scores[row, : len(best)], scores[2][best])


def test_loss_and_gradients_match_a_dense_loop_and_touch_only_candidates(heads):
    embeddings, labels = torch.randn(3, 6, requires_grad=True), [[], [30], [57, 99]]
    expected = 0
    for embedding, own in zip(embeddings, labels, strict=True):
        scores = [dense_scores(heads, embedding, level) for level in (1, 2, 3)]
        for level, beam in enumerate(plain_beam(scores, 2)[:3]):
            for node in children(above(own, level) | set(beam), level):
                sign = 1 if node in above(own, level + 1) else -1
                expected = expected + (1 - sign * scores[level][node]).clamp(min=0) ** 2
    found = tree_loss(heads, embeddings, pad_rows(labels, -1), SALTS[:3], 2, 1000)
    torch.testing.assert_close(found, expected)
    inputs = [embeddings, *heads.model.parameters()]
    ours, theirs = (torch.autograd.grad(loss, inputs) for loss in (found, expected))
    torch.testing.assert_close([grad.to_dense() for grad in ours], list(theirs))
    beams = [plain_beam([dense_scores(heads, e, n) for n in (1, 2)], 2)[2] for e in embeddings]
    parents = above([30, 57, 99], 2).union(*beams)
    assert set(ours[-1].coalesce().indices()[0].tolist()) == set(children(parents, 2))


def test_a_new_head_starts_from_its_parents_master_rows():
    heads = Heads(pr.ModelHelper(seed=0), TREE)
    heads.grow(1, width=6)
    first = heads.model.registry["heads.1.weight"].param.detach().clone()
    heads.model.registry.cast(torch.bfloat16)
    heads.grow(2, width=6)
    second = heads.model.registry["heads.2.weight"]
    assert second.sparse
    for parent, row in enumerate(first):
        assert (second.param[children([parent], 1)] == row).all()
