"""Find the class that a ``type`` key names, and the settings that the class takes."""

import functools
import importlib
import importlib.machinery
import inspect
import re
import sys
import traceback
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from paramreg.errors import ConfigError, ParamregError, suggest
from paramreg.experiment.scalars import normalize_name

REQUIRED = inspect.Parameter.empty

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"({_DOTTED})\s*:\s*({_DOTTED})")
_AS_FILE = re.compile(rf"(?:\./)?(\w+)\.py\s*:\s*({_DOTTED})")
_AS_ATTRIBUTE = re.compile(rf"({_DOTTED})\.(\w+)")


class Setting(NamedTuple):
    hint: Any
    default: Any


@attrs.frozen
class Family:
    """The classes that one kind of ``type`` key chooses from."""

    noun: str
    bases: tuple[type, ...]
    names: Mapping[str, type | str]  # a string is package.module:Class, imported when chosen
    default: str | None = None


class ClassFinder:
    """Imports classes, looking in ``folders`` before the installed packages."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = list(folders)
        self.used_folders: list[Path] = []

    def find(self, text: str, family: Family) -> tuple[str, type]:
        """Return the canonical name of a type, and its class."""
        for name, known in family.names.items():
            if normalize_name(name) == normalize_name(text):
                return name, _import_class(*known.split(":")) if isinstance(known, str) else known
        match = _REFERENCE.fullmatch(text.strip())
        if misspelt := _AS_FILE.fullmatch(text.strip()) or _AS_ATTRIBUTE.fullmatch(text.strip()):
            module, name = misspelt.groups()
            raise ConfigError(f"Name it as package.module:Class. Did you mean '{module}:{name}'?")
        if match is None:
            raise ConfigError(
                f"There is no {family.noun} called {text!r}. "
                f"{suggest(text.strip().lower(), family.names)} "
                "Name any other class as package.module:Class."
            )
        module, name = match.groups()
        self._make_importable(module.partition(".")[0])
        cls = _import_class(module, name)
        if not (isinstance(cls, type) and issubclass(cls, family.bases)):
            bases = " or ".join(base.__name__ for base in family.bases)
            raise ConfigError(
                f"{module}:{name} is not a {family.noun}. Name a subclass of {bases}."
            )
        return f"{module}:{name}", cls

    def _make_importable(self, package: str) -> None:
        importlib.invalidate_caches()
        loaded = sys.modules.get(package)
        for folder in self.folders:
            spec = importlib.machinery.PathFinder.find_spec(package, [str(folder)])
            # Skip a file that merely shares the name of a loaded package, such as a torch.py.
            if spec and (loaded is None or getattr(loaded, "__file__", None) == spec.origin):
                if str(folder) not in sys.path:
                    sys.path.insert(0, str(folder))
                if folder not in self.used_folders:
                    self.used_folders.append(folder)
                return


def _import_class(module_name: str, name: str) -> Any:
    try:
        module = importlib.import_module(module_name)
    except ParamregError:
        raise
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module_name}.".startswith(f"{missing}."):
            raise ConfigError(
                f"There is no module {missing!r}. Install it, or put it beside the config, in the "
                "working folder or in a folder of python_path."
            ) from error
        raise ConfigError(f"Importing {module_name} failed: {_with_origin(error)}.") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        where = getattr(module, "__file__", None) or module_name
        raise ConfigError(f"{where} has no class {name!r}. {suggest(name, classes)}") from None


def _with_origin(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):
        return text
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{text} ({frame.filename}, line {frame.lineno})"


def settings_of(cls: type) -> dict[str, Setting]:
    """Return the annotation and the default of each named argument of the class's constructor."""
    declared: dict[str, Any] = {}
    if attrs.has(cls):  # the signature has a converter's annotation in place of the field's
        declared = {f.alias: f.type for f in attrs.fields(cls) if f.type and f.init}
    settings = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            hint = _evaluated(declared.get(name, parameter.annotation), cls)
            settings[name] = Setting(hint, parameter.default)
    return settings


def _evaluated(annotation: Any, cls: type) -> Any:
    """Resolve one quoted annotation. If that fails, only this field loses its type."""
    if annotation is not inspect.Parameter.empty:
        holder = type("Holder", (), {"__annotations__": {"value": annotation}})
        for module in filter(None, (sys.modules.get(base.__module__) for base in cls.__mro__)):
            try:
                return typing.get_type_hints(holder, vars(module))["value"]
            except (NameError, AttributeError, SyntaxError, TypeError):
                continue
    return Any
