"""Parsing and normalising parameter names and tags."""

import re
from collections.abc import Container, Iterable

from paramreg.errors import ConfigError, RegistryError

_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def dotted(name: str) -> str:
    """Replace slashes by dots, and strip dots from both ends."""
    if not isinstance(name, str):
        raise RegistryError(f"A name must be a string such as 'encoder.fc1', got {name!r}.")
    return name.replace("/", ".").strip(".")


def join(scope: str, name: str) -> str:
    """Join two dotted names, either of which may be empty."""
    return f"{scope}.{name}" if scope and name else scope or name


def is_within(name: str, scope: str) -> bool:
    """Whether ``name`` is ``scope`` itself or lies inside it."""
    return not scope or name == scope or name.startswith(scope + ".")


def as_strings(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Convert None, a string or several strings to a tuple."""
    if value is None:
        return ()
    items = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, str) and item for item in items):
        raise ConfigError(f"Expected a non-empty string or a list of them, got {value!r}.")
    return items


def as_tags(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Convert None, a tag or several tags to a tuple."""
    tags = as_strings(value)
    for tag in tags:
        if tag != tag.lower():
            raise ConfigError(f"Tags are lower-case: write {tag.lower()!r}, not {tag!r}.")
    return tags


def without_wrappers(name: str, known: Container[str]) -> str:
    """Remove the prefixes of DDP, ``torch.compile`` and checkpoint wrappers from a name.

    The name is returned unchanged if it is already ``known``, or if removing them does not make it
    so.
    """
    bare = _WRAPPERS.sub("", name)
    while bare not in known and bare.startswith("module."):
        bare = bare.removeprefix("module.")
    inner = bare.replace(".module.", ".")
    return next((form for form in (name, bare, inner) if form in known), name)
