"""Embedding tables that are sharded by rows.

A lookup sends each index to the rank that owns its row. The owner sums its rows of each bag, and
sends the sums back. At the end of a step, the gradients of the sums go to the owners in the same
way, and are stored on the table's record as sparse gradients.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from paramreg import torch_private
from paramreg.errors import ConfigError
from paramreg.model.sparse_lookup import bag_sizes, checked_indices
from paramreg.registry import ParamInfo
from paramreg.registry.row_gradients import RowGradient
from paramreg.registry.tensors import local
from paramreg.shards import from_rows, rows_of

# How a step has used a table. A dense use gives it a dense gradient, as in one process.
UNUSED, SPARSE, DENSE = range(3)


class Bags(NamedTuple):
    """Bag ``bags[i]`` holds ``weights[i]`` times row ``rows[i]``. ``bags`` is sorted."""

    rows: Tensor
    bags: Tensor
    weights: Tensor
    num_bags: int

    @staticmethod
    def of_single(rows: Tensor) -> "Bags":
        """Return one bag for each row."""
        bags = torch.arange(len(rows), device=rows.device)
        return Bags(rows, bags, torch.ones_like(rows, dtype=torch.float32), len(rows))


class _Parts(NamedTuple):
    """What an owner receives: for each bag that has some of its rows, the part with those rows."""

    rows: Tensor  # indices into the owner's shard
    sizes: Tensor  # the number of rows in each part
    weights: Tensor
    sent: list[int]  # how many parts went to each rank
    received: list[int]  # how many came from each rank
    sent_bags: Tensor  # the bag of each part that was sent


def _all_to_all(values: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    result = values.new_empty(sum(received), *values.shape[1:])
    dist.all_to_all_single(result, values.contiguous(), received, sent, group=group)
    return result


class ShardedTable:
    """One rank's rows of a table, and its part in the lookups of all ranks.

    Attributes:
        request_lookup: Makes all ranks call ``serve_lookups``.
    """

    request_lookup: Callable[[], None]

    def __init__(self, info: ParamInfo, mesh: Any, device: torch.device) -> None:
        self.info, self._mesh, self._device = info, mesh, device
        self._length, self._width = info.shape
        own = rows_of(self._length, mesh)
        rows = torch.empty(own.stop - own.start, self._width, dtype=info.param.dtype, device=device)
        self.shard = torch.nn.Parameter(from_rows(rows, self._length, mesh), info.trainable)
        self._dtype = torch.promote_types(rows.dtype, torch.float32)
        self._no_bags = Bags.of_single(torch.zeros(0, dtype=torch.int64, device=device))
        self._asked, self._answers = self._no_bags, list[Tensor]()
        self._gradients: list[tuple[Bags, Tensor]] = []
        self.use = UNUSED

    def placeholder(self) -> Tensor:
        """Return what the model sees in place of the table while it runs."""
        data = local(self.shard).new_zeros(()).expand(self.shard.shape)
        placeholder = torch_private.as_subclass(_Placeholder, data, self.shard.requires_grad)
        placeholder.table = self
        return torch_private.pass_as_parameter(placeholder)

    def _send(self, bags: Bags, group: Any) -> _Parts:
        """Send each part to its owner, in every replica of the table that ``group`` spans."""
        owners_in_group = self._mesh.size(self._mesh.ndim - 1)
        copies = dist.get_world_size(group) // owners_in_group
        rows_each = max(1, rows_of(self._length, self._mesh, position=0).stop)
        owners, order = torch.sort(bags.rows // rows_each, stable=True)
        keys = owners * bags.num_bags + bags.bags[order]
        is_first = torch.diff(keys, prepend=keys.new_full((1,), -1)) != 0
        columns = (bags.rows[order] % rows_each, is_first, bags.weights[order])
        entries = torch.stack([column.double() for column in columns], dim=1).repeat(copies, 1)

        counts = [owners.bincount(minlength=owners_in_group)]
        counts.append(owners[is_first].bincount(minlength=owners_in_group))
        outgoing, each = (
            torch.stack(counts, dim=1).repeat(copies, 1),
            [1] * owners_in_group * copies,
        )
        entries_sent, sent = outgoing.T.tolist()
        entries_received, received = _all_to_all(outgoing, each, each, group).T.tolist()
        rows, firsts, weights = _all_to_all(entries, entries_sent, entries_received, group).T
        starts = firsts.nonzero()[:, 0]
        sizes = torch.diff(starts, append=starts.new_full((1,), len(rows)))
        sent_bags = bags.bags[order][is_first].repeat(copies)
        weights = weights.to(self._dtype).contiguous()
        return _Parts(rows.long(), sizes, weights, sent, received, sent_bags)

    def serve_lookups(self) -> None:
        """Answer the lookups of the other ranks, and get the answer to this rank's, if any."""
        bags, self._asked = self._asked, self._no_bags
        group = self._mesh.get_group(self._mesh.ndim - 1)
        parts = self._send(bags, group)
        rows, table = parts.rows, local(self.shard).detach()
        if table.dtype != self._dtype:  # a half table is summed in float32
            touched, rows = rows.unique(return_inverse=True)
            table = table[touched].to(self._dtype)
        sums = table.new_zeros(0, self._width)
        if len(rows):
            starts = parts.sizes.cumsum(0) - parts.sizes
            sums = F.embedding_bag(
                rows, table, starts, mode="sum", per_sample_weights=parts.weights
            )
        sums = _all_to_all(sums, parts.received, parts.sent, group)
        if bags is not self._no_bags:
            total = sums.new_zeros(bags.num_bags, self._width)
            self._answers.append(total.index_add_(0, parts.sent_bags, sums))

    def sum_bags(self, bags: Bags) -> Tensor:
        """Return the sum of each bag, in at least float32."""
        self._asked = bags
        self.request_lookup()
        return self._answers.pop()

    def add_gradient(self, bags: Bags, grad: Tensor, use: int) -> None:
        self._gradients.append((bags, grad.to(self._dtype, copy=True)))
        self.use = max(self.use, use)

    @torch.no_grad()
    def send_gradients(self, use: int) -> None:
        """Send the step's gradients to their owners. ``use`` is the maximum over all ranks."""
        own = [(self._no_bags, self._no_bags.weights.new_zeros(0, self._width, dtype=self._dtype))]
        own, self._gradients, self.use = own + self._gradients, [], UNUSED
        if use == UNUSED:
            return
        count, pieces = 0, []
        for bags, _ in own:
            pieces.append((bags.rows, bags.bags + count, bags.weights))
            count += bags.num_bags
        rows, numbers, weights = map(torch.cat, zip(*pieces, strict=True))
        parts = self._send(Bags(rows, numbers, weights, count), None)
        values = torch.cat([grad for _, grad in own])[parts.sent_bags] / dist.get_world_size()
        values = _all_to_all(values, parts.sent, parts.received, None)
        gradient = RowGradient(parts.rows, values, parts.sizes, parts.weights)
        if use == SPARSE:
            self.info.row_gradients.append(gradient)
            return
        dense = torch.zeros_like(local(self.shard), dtype=self._dtype)
        dense.index_add_(0, parts.rows, values[gradient.bags()] * parts.weights[:, None])
        self.shard.grad = from_rows(dense.to(self.shard.grad_dtype), self._length, self._mesh)

    def look_up(self, bags: Bags, use: int = SPARSE, padding_idx: int | None = None) -> Tensor:
        """Sum the bags, differentiably. The row ``padding_idx`` gets no gradient."""
        anchor = torch.zeros((), device=self._device, requires_grad=self.shard.requires_grad)
        return _SumBags.apply(anchor, self, bags, use, padding_idx)

    def full(self) -> Tensor:
        """Return the full table, for any use other than a lookup."""
        bags = Bags.of_single(torch.arange(self._length, device=self._device))
        return self.look_up(bags, DENSE).to(self.shard.dtype)


class _SumBags(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, table: ShardedTable, bags: Bags, use: int, padding_idx: int | None
    ) -> Tensor:
        ctx.lookup = table, bags, use, padding_idx
        return table.sum_bags(bags)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        table, bags, use, padding_idx = ctx.lookup
        if padding_idx is not None:
            trained = bags.rows != padding_idx % len(table.shard)
            bags = Bags(
                bags.rows[trained], bags.bags[trained], bags.weights[trained], bags.num_bags
            )
        table.add_gradient(bags, grad, use)
        return (None,) * 5


def _lookup(function: Callable, table: ShardedTable, given: dict[str, Any]) -> Tensor:
    """Run ``F.embedding`` or ``F.embedding_bag`` on a sharded table, with ``given`` arguments."""
    if given["max_norm"] is not None or given["scale_grad_by_freq"]:
        raise ConfigError(
            f"train.strategy 'fsdp' shards the table {table.info.name!r}, so its lookups cannot "
            "use max_norm or scale_grad_by_freq. Use 'ddp'.",
            key="train.strategy",
        )
    indices, padding_idx = given["input"], given["padding_idx"]
    rows, weights = checked_indices(table.info, indices), given.get("per_sample_weights")
    is_sum = given.get("mode") in ("sum", "mean") and not given["include_last_offset"]
    if is_sum and padding_idx is None and (weights is None or not weights.requires_grad):
        sizes = bag_sizes(table.info, indices, given["offsets"])
        bags = torch.repeat_interleave(sizes, output_size=len(rows))
        factors = torch.ones_like(rows, dtype=torch.float32) if weights is None else weights
        sums = table.look_up(Bags(rows, bags, factors.flatten().clone(), len(sizes)))
        sums = sums / sizes.clamp(min=1)[:, None] if given["mode"] == "mean" else sums
        return sums.to(table.shard.dtype)

    # Otherwise fetch each row once, and let torch do the rest.
    if padding_idx is not None:
        padding_idx %= len(table.shard)
        rows = torch.cat([rows, rows.new_full((1,), padding_idx)])
    distinct, places = rows.unique(return_inverse=True)
    fetched = table.look_up(Bags.of_single(distinct), padding_idx=padding_idx)
    given |= {"input": places[: indices.numel()].view(indices.shape), "weight": fetched}
    given |= {"padding_idx": None if padding_idx is None else int(places[-1]), "sparse": False}
    if weights is not None:
        given["per_sample_weights"] = weights.to(fetched.dtype)
    if given.get("offsets") is not None:
        given["offsets"] = given["offsets"].long()
    return function(**given).to(table.shard.dtype)


_LOOKUPS = {function: inspect.signature(function) for function in (F.embedding, F.embedding_bag)}
# Attributes and methods that do not need a table's values.
_METADATA = frozenset(
    {"shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad_dtype", "size", "dim"}
    | {"numel", "nbytes", "element_size", "__len__", "__hash__", "is_floating_point", "is_complex"}
    | {"is_cpu", "is_cuda", "is_meta", "is_sparse", "new_empty", "new_zeros", "new_tensor"}
)


class _Placeholder(Tensor):
    """A tensor with a table's shape but no values. Any use but a lookup gathers the full table."""

    table: ShardedTable

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _METADATA:
            with torch_private.without_subclass_torch_function():
                return func(*args, **kwargs)
        if func in _LOOKUPS:
            call = _LOOKUPS[func].bind(*args, **kwargs)
            call.apply_defaults()
            return _lookup(func, call.arguments["weight"].table, dict(call.arguments))
        tree_map_only = torch_private.pytree().tree_map_only
        args, kwargs = tree_map_only(cls, lambda each: each.table.full(), (args, kwargs))
        return func(*args, **kwargs)
