"""A balanced label tree, and the index arithmetic for its parents and children."""

import itertools
import statistics
from typing import Self

import attrs
import torch
from torch import Tensor

NO_NODE = -1  # pads the rows of a matrix of nodes


@attrs.frozen
class Tree:
    """A tree with ``sizes[level]`` nodes per level. Level 0 is the root; the leaves are labels.

    A node's children are consecutive, and within a level their number differs by at most one. The
    sizes therefore determine the whole tree, and only the order of the labels depends on the data.
    """

    sizes: tuple[int, ...]

    @classmethod
    def over(cls, labels: int, levels: int) -> Self:
        """Return the tree over ``labels`` leaves whose branching factor is as even as possible."""
        return cls(tuple(round(labels ** (level / levels)) for level in range(levels + 1)))

    @property
    def levels(self) -> int:
        return len(self.sizes) - 1

    def first_child(self, nodes: Tensor, level: int) -> Tensor:
        return nodes * self.sizes[level + 1] // self.sizes[level]

    def children(self, nodes: Tensor, level: int) -> Tensor:
        """Return the children of nodes on ``level`` along a new last dimension, with padding."""
        max_children = -(-self.sizes[level + 1] // self.sizes[level])
        offsets = torch.arange(max_children, device=nodes.device)
        children = self.first_child(nodes, level)[..., None] + offsets
        ends = self.first_child(nodes + 1, level)[..., None]
        return children.where((children < ends) & (nodes != NO_NODE)[..., None], NO_NODE)

    def ancestors(self, nodes: Tensor, level: int, above: int) -> Tensor:
        """Map nodes on ``level`` to their ancestors on the level ``above``. Padding is kept."""
        for upper, lower in reversed(list(itertools.pairwise(self.sizes[above : level + 1]))):
            nodes = ((nodes + 1) * upper - 1) // lower
        return nodes

    def counterparts(self, level: int, source: "Tree", leaves: Tensor) -> Tensor:
        """Map each node on ``level`` to the ``source`` node that has most of its labels, or -1.

        ``leaves[i]`` is the leaf of ``source`` that has this tree's label ``i``, or -1.
        """
        if level > source.levels or (level == self.levels) != (level == source.levels):
            return torch.full((self.sizes[level],), NO_NODE)
        source_nodes = source.ancestors(leaves, source.levels, level).tolist()
        spans = itertools.pairwise(self.first_labels(level))
        known = (
            [node for node in source_nodes[start:end] if node != NO_NODE] for start, end in spans
        )
        return torch.tensor([statistics.mode(nodes or [NO_NODE]) for nodes in known])

    def first_labels(self, level: int) -> list[int]:
        """Return the index of each node's first label on ``level``, and then the label count."""
        nodes = torch.arange(self.sizes[level] + 1, device="cpu")
        for upper in range(level, self.levels):
            nodes = self.first_child(nodes, upper)
        return nodes.tolist()
