"""Refusing, by name and before any step, a rule that cannot train a parameter."""

from collections.abc import Mapping
from typing import NamedTuple

from paramreg.errors import ConfigError
from paramreg.kernels.layout import StateLayout, layout_of
from paramreg.kernels.program import Program, program_for
from paramreg.optim import sharding
from paramreg.registry import ParamInfo
from paramreg.registry.decisions import Decision
from paramreg.rules import Rule
from paramreg.rules.base import common


class Method(NamedTuple):
    """A rule as it applies to one parameter, with its storage and its program."""

    rule: Rule
    layout: StateLayout
    program: Program


class Resolver:
    """Finds the ``Method`` of many parameters, doing once what they have in common."""

    def __init__(self) -> None:
        self._rules: dict[Rule, Rule] = {}
        self._methods: dict[tuple, Method] = {}
        self._programs: dict[tuple, Program] = {}

    def method(self, info: ParamInfo, rule: Rule) -> Method:
        """Raise ``ConfigError``, naming the parameter, if the rule cannot apply to it."""
        try:
            if (own := rule.for_parameter(info)) is not rule:
                rule = self._rules.setdefault(own, own)
            param = info.param
            key = id(rule), param.shape, param.dtype
            if key not in self._methods:
                rule.check_shape(param.shape)
                layout = layout_of(rule, param.shape, param.dtype)
                if (alike := (id(rule), layout.formats)) not in self._programs:
                    self._programs[alike] = program_for(rule, layout)
                self._methods[key] = Method(rule, layout, self._programs[alike])
            return self._methods[key]
        except ConfigError as error:
            raise ConfigError(f"{info.name!r}: {error}") from error.__cause__

    def for_training(self, info: ParamInfo, rule: Rule | None) -> Method:
        """The method, after the checks that concern only a parameter that trains."""
        if rule is None:
            raise ConfigError(
                f"{info.name!r} requires a gradient but has no rule. Give it one with "
                "optimizer.apply([Policy(name=..., optimizer=...)])."
            )
        if getattr(info.param, "_fsdp_flattened", False):
            raise ConfigError(
                f"{info.name!r} belongs to FullyShardedDataParallel, whose flat shards hide each "
                "tensor's shape and norm. Use FSDP2: torch.distributed.fsdp.fully_shard."
            )
        method = self.method(info, rule)
        if why := _obstacle(info, method):
            raise ConfigError(f"{rule!r} cannot train {info.name!r}, which {why}.")
        if info.sparse:
            require_sparse_support(info, method)
        return method


def check_decisions(decisions: Mapping[ParamInfo, Decision], updates: int) -> None:
    """Find what is wrong with a rule when it is given, and not at the first step."""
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
    """Whether some step may leave elements out."""
    return rule.capacity_ratio != 1


def needs_positions(method: Method) -> bool:
    """Whether kernels must know each element's row or index, and not only meet it once."""
    return has_mask(method.rule) or method.program.uses_positions


def _obstacle(info: ParamInfo, method: Method) -> str | None:
    rule, layout, program = method
    if info.param.is_complex():
        is_plain = not needs_positions(method) and program.uses.isdisjoint(("on_matrices", "mean"))
        return None if is_plain else "is complex"
    if not sharding.shard_groups(info.param):
        return None
    by_rows = sharding.first_index(info.param) is not None and bool(layout.row_shape)
    if rule.foreign_prefix or ((needs_positions(method) or info.sparse) and not by_rows):
        return "is sharded in this way"
    if program.uses_columns and layout.stack_shape is None:
        return "is sharded across the matrices of its view"
    return None


def require_sparse_support(info: ParamInfo, method: Method) -> None:
    """Refuse the modifiers that would be wrong on touched rows alone."""
    for modifier in common(method.rule, "modifiers"):
        if not modifier.on_touched_rows:
            raise ConfigError(
                f"{info.name!r} has sparse gradients, and {modifier!r} would be wrong on the "
                "touched rows alone. Leave the table out of it, or make it dense."
            )
