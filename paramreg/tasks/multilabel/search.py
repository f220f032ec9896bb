"""Beam search over the label tree, and the loss with its choice of negative nodes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from paramreg.tasks.multilabel.heads import Heads
from paramreg.tasks.multilabel.tree import NO_NODE, Tree

_PRIME = 2**31 - 1


class Beam(NamedTuple):
    """Each text's best nodes on a level, best first, and their scores."""

    nodes: Tensor
    scores: Tensor


def _root(embeddings: Tensor) -> Beam:
    zeros = torch.zeros(embeddings.shape[0], 1, device=embeddings.device)
    return Beam(zeros.long(), zeros)


def _descend(heads: Heads, embeddings: Tensor, beam: Beam, level: int, keep: int) -> Beam:
    """Score the children of the beam's nodes, which are on ``level``, and keep the best.

    Ancestors' scores are not added in, because each head is trained against the mistakes of the
    beam.
    """
    children = heads.tree.children(beam.nodes, level - 1)
    nodes = children.flatten(1)
    if level <= heads.depth:
        scores = heads.scores(embeddings, nodes, level)
    else:  # this level has no head yet, and a new head would copy its parents' scores
        scores = beam.scores[..., None].expand_as(children).flatten(1)
    scores, best = scores.where(nodes != NO_NODE, -math.inf).sort(descending=True, stable=True)
    return Beam(nodes.gather(1, best[:, :keep]), scores[:, :keep])


def beam_search(heads: Heads, embeddings: Tensor, width: int, count: int) -> Beam:
    """Return the ``count`` best labels, keeping ``width`` nodes on each higher level."""
    beam, last = _root(embeddings), heads.tree.levels
    for level in range(1, last + 1):
        beam = _descend(heads, embeddings, beam, level, count if level == last else width)
    return beam


def tree_loss(
    heads: Heads, embeddings: Tensor, labels: Tensor, salts: Tensor, width: int, negatives: int
) -> Tensor:
    """Return the squared hinge loss, summed over the candidates of every level with a head.

    The upper heads keep training, because the encoder's output keeps changing.
    """
    tree, beam, depth = heads.tree, _root(embeddings), heads.depth
    losses = []
    for level in range(1, depth + 1):
        positives = tree.ancestors(labels, tree.levels, level)
        nodes, is_positive = candidates(tree, level, positives, beam.nodes, salts, negatives)
        signs = 2 * is_positive - 1
        hinges = (1 - signs * heads.scores(embeddings, nodes, level)).relu() * (nodes != NO_NODE)
        losses.append(hinges.square().sum())
        if torch.is_grad_enabled():
            # The scores have no gradient. Add a term whose value is 0 and that has the right one.
            surrogate = heads.weighted_total(embeddings, nodes, -2 * signs * hinges, level)
            losses.append(surrogate - surrogate.detach())
        if level < depth:
            beam = _descend(heads, embeddings, beam, level, width)
    return torch.stack(losses).sum()


def candidates(
    tree: Tree, level: int, positives: Tensor, predicted: Tensor, salts: Tensor, negatives: int
) -> tuple[Tensor, Tensor]:
    """Return each text's padded training nodes on ``level``, and a mask of the positive ones.

    The nodes are all of the text's ``positives``, plus at most ``negatives`` other children of its
    true and ``predicted`` parents. Negatives are picked by a hash of the node and the text's salt,
    so the choice does not depend on the rest of the batch.
    """
    parents = torch.cat([tree.ancestors(positives, level, level - 1), predicted], 1)
    nodes = tree.children(_distinct(parents), level - 1).flatten(1)
    is_positive = is_among(nodes, positives)
    hashes = (nodes + salts[:, None]) % _PRIME
    for _ in range(2):
        hashes = (hashes * hashes + salts[:, None]) % _PRIME
    priority = hashes.where(~is_positive, _PRIME).where(nodes != NO_NODE, -1)
    quotas = torch.minimum(is_positive.sum(1) + negatives, (nodes != NO_NODE).sum(1))
    chosen = priority.topk(int(quotas.max())).indices
    kept = torch.arange(chosen.shape[1], device=nodes.device) < quotas[:, None]
    return nodes.gather(1, chosen).where(kept, NO_NODE), is_positive.gather(1, chosen)


def is_among(nodes: Tensor, others: Tensor) -> Tensor:
    """Return whether each node occurs in the same row of ``others``. Padding never does."""
    others = others.sort().values
    places = torch.searchsorted(others, nodes.contiguous()).clamp(max=others.shape[1] - 1)
    return (others.gather(1, places) == nodes) & (nodes != NO_NODE)


def _distinct(nodes: Tensor) -> Tensor:
    """Remove duplicates within each row, and trim the columns that hold only padding."""
    nodes = nodes.sort().values
    nodes = nodes.where(nodes != F.pad(nodes[:, :-1], (1, 0), value=NO_NODE), NO_NODE)
    return nodes.topk(int((nodes != NO_NODE).sum(1).max())).values
