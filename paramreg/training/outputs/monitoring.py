"""Measurements of a step: hyperparameters, norms, update sizes, and values that are not finite."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from paramreg.optim import RegistryOptimizer
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.tensors import is_sharded, local
from paramreg.rules import RULES, Rule
from paramreg.rules.base import parts_of
from paramreg.training.distributed.job import Job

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
        reals = {p + k: v for p, part in parts_of(rule).items() for k, v in part.reals().items()}
        for field, value in reals.items():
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


class Probe:
    """Measures one step's norms and ``norm(update) / norm(weight)``. Every rank makes one first."""

    def __init__(self, registry: Registry, job: Job) -> None:
        self._job = job
        self._trained = [info for info in registry if info.trainable]
        self._before = {info: _sample(info).clone() for info in self._trained}
        self._norms = self._measure("weight", (info.param.detach() for info in self._trained), 1)

    def measure_gradients(self, factor: float) -> None:
        """Call this before the update. The gradients count as multiplied by ``factor``."""
        self._norms |= self._measure("grad", map(_gradient, self._trained), factor)

    def read(self) -> dict[str, dict[str, float]]:
        """Call this after the update."""
        ratios = {}
        for info, before in self._before.items():
            if size := float(before.norm()):
                ratios[info.name] = _rounded(float((_sample(info) - before).norm()) / size)
        return {"update_ratio": ratios, **self._norms}

    def _measure(
        self, name: str, tensors: Iterable[Tensor | None], factor: float
    ) -> dict[str, dict[str, float]]:
        """The norms of the tensors over all ranks, by parameter and by kind of rule."""
        scale = factor * factor / self._job.world_size
        own = [square * scale for square in map(_own_square, self._trained, tensors)]
        squares = [sum(column) for column in zip(*self._job.gather_numbers(own), strict=True)]
        by_rule: dict[str, float] = collections.defaultdict(float)
        by_parameter = {}
        for info, square in zip(self._trained, squares, strict=True):
            by_rule[_kind_of(info.optimizer)] += square
            by_parameter[info.name] = square
        return {
            label: {key: _rounded(math.sqrt(square)) for key, square in table.items()}
            for label, table in {
                f"{name}_norms": by_parameter,
                f"rule_{name}_norms": by_rule,
            }.items()
        }


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _gradient(info: ParamInfo) -> Tensor | None:
    """The gradient with the rows that wait on the record, which are left as they are."""
    total = None if info.param.grad is None else local(info.param.grad)
    for rows in info.row_gradients:
        sparse = rows.to_sparse(local(info.param.detach()))
        total = sparse if total is None else total + sparse
    return total.coalesce().values() if total is not None and total.is_sparse else total


def _own_square(info: ParamInfo, tensor: Tensor | None) -> float:
    """Return this rank's squared norm, scaled so that the mean over ranks is the full one."""
    if tensor is None:
        return 0.0
    values, shards = local(tensor), 1
    if is_sharded(info.param):
        spread: Any = info.param
        sizes = zip(spread.device_mesh.shape, spread.placements, strict=True)
        shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
    norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return float(norm) * float(norm) * shards


def _is_finite(tensor: Tensor | None) -> bool:
    if tensor is None:
        return True
    values = tensor.coalesce().values() if tensor.is_sparse else local(tensor.detach())
    values = torch.view_as_real(values) if values.is_complex() else values
    # Unlike isfinite, aminmax allocates nothing.
    return not values.numel() or all(map(math.isfinite, torch.aminmax(values)))


def _first_bad(infos: list[ParamInfo], tensors: Iterable[Tensor | None], job: Job) -> str | None:
    own = next((n for n, tensor in enumerate(tensors) if not _is_finite(tensor)), len(infos))
    first = int(min(number for (number,) in job.gather_numbers([own])))
    return infos[first].name if first < len(infos) else None


def first_bad_value(registry: Registry, job: Job) -> str | None:
    """Return the name of the first trained parameter with NaN or infinity on any rank."""
    trained = [info for info in registry if info.trainable]
    return _first_bad(trained, (info.param for info in trained), job)


def diagnose_bad_loss(registry: Registry, job: Job) -> str:
    """Return a sentence that names the first value, or else gradient, that is not finite."""
    learnt = [info for info in registry if not info.computed]
    if name := _first_bad(learnt, (info.param for info in learnt), job):
        return f"The first parameter with a value that is not finite is {name!r}."
    if name := _first_bad(learnt, map(_gradient, learnt), job):
        return f"The first parameter with a gradient that is not finite is {name!r}."
    return "All parameters and gradients are finite, so look at the data and the loss."
