"""Resolving a rule for a parameter, and raising before any step if it cannot train it."""

from collections.abc import Mapping
from typing import NamedTuple

from paramreg import shards, torch_private
from paramreg.errors import ConfigError
from paramreg.kernels.layout import StateLayout, layout_of
from paramreg.kernels.program import Program, program_for
from paramreg.registry import ParamInfo
from paramreg.registry.decisions import Decision
from paramreg.rules import Rule
from paramreg.rules.base import common


class ResolvedRule(NamedTuple):
    """A rule as it applies to one parameter, with the layout of its state and its program."""

    rule: Rule
    layout: StateLayout
    program: Program


class Resolver:
    """Resolves the rules of many parameters, and reuses the work for those that are alike."""

    def __init__(self) -> None:
        self._rules: dict[Rule, Rule] = {}
        self._resolved: dict[tuple, ResolvedRule] = {}
        self._programs: dict[tuple, Program] = {}

    def resolve(self, info: ParamInfo, rule: Rule) -> ResolvedRule:
        """Resolve a rule. Raise ``ConfigError`` with the parameter's name if it cannot apply."""
        try:
            if (own := rule.for_parameter(info)) is not rule:
                rule = self._rules.setdefault(own, own)
            param = info.param
            splits = shards.splits_of(param)
            key = id(rule), param.shape, param.dtype, splits
            if key not in self._resolved:
                rule.check_shape(param.shape)
                layout = layout_of(rule, param.shape, param.dtype, splits)
                if (alike := (id(rule), layout.formats)) not in self._programs:
                    self._programs[alike] = program_for(rule, layout)
                self._resolved[key] = ResolvedRule(rule, layout, self._programs[alike])
            return self._resolved[key]
        except ConfigError as error:
            raise ConfigError(f"{info.name!r}: {error}") from error.__cause__

    def for_training(self, info: ParamInfo, rule: Rule | None) -> ResolvedRule:
        """Resolve a rule, and run the checks that concern only a trainable parameter."""
        if rule is None:
            raise ConfigError(
                f"{info.name!r} requires a gradient but has no rule. Give it one with "
                "optimizer.apply([Policy(name=..., optimizer=...)])."
            )
        refuse_fsdp1(info)
        resolved = self.resolve(info, rule)
        if why := _obstacle(info, resolved):
            raise ConfigError(f"{rule!r} cannot train {info.name!r}, which {why}.")
        if info.sparse:
            require_sparse_support(info, resolved)
        return resolved


def refuse_fsdp1(info: ParamInfo) -> None:
    if torch_private.is_fsdp1_parameter(info.param):
        raise ConfigError(
            f"{info.name!r} belongs to FullyShardedDataParallel, whose flat shards hide each "
            "tensor's shape and norm. Use FSDP2: torch.distributed.fsdp.fully_shard."
        )


def check_decisions(decisions: Mapping[ParamInfo, Decision], updates: int) -> None:
    """Raise for a bad rule when it is assigned, and not only at the first step."""
    resolver, checked = Resolver(), set[tuple[int, Program | None]]()
    for info, (rule, _, _, frozen) in decisions.items():
        if not (frozen or info.computed):
            own, _, program = resolver.for_training(info, rule)
            if (id(own), program) not in checked:
                checked.add((id(own), program))
                program.scalars(own.at(updates), 1)
        elif rule is not None and (id(rule), None) not in checked:
            checked.add((id(rule), None))
            rule.at(updates)


def has_mask(rule: Rule) -> bool:
    """Return whether the rule's capacity mask can exclude elements at some step."""
    return rule.capacity_ratio != 1


def needs_positions(resolved: ResolvedRule) -> bool:
    """Return whether the kernels need each element's row or its index in the tensor."""
    return has_mask(resolved.rule) or resolved.program.uses_positions


def _obstacle(info: ParamInfo, resolved: ResolvedRule) -> str | None:
    """Return the reason why the rule cannot train this parameter, or None."""
    _, layout, program = resolved
    if layout.dtype.is_complex:
        is_plain = not needs_positions(resolved) and program.uses.isdisjoint(
            ("on_matrices", "mean")
        )
        return None if is_plain else "is complex"
    if not layout.splits:
        return None
    if any(placement.is_partial() for placement in getattr(info.param, "placements", ())):
        return "is a Partial DTensor. Redistribute it to Shard or Replicate"
    if not any(layout.splits):
        return None
    if info.sparse and layout.sharding.buffers:
        return "has sparse gradients but is not sharded by whole rows. Use Shard(0) or sparse=False"
    splits_matrices = any(map(layout.sharding.cuts_columns, layout.splits))
    if program.uses_columns and layout.stack_shape is None and splits_matrices:
        return "is sharded along a dimension that matrix_view divides into several matrices"
    return None


def require_sparse_support(info: ParamInfo, resolved: ResolvedRule) -> None:
    """Raise for a modifier that would be wrong if only the touched rows were updated."""
    for modifier in common(resolved.rule, "modifiers"):
        if not modifier.on_touched_rows:
            raise ConfigError(
                f"{info.name!r} has sparse gradients, and {modifier!r} would be wrong on the "
                "touched rows alone. Leave the table out of it, or make it dense."
            )
