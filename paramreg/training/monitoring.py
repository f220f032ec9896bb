"""Measurements of a step: hyperparameters, norms, update sizes, and values that are not finite."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from paramreg.optim import RegistryOptimizer
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.row_gradients import fold_row_gradients
from paramreg.registry.tensors import is_sharded, local
from paramreg.rules import RULES, Rule
from paramreg.training.distributed import ranks

SAMPLED_ELEMENTS = 1 << 14


class Hyperparameters:
    """Reads the values that the next step will use. The rules are fixed for a stage."""

    def __init__(self, optimizer: RegistryOptimizer) -> None:
        self._optimizer = optimizer
        elements: collections.Counter[Rule] = collections.Counter()
        for info in optimizer.registry:
            if info.trainable and info.optimizer is not None:
                elements[info.optimizer] += info.param.numel()
        rules = [rule for rule, _ in elements.most_common()]
        self._lr = rules[0].lr if rules else 0.0
        self._schedules = _labelled_schedules(rules)
        self._masks = any(rule.capacity_ratio != 1 for rule in rules)

    def read(self) -> dict[str, Any]:
        updates = self._optimizer.updates
        values: dict[str, Any] = {
            "lr": float(self._lr(updates)) if callable(self._lr) else self._lr
        }
        if self._schedules:
            values["hyper"] = {label: float(at(updates)) for label, at in self._schedules.items()}
        if self._masks:
            values["active_share"] = self._optimizer.active_share()
        return values


def _kind_of(rule: Rule | None) -> str:
    kind = type(rule)
    return next((name for name, cls in RULES.items() if cls is kind), kind.__name__.lower())


def _labelled_schedules(rules: list[Rule]) -> dict[str, Callable[[int], float]]:
    """Label schedules "adamw.lr" or "adamw.betas[0]"; a second of one label gets "#2"."""
    by_label: dict[str, list[Callable[[int], float]]] = collections.defaultdict(list)
    for rule in rules:
        kind = _kind_of(rule)
        for field, value in rule.reals().items():
            parts = enumerate(value) if isinstance(value, tuple) else [(None, value)]
            for index, part in parts:
                label = f"{kind}.{field}" if index is None else f"{kind}.{field}[{index}]"
                if callable(part) and part not in by_label[label]:
                    by_label[label].append(part)
    return {
        label if number == 1 else f"{label}#{number}": schedule
        for label, schedules in by_label.items()
        for number, schedule in enumerate(schedules, 1)
    }


def _sample(info: ParamInfo) -> Tensor:
    flat = local(info.full_value().detach()).reshape(-1)
    # An odd stride does not keep to a few columns of the usual widths.
    return flat[:: (len(flat) // SAMPLED_ELEMENTS) | 1]


class UpdateRatios:
    """Measures ``norm(update) / norm(weight)`` across one step, on evenly spaced elements."""

    def __init__(self, registry: Registry) -> None:
        self._before = {info: _sample(info).clone() for info in registry if info.trainable}

    def read(self) -> dict[str, float]:
        ratios = {}
        for info, before in self._before.items():
            if size := float(before.norm()):
                change = float((_sample(info) - before).norm())
                ratios[info.name] = _rounded(change / size)
        return ratios


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def measure_norms(registry: Registry, grad_factor: float) -> dict[str, dict[str, float]]:
    """The norms of the trained weights and of their gradients, by parameter and by kind of rule.

    Every rank calls this. Gradients count as multiplied by ``grad_factor``.
    """
    trained = [info for info in registry if info.trainable]
    own = [_own_square(info, info.param.detach()) for info in trained]
    own += [_own_square(info, _gradient(info)) * grad_factor**2 for info in trained]
    squares = [sum(column) for column in zip(*ranks.gather_numbers(own), strict=True)]
    norms = {}
    for name, part in {"weight": squares[: len(trained)], "grad": squares[len(trained) :]}.items():
        by_rule: dict[str, float] = collections.defaultdict(float)
        by_parameter = {}
        for info, square in zip(trained, part, strict=True):
            by_rule[_kind_of(info.optimizer)] += square
            by_parameter[info.name] = _rounded(math.sqrt(square))
        norms[f"{name}_norms"] = by_parameter
        norms[f"rule_{name}_norms"] = {kind: _rounded(math.sqrt(x)) for kind, x in by_rule.items()}
    return norms


def _gradient(info: ParamInfo) -> Tensor | None:
    """The gradient with the rows that wait on the record, which are left as they are."""
    total = None if info.param.grad is None else local(info.param.grad)
    for rows in info.row_gradients:
        sparse = rows.to_sparse(local(info.param))
        total = sparse if total is None else total + sparse
    return total.coalesce().values() if total is not None and total.is_sparse else total


def _own_square(info: ParamInfo, tensor: Tensor | None) -> float:
    """This rank's part of a squared norm. Values that several ranks hold are shared among them."""
    if tensor is None:
        return 0.0
    values, shards = local(tensor), 1
    if is_sharded(info.param):
        spread: Any = info.param
        sizes = zip(spread.device_mesh.shape, spread.placements, strict=True)
        shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
    norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return float(norm) * float(norm) * shards / ranks.world_size()


def _is_finite(tensor: Tensor | None) -> bool:
    if tensor is None:
        return True
    values = tensor.coalesce().values() if tensor.is_sparse else local(tensor.detach())
    values = torch.view_as_real(values) if values.is_complex() else values
    # Unlike isfinite, aminmax allocates nothing.
    return not values.numel() or all(map(math.isfinite, torch.aminmax(values)))


def _first_bad(infos: list[ParamInfo], tensors: Iterable[Tensor | None]) -> str | None:
    own = next((n for n, tensor in enumerate(tensors) if not _is_finite(tensor)), len(infos))
    first = int(min(number for (number,) in ranks.gather_numbers([own])))
    return infos[first].name if first < len(infos) else None


def first_bad_value(registry: Registry) -> str | None:
    """Return the name of the first trained parameter with NaN or infinity on any rank."""
    trained = [info for info in registry if info.trainable]
    return _first_bad(trained, (info.param for info in trained))


def diagnose_bad_loss(registry: Registry) -> str:
    """Return a sentence that names the first value, or else gradient, that is not finite."""
    learnt = [info for info in registry if not info.computed]
    if name := _first_bad(learnt, (info.param for info in learnt)):
        return f"The first parameter with a value that is not finite is {name!r}."
    for info in learnt:
        fold_row_gradients(info)
    if name := _first_bad(learnt, (info.param.grad for info in learnt)):
        return f"The first parameter with a gradient that is not finite is {name!r}."
    return "All parameters and gradients are finite, so look at the data and the loss."
