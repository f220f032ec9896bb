"""The exceptions paramreg raises on purpose, and help with wording them."""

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
    """A problem the user can mend. The command line prints these without a traceback.

    ``key`` is the path of the setting at fault, such as ``"betas[0]"`` or ``"train.steps"``,
    counted from the object that raised. It is empty if no one setting is.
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
    """A run cannot go on."""


class MissingExtraError(ParamregError, ImportError):
    """An optional dependency is not installed."""


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or else lists them."""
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
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). In a clone of "
            f'paramreg, install the {extra!r} extra: pip install ".[{extra}]"'
        ) from error
