"""The wide and deep model's forward function."""

import attrs
import torch
from torch import Tensor

from paramreg.model import ModelHelper, brew
from paramreg.registry.init import Constant, Normal

_ZERO, _SMALL = Constant(0.0), Normal(0.05)


@attrs.frozen(kw_only=True)
class WideAndDeep:
    """``linear`` adds a weight for each number, since buckets can fit a trend only in steps."""

    columns: int
    rows: int
    cross_rows: int
    embedding: int
    hidden: tuple[int, ...]
    dropout: float
    outputs: int
    linear: bool

    def __call__(
        self,
        model: ModelHelper,
        numbers: Tensor,
        ids: Tensor,
        bags: tuple[Tensor, Tensor] | None = None,
        encode: bool = False,
    ) -> Tensor:
        """Return (samples, outputs), or with ``encode`` the input of the deep part's head.

        ``ids`` has an id for each column, followed by one for each cross. ``bags`` has the items
        and offsets of each sample's bags.
        """
        if encode:
            return self._last_layer(model, numbers, ids, bags)
        table, parts = ("wide", self.rows + self.cross_rows, self.outputs), []
        if self.columns:
            parts.append(brew.embedding_bag(model, ids, None, *table, weight_init=_ZERO))
        if bags is not None:
            sums = brew.embedding_bag(model, bags[0], bags[1], *table, weight_init=_ZERO)
            parts.append(sums.view(ids.shape[0], -1, self.outputs).float().sum(1))
        if self.linear:
            parts.append(
                brew.fc(model, numbers, "linear", self.outputs, bias=False, weight_init=_ZERO)
            )
        x = self._last_layer(model, numbers, ids, bags)
        parts.append(brew.fc(model, x, "deep.head", self.outputs))
        return torch.stack([part.float() for part in parts]).sum(0)

    def _last_layer(
        self, model: ModelHelper, numbers: Tensor, ids: Tensor, bags: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        table, parts = ("deep.embedding", self.rows, self.embedding), [numbers]
        if self.columns:
            singles = ids[:, : self.columns]
            parts.append(brew.embedding(model, singles, *table, sparse=True, weight_init=_SMALL))
        if bags is not None:
            means = brew.embedding_bag(
                model, bags[0], bags[1], *table, mode="mean", weight_init=_SMALL
            )
            parts.append(means.view(ids.shape[0], -1))
        x = torch.cat([part.flatten(1) for part in parts], dim=1)
        for layer, width in enumerate(self.hidden):
            x = brew.fc(model, x, f"deep.hidden.{layer}", width).relu()
            x = brew.dropout(model, x, self.dropout)
        return x
