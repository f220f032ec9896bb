"""How names and tags are spelt."""

import re
from collections.abc import Container, Iterable

from paramreg.errors import ConfigError, RegistryError

_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def dotted(name: str) -> str:
    """Spell a name with dots, and with no separator at either end."""
    if not isinstance(name, str):
        raise RegistryError(f"A name must be a string such as 'encoder.fc1', got {name!r}.")
    return name.replace("/", ".").strip(".")


def join(scope: str, name: str) -> str:
    """Join two dotted names, either of which may be empty."""
    return f"{scope}.{name}" if scope and name else scope or name


def is_within(name: str, scope: str) -> bool:
    """Whether ``scope`` is made of the leading components of ``name``."""
    return not scope or name == scope or name.startswith(scope + ".")


def as_strings(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Read one string, several or none."""
    if value is None:
        return ()
    items = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, str) and item for item in items):
        raise ConfigError(f"Expected a non-empty string or a list of them, got {value!r}.")
    return items


def as_tags(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Read one tag, several or none."""
    tags = as_strings(value)
    for tag in tags:
        if tag != tag.lower():
            raise ConfigError(f"Tags are lower-case: write {tag.lower()!r}, not {tag!r}.")
    return tags


def without_wrappers(name: str, known: Container[str]) -> str:
    """The ``known`` name that a compiled, checkpointed or DDP-wrapped model's name stands for.

    A name that is known as it is, or in no form, is returned unchanged.
    """
    bare = _WRAPPERS.sub("", name)
    while bare not in known and bare.startswith("module."):
        bare = bare.removeprefix("module.")
    inner = bare.replace(".module.", ".")
    return next((form for form in (name, bare, inner) if form in known), name)
