"""What is logged about a step: its hyperparameters, and its norms by parameter."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from paramreg.optim import RegistryOptimizer
from paramreg.optim.for_trainers import estimated_distance
from paramreg.optim.outcome import ParameterStatistics
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.tensors import is_sharded, local
from paramreg.rules import RULES, Prodigy, Rule
from paramreg.rules.base import parts_of
from paramreg.training.distributed.job import Job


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
        self._has_prodigy = any(isinstance(rule, Prodigy) for rule in rules)

    def read(self) -> dict[str, Any]:
        updates = self._optimizer.updates
        values: dict[str, Any] = {
            "lr": float(self._lr(updates)) if callable(self._lr) else self._lr
        }
        if self._schedules:
            values["hyper"] = {label: float(at(updates)) for label, at in self._schedules.items()}
        if self._masks:
            values["active_share"] = self._optimizer.active_share()
        if self._has_prodigy:
            values["prodigy_d"] = estimated_distance(self._optimizer)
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


def norms_by_parameter(
    statistics: Mapping[str, ParameterStatistics], registry: Registry, job: Job
) -> dict[str, dict[str, float]]:
    """Return a step's norms for the log, by parameter and by kind of rule. All ranks call this."""
    trained = [info for info in registry if info.trainable]
    unused = [info for info in trained if info.name not in statistics]  # they had no gradient
    weights = {name: one.weight_norm for name, one in statistics.items()}
    weights |= _weight_norms(unused, job)
    gradients = dict.fromkeys(weights, 0.0) | {n: one.grad_norm for n, one in statistics.items()}
    updates = dict.fromkeys(weights, 0.0) | {n: one.update_norm for n, one in statistics.items()}

    tables = {
        "update_ratio": {i.name: updates[i.name] / w for i in trained if (w := weights[i.name])}
    }
    for key, norms in {"weight_norms": weights, "grad_norms": gradients}.items():
        by_rule = collections.defaultdict(list)
        for info in trained:
            by_rule[_kind_of(info.optimizer)].append(norms[info.name])
        tables[key] = {info.name: norms[info.name] for info in trained}
        tables[f"rule_{key}"] = {kind: math.hypot(*parts) for kind, parts in by_rule.items()}
    return {
        key: {name: float(f"{norm:.4g}") for name, norm in table.items()}
        for key, table in tables.items()
    }


def _weight_norms(infos: list[ParamInfo], job: Job) -> dict[str, float]:
    by_rank = job.gather_numbers([_own_square(info.param) for info in infos]) if infos else []
    means = (sum(column) / job.world_size for column in zip(*by_rank, strict=True))
    return {info.name: math.sqrt(mean) for info, mean in zip(infos, means, strict=True)}


def _own_square(param: Any) -> float:
    """Return this rank's squared norm, scaled so that the mean over ranks is the full one."""
    values, shards = local(param.detach()), 1
    if is_sharded(param):
        sizes = zip(param.device_mesh.shape, param.placements, strict=True)
        shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
    norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return float(norm) * float(norm) * shards
