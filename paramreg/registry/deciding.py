"""Applying policies in order, to decide how each parameter is initialized and trained."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from paramreg.errors import ConfigError, list_names, suggest
from paramreg.registry import mup
from paramreg.registry.decisions import Assignment, Decision, Owner
from paramreg.registry.declaration import with_tags
from paramreg.registry.info import AssignedInfo, ParamInfo
from paramreg.registry.init import Initializer
from paramreg.registry.layer_decay import LayerDecay
from paramreg.registry.mup import MuP
from paramreg.registry.policies import AnyPolicy, Policy, as_policies, check_rule, scale_label
from paramreg.registry.registry import Registry, root_module
from paramreg.rules import Rule
from paramreg.rules.hyperparameters import map_real
from paramreg.schedules import scaled


@attrs.define
class _Draft:
    """A mutable decision, used while the policies are being applied."""

    rule: Rule | None
    frozen: bool
    tags: frozenset[str]
    reasons: tuple[str, ...] = ()
    init: Initializer | None = None
    # For each setting of a tied parameter: the last policy to set it, its value, the names matched.
    set_by: dict[str, tuple[str, Any, tuple[str, ...]]] = attrs.Factory(dict)
    scaled: frozenset[str] = frozenset()  # its hyperparameters that a scale is still in force on


def decide(
    records: Registry,
    default: Rule | None,
    policies: Iterable[AnyPolicy],
    *,
    fresh: bool = True,
    labels: str | Sequence[str] = "policies[{}]",
    fit_declared: Callable[[Rule], Rule] | None = None,
) -> dict[ParamInfo, Decision]:
    """Return each record's rule, added tags and whether it trains. Nothing is changed.

    Args:
        records: The parameters and computed values.
        default: The rule for parameters to which neither the model nor a policy gives one.
        policies: Applied in order, so a later one overrides an earlier one.
        fresh: Start from the model's declarations instead of the records' current decisions.
        labels: What each policy is called in reasons and errors, or a pattern for its index.
        fit_declared: Applied to each rule that the model has declared.
    """
    if default is not None:
        check_rule(default, "default")
    fit = functools.cache(fit_declared or (lambda rule: rule))
    drafts = {info: _first_draft(info, default, fresh, fit) for info in records}
    for label, policy in _in_order(policies, labels).items():
        with _naming(label, policy):
            if isinstance(policy, MuP):
                _apply_mup(policy, label, records, drafts)
            elif isinstance(policy, LayerDecay):
                _apply_layer_decay(policy, label, drafts)
            else:
                _apply_policy(policy, label, drafts)
    _require_rules(info for info, draft in drafts.items() if not (draft.rule or draft.frozen))
    return _decisions(drafts)


def decide_initial_values(
    records: Registry, policies: Iterable[AnyPolicy], labels: str | Sequence[str]
) -> tuple[dict[ParamInfo, Initializer], dict[ParamInfo, ParamInfo]]:
    """Return the parameters' initializers, and their records in the base of a ``MuP``, if any."""
    drafts = {i: _Draft(None, i.computed or i.declared_frozen, i.declared_tags) for i in records}
    bases = {}
    for label, policy in _in_order(policies, labels).items():
        with _naming(label, policy):
            if isinstance(policy, MuP):
                bases = _compare_with_base(policy, records, drafts)
            elif isinstance(policy, Policy):
                _apply_policy(policy, label, drafts)
    return {info: draft.init for info, draft in drafts.items() if draft.init is not None}, bases


def _in_order(policies: Any, labels: str | Sequence[str]) -> dict[str, AnyPolicy]:
    """Return the policies by label. ``MuP`` depends on each final rule, so it goes last."""
    listed = as_policies(policies)
    names = [labels.format(i) for i in range(len(listed))] if isinstance(labels, str) else labels
    labelled = dict(zip(names, listed, strict=True))
    last = {label: policy for label, policy in labelled.items() if isinstance(policy, MuP)}
    if len(last) > 1:
        first, second, *_ = last
        raise ConfigError(f"{first} and {second} are both a MuP. Keep one.", key=second)
    return {label: policy for label, policy in labelled.items() if label not in last} | last


@contextlib.contextmanager
def _naming(label: str, policy: AnyPolicy) -> Iterator[None]:
    """Add the policy and its label to any ``ConfigError``."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{label}, {policy!r}: {error}", key=label) from None


def _first_draft(
    info: ParamInfo, default: Rule | None, fresh: bool, fit: Callable[[Rule], Rule]
) -> _Draft:
    if info.computed:
        return _Draft(None, True, info.declared_tags if fresh else info.tags)
    if fresh:
        declared = info.declared_optimizer
        draft = _Draft(declared and fit(declared), info.declared_frozen, info.declared_tags)
    else:
        draft = _Draft(info.optimizer, not info.trainable, info.tags)
    if draft.rule is not None:
        draft.reasons = (() if fresh else info.decision.reasons) or ("declared",)
    elif default is not None:
        draft.rule, draft.reasons = default, ("default",)
    return draft


def _apply_policy(policy: Policy, label: str, drafts: dict[ParamInfo, _Draft]) -> None:
    candidates = [info for info in drafts if policy.add_tags or not info.computed]
    matched = {
        i: names
        for i in candidates
        if (names := policy.matches(i, drafts[i].tags, not drafts[i].frozen))
    }
    if not matched and not policy.optional:
        raise ConfigError(
            f"it matches no parameter. {policy.hint(candidates)} "
            "If that is intended, mark the policy optional."
        )
    effects = policy._effects()
    # Keyed by id, which is cheaper than hashing. Keeping the old rule stops its id being reused.
    changed: dict[tuple, tuple[Rule, Rule]] = {}
    for info, names in matched.items():
        draft = drafts[info]
        draft.tags = with_tags(draft.tags, *policy.add_tags)
        if info.computed or not effects:
            continue
        factors = policy.scale or {}
        if info.aliases:
            repeated = _check_tied_conflict(draft, label, effects, names)
            factors = _factors_for_tied(draft, policy, repeated)
        if policy.init is not None:
            draft.init = policy.init
        if policy.frozen is not None and _can_train(info):
            draft.frozen = policy.frozen
        if policy.optimizer is not None:
            draft.rule, draft.reasons = policy.optimizer, ()
        if (policy.set or factors) and draft.rule is not None:
            if (key := (id(draft.rule), *factors)) not in changed:
                changed[key] = draft.rule, _replace(draft.rule, policy.set or {}, factors, info)
            draft.rule = changed[key][1]
        shown = _as_products(factors) + [f"init {policy.init!r}"] * (policy.init is not None)
        draft.reasons += (_reason(label, shown),)


def _factors_for_tied(draft: _Draft, policy: Policy, repeated: list[str]) -> dict[str, float]:
    """Return the policy's factors, without those that are in force through another name."""
    replaced = draft.scaled if policy.optimizer is not None else policy.set or ()
    in_force, factors = draft.scaled.difference(replaced), policy.scale or {}
    draft.scaled = in_force.union(factors)
    return {k: v for k, v in factors.items() if k not in in_force or scale_label(k) not in repeated}


def _as_products(factors: Mapping[str, float]) -> list[str]:
    return [f"{name} x{factor:.4g}" for name, factor in factors.items()]


def _reason(label: str, details: list[str]) -> str:
    return f"{label} ({'; '.join(details)})" if details else label


def _can_train(info: ParamInfo) -> bool:
    return info.param.is_floating_point() or info.param.is_complex()


def _replace(
    rule: Rule, settings: Mapping[str, Any], factors: Mapping[str, float], info: ParamInfo
) -> Rule:
    try:
        return _multiplied(rule.replace(**settings), factors)
    except ConfigError as error:
        raise ConfigError(f"it cannot be applied to {info.name!r}. {error}") from None


def _multiplied(rule: Rule, factors: Mapping[str, float]) -> Rule:
    if not factors:
        return rule
    reals = {name: value for name, value in rule.reals().items() if value is not None}
    for name in factors:
        if name not in reals:
            raise ConfigError(f"{rule!r} has no number {name!r} to scale. {suggest(name, reals)}")
    return rule.replace(
        **{k: map_real(functools.partial(scaled, factor=f), reals[k]) for k, f in factors.items()}
    )


def _check_tied_conflict(
    draft: _Draft, label: str, effects: dict[str, Any], names: tuple[str, ...]
) -> list[str]:
    """The later policy wins, except when two reach one tied tensor by different names.

    Returns the effects that an earlier policy has already had through another name.
    """
    repeated = []
    for what, value in effects.items():
        earlier, its_value, its_names = draft.set_by.get(what, (label, value, ()))
        if its_value != value and set(names).isdisjoint(its_names):
            raise ConfigError(
                f"it gives {names[0]!r} {what}={value!r}, but {earlier} gives {its_names[0]!r} "
                f"{what}={its_value!r}, and the two are one tied parameter. Make them agree, or "
                "exclude it from one of them."
            )
        if its_names and set(names).isdisjoint(its_names):
            repeated.append(what)
        draft.set_by[what] = label, value, (names + its_names if its_value == value else names)
    return repeated


def _apply_layer_decay(policy: LayerDecay, label: str, drafts: dict[ParamInfo, _Draft]) -> None:
    rules: dict[tuple[int, float], tuple[Rule, Rule]] = {}
    for info, factor in policy.factors([info for info in drafts if not info.computed]).items():
        draft = drafts[info]
        if draft.rule is not None:
            if (id(draft.rule), factor) not in rules:
                rules[id(draft.rule), factor] = draft.rule, draft.rule.scaled(factor)
            draft.rule = rules[id(draft.rule), factor][1]
            draft.reasons += (label,)


def _compare_with_base(
    policy: MuP, records: Registry, drafts: dict[ParamInfo, _Draft]
) -> dict[ParamInfo, ParamInfo]:
    """Map each parameter, with the tags that policies have added, to its record in the base."""
    decisions = _decisions(drafts).items()
    views = [AssignedInfo(info, Assignment(decision, Owner())) for info, decision in decisions]
    bases = mup.base_records(policy, views)
    mup.warn_of_limits(policy, root_module(records), bases)
    return bases


def _apply_mup(policy: MuP, label: str, records: Registry, drafts: dict[ParamInfo, _Draft]) -> None:
    for info, base in _compare_with_base(policy, records, drafts).items():
        draft, wider = drafts[info], mup.widening(info, base)
        if wider == (1, 1) or draft.rule is None or (draft.frozen and not draft.rule.scales_like):
            continue
        factors = mup.rule_factors(draft.rule, info, base)
        draft.rule = _multiplied(draft.rule, factors)
        shown = _as_products(factors)
        if wider.std_factor != 1:
            shown.append(f"initial std x{wider.std_factor:.4g} of the base's")
        draft.reasons += (_reason(label, shown),) if shown else ()


def _require_rules(without: Iterable[ParamInfo]) -> None:
    names = [info.name for info in without]
    if names:
        raise ConfigError(
            f"No rule trains {list_names(names)}. Give a default such as AdamW(), give them one "
            "in a policy, or freeze them.",
            key="optimizer",
        )


def _decisions(drafts: dict[ParamInfo, _Draft]) -> dict[ParamInfo, Decision]:
    """Return the decisions. Equal rules become one object, so they can be compared by identity."""
    by_id = {id(draft.rule): draft.rule for draft in drafts.values()}
    distinct: dict[Rule | None, Rule | None] = {}
    canonical = {key: distinct.setdefault(rule, rule) for key, rule in by_id.items()}
    decisions = {}
    for info, draft in drafts.items():
        reasons = () if info.computed else tuple(dict.fromkeys(draft.reasons)) or ("requires_grad",)
        added = with_tags(draft.tags - info.declared_tags)
        decisions[info] = Decision(canonical[id(draft.rule)], added, reasons, draft.frozen)
    return decisions
