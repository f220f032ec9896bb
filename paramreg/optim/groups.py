"""``param_groups``: a view of the records for schedulers, loggers and other trainers."""

import contextlib
import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from paramreg.registry import ParamInfo
from paramreg.rules import Rule
from paramreg.rules.fields import added_fields
from paramreg.rules.hyperparameters import is_scheduled, map_real

# Where a group's saved form keeps all that its fields do not show.
RECORD_KEY = "paramreg"
_STRUCTURE = ("params", "param_names", RECORD_KEY)


class Groups:
    """One group for each distinct rule at construction, each showing its first rule's values.

    What was shown is remembered by identity, so any assignment from outside is noticed, even of an
    equal value.
    """

    def __init__(self, infos: Sequence[ParamInfo]) -> None:
        by_rule: dict[Rule | None, list[ParamInfo]] = {}
        for info in infos:
            by_rule.setdefault(info.optimizer, []).append(info)
        without_rule = by_rule.pop(None, [])
        self.members = list(by_rule.values()) or [[]]
        self.members[0] += without_rule
        self._shown: list[dict[str, Any]] = [{"lr": 0.0, "weight_decay": 0.0} for _ in self.members]
        self._shown_rules: list[tuple[Rule | None, list[str]]] = [(None, [])] * len(self.members)
        self._warned = False

    def make(self, updates: int) -> list[dict[str, Any]]:
        """The first ``param_groups``. Every group has the keys that the ecosystem reads."""
        groups = [dict(shown) for shown in self._shown]
        self._show_members(groups)
        self.show(groups, updates)
        # OneCycleLR cycles one key in all groups: betas if there are any, or else momentum.
        if any("betas" in group for group in groups):
            for group, shown in zip(groups, self._shown, strict=True):
                if "betas" not in group:
                    group["betas"] = shown["betas"] = (group.get("momentum", 0.0), 0.0)
        return groups

    def rebind(self, groups: list[dict[str, Any]], infos: Sequence[ParamInfo]) -> None:
        """Show the records and tensors that now stand under the members' names."""
        by_name = {info.name: info for info in infos}
        self.members = [[by_name[info.name] for info in members] for members in self.members]
        self._show_members(groups)

    def _show_members(self, groups: list[dict[str, Any]]) -> None:
        for group, members in zip(groups, self.members, strict=True):
            group["params"] = [info.param for info in members]
            group["param_names"] = [info.name for info in members]
            group.setdefault(RECORD_KEY, "")

    def show(self, groups: list[dict[str, Any]], updates: int, *, anew: bool = False) -> None:
        """Write the values that the next step will use."""
        for i, (group, members) in enumerate(zip(groups, self.members, strict=True)):
            rule: Any = next((info.optimizer for info in members if info.optimizer), None)
            shown = self._shown[i]
            if anew:
                shown.update({key: group[key] for key in shown})
            if rule is None:
                continue
            if rule is not self._shown_rules[i][0] or anew:
                reals = rule.reals()
                self._shown_rules[i] = rule, [key for key in reals if is_scheduled(reals[key])]
                hidden, settings = added_fields(type(rule)), rule.settings().items()
                plain = {k: v for k, v in settings if not (is_scheduled(v) or k in hidden)}
                shown.update({k: v + 0.0 if type(v) is float else v for k, v in plain.items()})
                group.update({key: shown[key] for key in plain})
            for key in self._shown_rules[i][1]:
                # A user's schedule may end with the run. If a step needs the value, that raises.
                with contextlib.suppress(Exception):
                    group[key] = shown[key] = map_real(
                        lambda v: float(v(updates)) if callable(v) else v, rule.reals()[key]
                    )

    def restore(
        self, groups: list[dict[str, Any]], saved: Sequence[Mapping[str, Any]], updates: int
    ) -> None:
        """Show the loaded rules, and take over what others keep in a group, such as initial_lr."""
        for group, old in zip(groups, saved, strict=True):
            group.update({k: copy.deepcopy(v) for k, v in old.items() if k not in _STRUCTURE})
        self.show(groups, updates, anew=True)

    def take_writes(self, groups: list[dict[str, Any]]) -> None:
        """Give each member the values that were written to its group. All of them, or none."""
        changes: list[tuple[list[ParamInfo], dict[int, Rule]]] = []
        for group, shown, members in zip(groups, self._shown, self.members, strict=True):
            written = {k: group[k] for k, v in shown.items() if group.get(k, v) is not v}
            if written:
                rules = {id(info.optimizer): info.optimizer for info in members}
                new = {key: self._rewritten(rule, written) for key, rule in rules.items() if rule}
                changes.append((members, new))
        for members, new in changes:
            for info in members:
                info.optimizer = new.get(id(info.optimizer))
        if changes:
            for group, shown in zip(groups, self._shown, strict=True):
                shown.update({key: group[key] for key in shown.keys() & group.keys()})

    def _rewritten(self, rule: Rule, written: dict[str, Any]) -> Rule:
        settings = rule.settings()
        if "betas" in written and "betas" not in settings:
            written = {"momentum": written["betas"][0]} | written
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
