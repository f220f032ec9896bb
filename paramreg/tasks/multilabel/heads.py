"""The classifier heads: one sparse table per tree level, with weights and a bias for each node."""

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paramreg.model import ModelHelper, brew
from paramreg.registry.init import External, Initializer, Normal
from paramreg.tasks.multilabel.tree import NO_NODE, Tree

_FEW_NODES = 4096  # up to this size, scoring every node is faster than gathering candidates
_GATHERED = 2**19  # elements gathered at a time, few enough to stay in the CPU cache


@attrs.frozen
class Heads:
    """A view of a model's tables ``heads.1``, ``heads.2`` and so on."""

    model: ModelHelper
    tree: Tree

    @property
    def depth(self) -> int:
        """The deepest level that has a head."""
        return len(list(getattr(self.model, "heads", nn.Module()).children()))

    def grow(self, depth: int, width: int) -> None:
        """Add heads down to ``depth``. Each row starts as a copy of its parent's."""
        device = next(self.model.parameters(), torch.empty(0)).device
        with self.model.grow():
            for level in range(self.depth + 1, depth + 1):
                first: Initializer = Normal(width**-0.5)
                if level > 1:
                    above = self.model.get_param_info(f"heads.{level - 1}.weight").full_value()
                    nodes = torch.arange(self.tree.sizes[level], device=device)
                    first = External(above[self.tree.ancestors(nodes, level, level - 1)])
                example = torch.zeros(1, 1, dtype=torch.long, device=device)
                self._sums(example, None, level, width, weight_init=first)

    @torch.no_grad()
    def scores(self, embeddings: Tensor, nodes: Tensor, level: int) -> Tensor:
        """Score ``nodes[i]`` against ``embeddings[i]`` in float32. Padding's score is arbitrary."""
        table = self.model.get_parameter(f"heads.{level}.weight")
        inputs, nodes = _with_ones(embeddings), nodes.clamp(min=0)
        with torch.autocast(nodes.device.type, enabled=False):
            if len(table) <= _FEW_NODES:
                return (inputs @ table.float().T).gather(1, nodes)
            if torch.compiler.is_exporting():  # a loop would fix the batch size
                return (inputs[:, None] @ F.embedding(nodes, table).float().mT)[:, 0]
            texts = max(1, _GATHERED // (nodes.shape[1] * table.shape[1]))
            parts = zip(nodes.split(texts), inputs[:, None].split(texts), strict=True)
            return torch.cat([x @ F.embedding(n, table).float().mT for n, x in parts])[:, 0]

    def weighted_total(
        self, embeddings: Tensor, nodes: Tensor, weights: Tensor, level: int
    ) -> Tensor:
        """Compute a differentiable ``(weights * scores).sum()`` without copying the rows."""
        # Padding has weight 0. Point it at a real node, so the optimizer updates no extra row.
        nodes = nodes.where(nodes != NO_NODE, nodes.amax(1, keepdim=True))
        sums = self._sums(nodes, weights, level, embeddings.shape[1])
        return (sums.float() * _with_ones(embeddings)).sum()

    def _sums(
        self,
        nodes: Tensor,
        weights: Tensor | None,
        level: int,
        width: int,
        weight_init: Initializer | None = None,
    ) -> Tensor:
        name, shape = f"heads.{level}", (self.tree.sizes[level], width + 1)
        return brew.embedding_bag(
            self.model,
            nodes,
            None,
            name,
            *shape,
            per_sample_weights=weights,
            weight_init=weight_init,
        )


def _with_ones(embeddings: Tensor) -> Tensor:
    return F.pad(embeddings.float(), (0, 1), value=1.0)
