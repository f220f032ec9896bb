"""``optimizer.param_groups``: a view of the rules that schedulers and loggers read and write."""

import contextlib
import copy
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from paramreg.errors import ConfigError
from paramreg.integrations import dcp, lightning, lr_scheduler, timm
from paramreg.registry import ParamInfo
from paramreg.rules import Rule
from paramreg.rules.fields import added_fields
from paramreg.rules.hyperparameters import is_scheduled, map_real

# The key under which a saved group keeps everything that its hyperparameters do not say.
RECORD_KEY = "paramreg"
_NOT_HYPERPARAMETERS = ("params", "param_names", RECORD_KEY, dcp.FROZEN_KEY)
_ALWAYS_PRESENT = {"lr": 0.0, "weight_decay": 0.0}  # loggers read these from every group
_WHAT_WORKS = (
    "RegistryOptimizer trains only the model's own parameters. DeepSpeed's ZeRO and half precision "
    "and FullyShardedDataParallel give it flat copies, so the weights would never move. Use "
    "DistributedDataParallel or FSDP2 (torch.distributed.fsdp.fully_shard), with offload=True to "
    "keep the state on the host. To train another tensor, add it to the model first, and to leave "
    "one out, freeze it."
)

ParamGroups = list[dict[str, Any]]


class Groups:
    """Keeps ``param_groups`` and the parameters' rules consistent, in both directions.

    There is one group for each distinct rule at construction, followed by any that were added.
    A group shows the hyperparameters of its first member's rule. The objects that were put into it
    are remembered, so a write from outside is noticed by identity, even if the value is equal.

    Attributes:
        members: The parameters in each group.
        added: The number of groups that were added after construction.
        frozen: The frozen members, which may be hidden for a moment when they are unfrozen.
    """

    added = 0
    _listed: Sequence[Sequence[Tensor]] = ()  # the ``params`` that each group was last given

    def __init__(self, infos: Sequence[ParamInfo]) -> None:
        by_rule: dict[Rule | None, list[ParamInfo]] = {}
        by_identity: dict[int, list[ParamInfo]] = {}  # hashing a rule is slow
        for info in infos:
            if id(rule := info.optimizer) not in by_identity:
                by_identity[id(rule)] = by_rule.setdefault(rule, [])
            by_identity[id(rule)].append(info)
        without_rule = by_rule.pop(None, [])
        self.members = list(by_rule.values()) or [[]]
        self.members[0] += without_rule
        self.frozen = lightning.FrozenParameters()
        self._shown: list[dict[str, Any]] = [dict(_ALWAYS_PRESENT) for _ in self.members]
        # For each group, the rule that it shows and the names of that rule's schedules.
        self._shown_rules: list[tuple[Rule | None, list[str]]] = [(None, [])] * len(self.members)
        self._warned = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "frozen" not in state:  # pickled by release 0.1.0
            state.pop("_left_out", None)
            state["frozen"] = lightning.FrozenParameters(state.pop("dormant", ()))
        vars(self).update(state)

    def create(self) -> ParamGroups:
        """Return the initial ``param_groups``."""
        groups = [dict(shown) for shown in self._shown]
        self.write_members(groups)
        self.write_values(groups, 0)
        for group, shown in zip(groups, self._shown, strict=True):
            betas = lr_scheduler.missing_betas(group, groups)
            group.update(betas)
            shown.update(betas)
        return groups

    def rebind(self, groups: ParamGroups, infos: Sequence[ParamInfo]) -> None:
        """Replace each member with the record in ``infos`` that now has its name."""
        by_name = {info.name: info for info in infos}
        self.members = [[by_name[info.name] for info in members] for members in self.members]
        self.frozen.hidden = frozenset()
        self.write_members(groups)

    def set_untrained(self, groups: ParamGroups, infos: Sequence[ParamInfo]) -> None:
        """Note which members are frozen and have never been trained."""
        self.frozen.untrained = infos
        if lightning.hide_unfrozen(self.frozen):
            self.write_members(groups)

    def validated(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of a new group. Raise if its parameters or its values are not valid."""
        params = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        group = {**group, "params": [p[1] if isinstance(p, tuple) else p for p in params]}
        for info in self._records_of(group):
            if info.optimizer is not None:
                self._updated_rule(info.optimizer, _hyperparameters(group))
        return group

    def adopt_new(self, groups: ParamGroups) -> None:
        """Take in the groups that were appended, and move their parameters out of the old ones.

        The hyperparameters that came with a new group count as writes to it.
        """
        for group in groups[len(self.members) :]:
            given, moved = _hyperparameters(group), self._records_of(group)
            leaving = set(moved)
            self.members = [[i for i in each if i not in leaving] for each in self.members]
            self.members.append(moved)
            self._shown.append(_ALWAYS_PRESENT | lr_scheduler.missing_betas({}, groups[:1]))
            self._shown_rules.append((None, []))
            self.added += 1
            group.update(self._shown[-1])
            self._write_group(len(self.members) - 1, group, 0, reset=False)
            for key in given.keys() & self._shown[-1].keys():
                self._shown[-1][key] = None
            group.update(given)
            self.frozen.forget(leaving)
            self.write_members(groups)

    def _records_of(self, group: Mapping[str, Any]) -> list[ParamInfo]:
        known = {id(info.param): info for members in self.members for info in members}
        if unknown := sum(id(param) not in known for param in group["params"]):
            raise ConfigError(
                f"add_param_group found no parameters of the model that match {unknown} of its "
                "tensors. Add them to the model, and then make a new optimizer."
            )
        return list(dict.fromkeys(known[id(param)] for param in group["params"]))

    def write_members(self, groups: ParamGroups) -> None:
        """Write each group's ``params`` and ``param_names``.

        Tensors that are not the model's are left in place, so that the next step refuses them.
        """
        if self._foreign_tensors(groups):
            return
        hidden = self.frozen.hidden
        for group, members in zip(groups, self.members, strict=False):
            listed = [info for info in members if info not in hidden] if hidden else members
            group["params"] = [info.param for info in listed]
            group["param_names"] = [info.name for info in listed]
            group.setdefault(RECORD_KEY, "")
        self._listed = [tuple(group["params"]) for group in groups[: len(self.members)]]

    def require_all(self, groups: ParamGroups) -> None:
        """Raise if other code has removed a group."""
        if len(groups) < len(self.members):
            raise ConfigError(
                f"Other code has left {len(groups)} of the optimizer's {len(self.members)} "
                f"param_groups. {_WHAT_WORKS}"
            )

    def require_own_tensors(self, groups: ParamGroups) -> None:
        """Raise if other code has put tensors into a group that are not the model's."""
        if foreign := self._foreign_tensors(groups):
            raise ConfigError(
                "Other code has put tensors into param_groups that are not parameters of the "
                f"model, such as one of shape {tuple(foreign[0].shape)}. {_WHAT_WORKS}"
            )

    def _foreign_tensors(self, groups: ParamGroups) -> list[Tensor]:
        found = [
            param
            for group, listed in zip(groups, self._listed, strict=False)
            if len(params := group["params"]) != len(listed)
            or not all(map(operator.is_, params, listed))
            for param in params
        ]
        if not found:
            return []
        known = {id(info.param) for members in self.members for info in members}
        known.update(id(param) for listed in self._listed for param in listed)
        return [param for param in found if id(param) not in known]

    def write_values(self, groups: ParamGroups, updates: int, *, reset: bool = False) -> None:
        """Write the hyperparameters that the next step will use.

        With ``reset``, nothing that the groups hold now counts as a write from outside.
        """
        for index, group in enumerate(groups):
            self._write_group(index, group, updates, reset)

    def _write_group(self, index: int, group: dict[str, Any], updates: int, reset: bool) -> None:
        rule: Any = next((info.optimizer for info in self.members[index] if info.optimizer), None)
        shown = self._shown[index]
        if reset:
            shown.update({key: group[key] for key in shown})
        if rule is None:
            return
        if rule is not self._shown_rules[index][0] or reset:
            numbers = rule.reals()
            self._shown_rules[index] = rule, [key for key in numbers if is_scheduled(numbers[key])]
            hidden, settings = added_fields(type(rule)), rule.settings().items()
            fixed = {k: _to_show(k, v) for k, v in settings if not (is_scheduled(v) or k in hidden)}
            shown.update(fixed)
            group.update(fixed)
        for key in self._shown_rules[index][1]:
            # A user's schedule may be undefined after the last step. Only a step raises for that.
            with contextlib.suppress(Exception):
                value = map_real(
                    lambda v: float(v(updates)) if callable(v) else v, rule.reals()[key]
                )
                group[key] = shown[key] = _to_show(key, value)

    def restore(
        self, groups: ParamGroups, saved: Sequence[Mapping[str, Any]], updates: int
    ) -> None:
        """Show the loaded rules, and restore other libraries' keys, such as ``initial_lr``."""
        for group, old in zip(groups, saved, strict=True):
            group.update(copy.deepcopy(_hyperparameters(old)))
        self.write_values(groups, updates, reset=True)
        for group, old in zip(groups, saved, strict=True):
            if lr_scheduler.has_negative_lr(old):
                group["lr"] = old["lr"]

    def apply_writes(self, groups: ParamGroups) -> None:
        """Put the values that were written to each group into its members' rules.

        If a rule refuses one of them, none is applied.
        """
        changes: list[tuple[list[ParamInfo], dict[int, Rule]]] = []
        for group, shown, members in zip(groups, self._shown, self.members, strict=True):
            written = {
                k: timm.unwrap(k, group[k]) for k, v in shown.items() if group.get(k, v) is not v
            }
            if written:
                rules = {id(info.optimizer): info.optimizer for info in members}
                new = {k: self._updated_rule(rule, written) for k, rule in rules.items() if rule}
                changes.append((members, new))
        for members, new in changes:
            for info in members:
                info.optimizer = new.get(id(info.optimizer))
        if changes:
            for group, shown in zip(groups, self._shown, strict=True):
                shown.update({key: group[key] for key in shown.keys() & group.keys()})

    def _updated_rule(self, rule: Rule, written: dict[str, Any]) -> Rule:
        settings = rule.settings()
        written = lr_scheduler.with_momentum(written, settings)
        changes = {key: value for key, value in written.items() if key in settings}
        replaced = [key for key in changes if is_scheduled(settings[key])]
        if replaced and not self._warned:
            self._warned = True
            warnings.warn(
                f"A write to param_groups replaces the schedule of {replaced[0]} in {rule!r}. "
                "Use either a schedule or a torch scheduler for each hyperparameter.",
                stacklevel=2,
            )
        return rule.replace(**changes)


def _to_show(key: str, value: Any) -> Any:
    """Return a float as a new object, so that even writing the rule's own value is noticed."""
    return timm.wrap(key, value + 0.0 if type(value) is float else value)


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_HYPERPARAMETERS}
