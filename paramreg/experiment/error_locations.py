"""Find the line of a config that an error is about, from the error's ``key``."""

import contextlib
import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from paramreg.errors import ConfigError, ParamregError
from paramreg.experiment.nodes import LocatedError, Node
from paramreg.experiment.plain import leaves


def locate_constructor_error(error: Exception, node: Node, key: str) -> LocatedError:
    """Add the file and line to a constructor's error. ``node`` holds the arguments at ``key``."""
    # The validators of attrs pass more than a message.
    message = str(error.args[0] if error.args else error)
    inner, found = node.nearest(getattr(error, "key", "") or _validated_field(error))
    return found.place.error(message, ".".join(filter(None, [key, inner])))


@contextlib.contextmanager
def locating_errors(document: Node, resolved: Mapping[str, Any]) -> Iterator[None]:
    """Put the file, line and key in front of errors that are about a setting."""
    try:
        yield
    except LocatedError:
        raise
    except ParamregError as error:
        key, node = document.nearest(error.key or _key_of_missing_file(error, resolved))
        if key:
            message = str(error).removeprefix(f"{key.rpartition('.')[0]}: ")
            error.args = node.place.error(message, "" if message.startswith(key) else key).args
        elif isinstance(error, ConfigError):
            error.args = document.place.error(str(error)).args
        raise


def _validated_field(error: Exception) -> str:
    """Return the name of the field whose attrs validator raised the error, or an empty string."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        for name in code.co_varnames[: code.co_argcount]:
            if isinstance(field := frame.f_locals.get(name), attrs.Attribute):
                return field.alias or field.name
    return ""


def _key_of_missing_file(error: BaseException | None, resolved: Mapping[str, Any]) -> str:
    """If the error was caused by a missing file, return the key of the setting that names it."""
    while error and not isinstance(error, FileNotFoundError):
        error = error.__cause__
    if isinstance(error, FileNotFoundError) and error.filename:
        missing = os.path.abspath(error.filename)
        return next((key for key, value in leaves(resolved) if value == missing), "")
    return ""
