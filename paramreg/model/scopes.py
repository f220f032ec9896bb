"""The context of a call within a model: its scope, the shared scopes and the declared rules."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from paramreg.errors import ConfigError, RegistryError, list_names
from paramreg.registry.names import as_tags, dotted, is_within, join
from paramreg.registry.policies import check_rule
from paramreg.rules import Rule

_MAX_DEPTH = 200  # A cycle of shared scopes can make a name grow without ever repeating.


class Frame(NamedTuple):
    """What the enclosing ``scope``, ``share`` and ``use_optimizer`` blocks have set."""

    scope: str
    aliases: dict[str, str]
    rules: tuple[Mapping[str, Rule], ...]
    # The id of the backward pass that is recomputing this frame, or -1 if none is.
    backward_pass: int

    def within(self, name: str, reset: bool) -> "Frame":
        scope = dotted(name) if reset else join(self.scope, dotted(name))
        return Frame(scope, self.aliases, self.rules, self.backward_pass)

    def sharing(self, targets: Mapping[str, str]) -> "Frame":
        if not isinstance(targets, Mapping):
            raise RegistryError(f"share takes a mapping from alias to target, got {targets!r}.")
        aliases = dict(self.aliases)
        for alias, target in targets.items():
            if is_within(dotted(target), dotted(alias)):
                raise RegistryError(
                    f"The scope {alias!r} cannot share {target!r}, which is itself or lies within "
                    "it. Write the mapping as {alias: target}."
                )
            aliases[join(self.scope, dotted(alias))] = join(self.scope, dotted(target))
        return Frame(self.scope, aliases, self.rules, self.backward_pass)

    def using(self, rules: Rule | Mapping[str, Rule]) -> "Frame":
        by_tag = dict(rules) if isinstance(rules, Mapping) else {"default": rules}
        for tag in as_tags(tuple(by_tag)):
            check_rule(by_tag[tag], "What use_optimizer is given")
        return Frame(self.scope, self.aliases, (*self.rules, by_tag), self.backward_pass)

    def resolve(self, scope: str) -> str:
        """Repeatedly replace the longest alias that ``scope`` starts with by its target."""
        trail = [scope]
        lead = scope if self.aliases else ""
        while lead:
            if lead not in self.aliases:
                lead = lead.rpartition(".")[0]
                continue
            scope = lead = join(self.aliases[lead], scope[len(lead) + 1 :])
            if scope in trail or scope.count(".") > _MAX_DEPTH:
                raise RegistryError(
                    f"Shared scopes form a cycle: {' -> '.join([*trail, scope][:6])}. "
                    "One of them must be left out of share, to own the parameters."
                )
            trail.append(scope)
        return scope

    def rule_for(self, name: str, tags: Iterable[str]) -> Rule | None:
        """Return the rule that ``use_optimizer`` gives a parameter with these tags."""
        by_tag = {tag: rule for rules in self.rules for tag, rule in rules.items()}
        matching = sorted(tag for tag in tags if tag in by_tag and tag != "default")
        if len({by_tag[tag] for tag in matching}) > 1:
            raise ConfigError(
                f"use_optimizer has different rules for the tags {list_names(matching)}, and "
                f"{name!r} has them all. Choose by passing optimizer= where it is created."
            )
        return by_tag[matching[0]] if matching else by_tag.get("default")


class Cursor:
    """One thread's current frame in one model."""

    def __init__(self) -> None:
        self.frame = Frame("", {}, (), -1)
        self.dry_run: Any = None


class PerThread(threading.local):
    """Gives each thread a cursor of its own, and each copy of a model new ones."""

    def __init__(self) -> None:
        self.cursor = Cursor()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerThread, ()


class Entered:
    """A context manager that sets a cursor's frame, and restores the previous one on exit."""

    def __init__(self, cursor: Cursor, frame: Frame) -> None:
        self.cursor, self.frame = cursor, frame

    def __enter__(self) -> None:
        self.outer, self.cursor.frame = self.cursor.frame, self.frame

    def __exit__(self, *exception: object) -> None:
        self.cursor.frame = self.outer
