"""paramreg's exceptions, and helpers for writing error messages."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "MissingExtraError",
    "ParamregError",
    "RegistryError",
    "TrainingError",
]


class ParamregError(Exception):
    """An error that the user can fix. The command line prints it without a traceback.

    ``key`` is the path of the offending setting, such as ``"betas[0]"`` or ``"train.steps"``,
    relative to the object that raised the error. It is empty if no single setting is at fault.
    """

    def __init__(self, *args: object, key: str = "") -> None:
        super().__init__(*args)
        self.key = key


class ConfigError(ParamregError, ValueError):
    """A setting, hyperparameter, selector or policy is wrong."""


class RegistryError(ParamregError, ValueError):
    """A parameter was declared, shared, replaced or loaded in a way that cannot work."""


class DataError(ParamregError, ValueError):
    """A data file is missing, malformed or ambiguous."""


class CheckpointError(ParamregError, ValueError):
    """Saved state cannot be written or read, or does not fit what it is loaded into."""


class TrainingError(ParamregError, RuntimeError):
    """Training cannot continue."""


class MissingExtraError(ParamregError, ImportError):
    """An optional dependency is not installed."""


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known word, or lists the known words."""
    known = list(known)
    nearest = difflib.get_close_matches(str(word), known, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from {list_names(known, most=20)}." if known else "There are none."


def list_names(names: Iterable[str], most: int = 8) -> str:
    """Quote the first few names and count the rest."""
    names = list(names)
    listed = ", ".join(map(repr, names[:most]))
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). In a clone of "
            f'paramreg, install the {extra!r} extra: pip install ".[{extra}]"'
        ) from error
