"""Find a model's units: the modules that are sharded, or recomputed, as a whole."""

import collections
import fnmatch
import re
from collections.abc import Iterator, Sequence

from torch import nn

from paramreg.errors import ConfigError, suggest
from paramreg.registry.modules import Scope, class_names, unwrap
from paramreg.registry.names import dotted, is_within, join

LARGE_LAYER_BYTES = 1 << 25
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_units(model: nn.Module, patterns: Sequence[str], key: str) -> dict[str, nn.Module]:
    """Return the modules that match the patterns, by name and in the model's order.

    A pattern is a class name, or a glob of module or scope names. A glob selects only its outermost
    matches. A pattern that matches nothing raises an error that names the setting ``key``.
    """
    modules = dict(_submodules(model))
    chosen: set[str] = set()
    for pattern in patterns:
        found: list[str] = []
        for name, module in modules.items():
            is_inner = bool(found) and is_within(name, found[-1])
            by_name = not is_inner and fnmatch.fnmatchcase(name, dotted(pattern))
            if by_name or pattern in class_names(module):
                found.append(name)
        if not found:
            known = dict.fromkeys([*(type(m).__name__ for m in modules.values()), *modules])
            raise ConfigError(
                f"{key}: {pattern!r} is not the class or the name of any submodule. "
                f"{suggest(pattern, known)}",
                key=key,
            )
        chosen.update(found)
    return {name: module for name, module in modules.items() if name in chosen}


def unit_names(model: nn.Module, patterns: Sequence[str] | None) -> list[str]:
    """Return the names of the units to shard by, given the setting ``train.shard.units``."""
    if patterns is None:
        return default_units(model)
    return list(find_units(model, patterns, "train.shard.units"))


def find_modules(model: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    """Return the modules with exactly these names."""
    return [module for name, module in _submodules(model) if name in names]


def default_units(module: nn.Module, path: str = "") -> list[str]:
    """Return the names of the outermost repeated blocks, and of large layers outside them.

    Sibling modules count as repeated if they have the same class, and either sit in a container
    such as a ``ModuleList`` or have names that differ only in their digits.
    """
    children = {name: child for name, child in _children(module) if _has_parameters(child)}
    kinds = {
        name: (type(child), "" if isinstance(module, _CONTAINERS) else re.sub(r"\d+", "0", name))
        for name, child in children.items()
    }
    counts = collections.Counter(kinds.values())
    units = []
    for name, child in children.items():
        inner = default_units(child, join(path, name))
        is_list = isinstance(child, (*_CONTAINERS, Scope)) and _holds_blocks(child)
        is_repeated = counts[kinds[name]] > 1 and not (is_list and inner)
        is_large = sum(p.nbytes for p in child.parameters(recurse=False)) >= LARGE_LAYER_BYTES
        units += [join(path, name)] if is_repeated else [join(path, name)] * is_large + inner
    return units


def _holds_blocks(container: nn.Module) -> bool:
    """Return whether this is a numbered list of multi-layer blocks, like a stage of a ResNet."""
    return all(
        name.isdigit() and any(map(_has_parameters, child.children()))
        for name, child in _children(container)
    )


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, unwrap(child)) for name, child in unwrap(module).named_children()]


def _submodules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in _children(module):
        yield join(path, name), child
        yield from _submodules(child, join(path, name))
