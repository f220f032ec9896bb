"""An import hook that makes the old paths in ``MOVED`` resolve, for ``import`` and for pickle."""

import importlib
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class MovedNameFinder:
    """Gives each module that has lost names a ``__getattr__`` that finds them in their new place.

    A module that no longer exists is imported as an empty one with the same ``__getattr__``.
    """

    def __init__(self, moved: Mapping[str, str]) -> None:
        self._moved = moved
        self._modules = {old.partition(":")[0] for old in moved}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, MovedNameFinder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            spec = ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(spec.loader, self._moved)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs the module's real loader, if it has one, and then adds the ``__getattr__``."""

    def __init__(self, real: Any, moved: Mapping[str, str]) -> None:
        self._real, self._moved = real, moved

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        if self._real is not None:
            module.__loader__ = module.__spec__.loader = self._real
            self._real.exec_module(module)
        own_getattr = vars(module).get("__getattr__")

        def find(name: str) -> Any:
            if new_path := self._moved.get(f"{module.__name__}:{name}"):
                return pkgutil.resolve_name(new_path)
            if (new_module := self._moved.get(module.__name__)) and not name.startswith("__"):
                return getattr(importlib.import_module(new_module), name)
            if own_getattr is not None:
                return own_getattr(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        module.__getattr__ = find


def install(moved: Mapping[str, str]) -> None:
    """Make the old paths resolve in every module that is imported from now on."""
    sys.meta_path.insert(0, MovedNameFinder(moved))
