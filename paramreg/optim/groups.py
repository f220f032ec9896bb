"""``param_groups``: a view of the records for schedulers, loggers and other trainers."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from paramreg.errors import ConfigError
from paramreg.optim.scaled_rates import marked, unmarked
from paramreg.registry import ParamInfo
from paramreg.rules import Rule
from paramreg.rules.fields import added_fields
from paramreg.rules.hyperparameters import is_scheduled, map_real
from paramreg.schedules import is_number

# Where a group's saved form keeps all that its fields do not show.
RECORD_KEY = "paramreg"
# Where it keeps a second way to the state of frozen members: see ``saved_state``.
FROZEN_KEY = "paramreg_frozen"
_STRUCTURE = ("params", "param_names", RECORD_KEY, FROZEN_KEY)


class Groups:
    """A group for each distinct rule at construction, then those that were added since.

    Each shows its first rule's values. What was shown is remembered by identity, so any assignment
    from outside is noticed, even of an equal value.

    Attributes:
        members: The records in each group.
        added: How many of the last groups were added.
        dormant: The members that are frozen and have never been trained.
    """

    added = 0
    dormant: Sequence[ParamInfo] = ()
    _left_out: frozenset[ParamInfo] = frozenset()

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
        self._left_out = frozenset()
        self._show_members(groups)

    def leave_out_released(self, groups: list[dict[str, Any]]) -> None:
        """Unlist the dormant members that other code has released, until they have a gradient.

        Fine-tuning helpers, Lightning's among them, release parameters and then call
        ``add_param_group`` with those that no group lists.
        """
        released = [info for info in self.dormant if info.param.requires_grad]
        left_out = frozenset(i for i in released if i.param.grad is None and not i.row_gradients)
        if left_out != self._left_out:
            self._left_out = left_out
            self._show_members(groups)

    def list_released(self, groups: list[dict[str, Any]]) -> None:
        """List the released members for good."""
        if any(info.param.requires_grad for info in self.dormant):
            self.dormant = [info for info in self.dormant if not info.param.requires_grad]
            self.leave_out_released(groups)

    def checked(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of a group to add, if its parameters are ours and their rules take its values."""
        params = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        group = {**group, "params": [p[1] if isinstance(p, tuple) else p for p in params]}
        for info in self._records_of(group):
            if info.optimizer is not None:
                self._rewritten(info.optimizer, _values_of(group))
        return group

    def adopt(self, groups: list[dict[str, Any]]) -> None:
        """Move the parameters of each new group at the end of ``groups`` into it.

        The values that it was given stay in it, as writes.
        """
        for group in groups[len(self.members) :]:
            given, moved = _values_of(group), self._records_of(group)
            leaving = set(moved)
            self.members = [[i for i in each if i not in leaving] for each in self.members]
            self.members.append(moved)
            self._shown.append({"lr": 0.0, "weight_decay": 0.0})
            if "betas" in groups[0]:
                self._shown[-1]["betas"] = (0.0, 0.0)
            self._shown_rules.append((None, []))
            self.added += 1
            group.update(self._shown[-1])
            self._show_group(len(self.members) - 1, group, 0, anew=False)
            for key in given.keys() & self._shown[-1].keys():
                self._shown[-1][key] = None
            group.update(given)
            self.dormant = [info for info in self.dormant if info not in leaving]
            self._left_out -= leaving
            self._show_members(groups)

    def _records_of(self, group: Mapping[str, Any]) -> list[ParamInfo]:
        known = {id(info.param): info for members in self.members for info in members}
        if strangers := sum(id(param) not in known for param in group["params"]):
            raise ConfigError(
                f"add_param_group was given {strangers} tensors that were no parameters of the "
                "model when this optimizer was made. Add them to the model, and make a new one."
            )
        return list(dict.fromkeys(known[id(param)] for param in group["params"]))

    def _show_members(self, groups: list[dict[str, Any]]) -> None:
        for group, members in zip(groups, self.members, strict=False):
            listed = [i for i in members if i not in self._left_out] if self._left_out else members
            group["params"] = [info.param for info in listed]
            group["param_names"] = [info.name for info in listed]
            group.setdefault(RECORD_KEY, "")

    def show(self, groups: list[dict[str, Any]], updates: int, *, anew: bool = False) -> None:
        """Write the values that the next step will use."""
        for index, group in enumerate(groups):
            self._show_group(index, group, updates, anew)

    def _show_group(self, index: int, group: dict[str, Any], updates: int, anew: bool) -> None:
        rule: Any = next((info.optimizer for info in self.members[index] if info.optimizer), None)
        shown = self._shown[index]
        if anew:
            shown.update({key: group[key] for key in shown})
        if rule is None:
            return
        if rule is not self._shown_rules[index][0] or anew:
            reals = rule.reals()
            self._shown_rules[index] = rule, [key for key in reals if is_scheduled(reals[key])]
            hidden, settings = added_fields(type(rule)), rule.settings().items()
            plain = {k: marked(k, v) for k, v in settings if not (is_scheduled(v) or k in hidden)}
            shown.update(plain)
            group.update(plain)
        for key in self._shown_rules[index][1]:
            # A user's schedule may end with the run. If a step needs the value, that raises.
            with contextlib.suppress(Exception):
                value = map_real(
                    lambda v: float(v(updates)) if callable(v) else v, rule.reals()[key]
                )
                group[key] = shown[key] = marked(key, value)

    def restore(
        self, groups: list[dict[str, Any]], saved: Sequence[Mapping[str, Any]], updates: int
    ) -> None:
        """Show the loaded rules, and take over what others keep in a group, such as initial_lr."""
        for group, old in zip(groups, saved, strict=True):
            group.update(copy.deepcopy(_values_of(old)))
        self.show(groups, updates, anew=True)
        for group, old in zip(groups, saved, strict=True):
            if has_negative_rate(old):
                group["lr"] = old["lr"]

    def take_writes(self, groups: list[dict[str, Any]]) -> None:
        """Give each member the values that were written to its group. All of them, or none."""
        changes: list[tuple[list[ParamInfo], dict[int, Rule]]] = []
        for group, shown, members in zip(groups, self._shown, self.members, strict=True):
            written = {
                k: unmarked(k, group[k]) for k, v in shown.items() if group.get(k, v) is not v
            }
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


class RefreshedAttribute:
    """An optimizer's attribute, which has ``refresh`` update the groups before it is read."""

    def __init__(self, refresh: Callable[[Groups, list[dict[str, Any]]], None]) -> None:
        self._refresh = refresh

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, optimizer: Any, value: Any) -> None:
        vars(optimizer)[self._name] = value

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        own = {} if optimizer is None else vars(optimizer)
        if self._name not in own:  # as on Lightning's wrapper, which then asks what it wraps
            raise AttributeError(self._name)
        if "_groups" in own and own["_groups"].dormant:
            self._refresh(own["_groups"], own["param_groups"])
        return own[self._name]


def has_negative_rate(group: Mapping[str, Any]) -> bool:
    """A scheduler may leave one after the last step. It is kept, and refused only by a step."""
    return is_number(group.get("lr")) and group["lr"] < 0


def _values_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _STRUCTURE}
