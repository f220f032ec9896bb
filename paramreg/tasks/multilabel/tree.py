"""The shape of a balanced label tree, and ways to move in it."""

import itertools
import statistics
from typing import Self

import attrs
import torch
from torch import Tensor

NO_NODE = -1  # pads the rows of a matrix of nodes


@attrs.frozen
class Tree:
    """``sizes[level]`` nodes on each level, from the root on level 0 down to the labels.

    A node's children are consecutive, and their number differs by one at most within a level.
    So the sizes say everything, and only the order of the labels depends on the data.
    """

    sizes: tuple[int, ...]

    @classmethod
    def over(cls, labels: int, levels: int) -> Self:
        """The tree that branches as evenly as it can."""
        return cls(tuple(round(labels ** (level / levels)) for level in range(levels + 1)))

    @property
    def levels(self) -> int:
        return len(self.sizes) - 1

    def first_child(self, nodes: Tensor, level: int) -> Tensor:
        return nodes * self.sizes[level + 1] // self.sizes[level]

    def children(self, nodes: Tensor, level: int) -> Tensor:
        """The children of each node on ``level``, padded, along a new last dimension."""
        most = -(-self.sizes[level + 1] // self.sizes[level])
        places = torch.arange(most, device=nodes.device)
        children = self.first_child(nodes, level)[..., None] + places
        ends = self.first_child(nodes + 1, level)[..., None]
        return children.where((children < ends) & (nodes != NO_NODE)[..., None], NO_NODE)

    def ancestors(self, nodes: Tensor, level: int, above: int) -> Tensor:
        """For nodes on ``level``, the nodes on the level ``above``. Padding stays padding."""
        for upper, lower in reversed(list(itertools.pairwise(self.sizes[above : level + 1]))):
            nodes = ((nodes + 1) * upper - 1) // lower
        return nodes

    def counterparts(self, level: int, source: "Tree", leaves: Tensor) -> Tensor:
        """For each node of ``level``, the node of ``source`` that has most of its labels, or -1.

        ``leaves`` has the source's leaf for each of our labels, or -1.
        """
        if level > source.levels or (level == self.levels) != (level == source.levels):
            return torch.full((self.sizes[level],), NO_NODE)
        theirs = source.ancestors(leaves, source.levels, level).tolist()
        spans = itertools.pairwise(self.first_labels(level))
        known = ([node for node in theirs[start:end] if node != NO_NODE] for start, end in spans)
        return torch.tensor([statistics.mode(nodes or [NO_NODE]) for nodes in known])

    def first_labels(self, level: int) -> list[int]:
        """Where the labels under each node of ``level`` start, and where the last ones end."""
        nodes = torch.arange(self.sizes[level] + 1, device="cpu")
        for upper in range(level, self.levels):
            nodes = self.first_child(nodes, upper)
        return nodes.tolist()
