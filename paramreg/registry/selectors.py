"""Selects parameters by name, tag, number of dimensions, module or whether they are trained."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from paramreg.errors import ConfigError, list_names, suggest
from paramreg.registry.info import ParamInfo
from paramreg.registry.names import as_strings, as_tags


def _as_globs(value: Any) -> tuple[str, ...]:
    return tuple(glob.replace("/", ".") for glob in as_strings(value))


def _as_regex(value: Any) -> str | None:
    try:
        return None if value is None else re.compile(value).pattern
    except (re.error, TypeError) as error:
        raise ConfigError(f"regex {value!r} is not a regular expression: {error}.") from error


def _as_ndims(value: Any) -> tuple[int, ...]:
    ndims = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(type(ndim) is int and ndim >= 0 for ndim in ndims):
        raise ConfigError(f"ndim must be a non-negative integer or a list of them, got {value!r}.")
    return ndims


def _as_class_names(value: Any) -> tuple[str, ...]:
    kinds = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return as_strings([kind.__name__ if isinstance(kind, type) else kind for kind in kinds])


def _as_bool(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"trainable must be true or false, got {value!r}.", key="trainable")
    return value


def _as_exclusion(value: Any) -> "tuple[str, ...] | Selector":
    if isinstance(value, Mapping):
        return Selector.from_fields(value)
    return value if isinstance(value, Selector) else _as_globs(value)


def _criterion(converter: Any) -> Any:
    return attrs.field(default=None, converter=attrs.converters.optional(converter))


@functools.lru_cache(maxsize=256)
def _compile(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")


@attrs.frozen(kw_only=True, repr=False)
class Selector:
    """Selects the parameters that satisfy all the given fields. With no fields, it selects all.

    Args:
        name: Globs. One of them must match a whole name or alias. ``*`` also matches dots.
        regex: A pattern to be found anywhere in a name or alias.
        tags: The parameter has any of these.
        ndim: It has one of these numbers of dimensions.
        module: It lies within a module of one of these class names, base classes included.
        trainable: True selects trained parameters. False selects frozen and computed ones.
        exclude: Globs, or another selector. What they match, by any alias, is left out.
    """

    name: tuple[str, ...] | None = _criterion(_as_globs)
    regex: str | None = _criterion(_as_regex)
    tags: tuple[str, ...] | None = _criterion(as_tags)
    ndim: tuple[int, ...] | None = _criterion(_as_ndims)
    module: tuple[str, ...] | None = _criterion(_as_class_names)
    trainable: bool | None = _criterion(_as_bool)
    exclude: "tuple[str, ...] | Selector | None" = _criterion(_as_exclusion)

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> "Selector":
        """Make a selector, with a hint if a field is misspelt."""
        known = attrs.fields_dict(Selector)
        for field in fields:
            if field not in known:
                raise ConfigError(f"A selector has no field {field!r}. {suggest(field, known)}")
        return Selector(**fields)

    def matches(
        self, info: ParamInfo, tags: frozenset[str] | None = None, trainable: bool | None = None
    ) -> tuple[str, ...]:
        """Return the names of ``info`` that match. ``tags`` and ``trainable`` override its own."""
        tags = info.tags if tags is None else tags
        trainable = info.trainable if trainable is None else trainable
        if self.trainable not in (None, trainable):
            return ()
        if self.tags is not None and tags.isdisjoint(self.tags):
            return ()
        if self.ndim is not None and info.param.ndim not in self.ndim:
            return ()
        if self._excludes(info, tags, trainable):
            return ()
        return tuple(name for name in info.names if self._accepts(info, name))

    def _excludes(self, info: ParamInfo, tags: frozenset[str], trainable: bool) -> bool:
        if isinstance(self.exclude, Selector):
            return bool(self.exclude.matches(info, tags, trainable))
        return self.exclude is not None and any(map(_compile(self.exclude).match, info.names))

    def _accepts(self, info: ParamInfo, name: str) -> bool:
        classes = info.keys.get(name) or info.keys[info.name]
        return bool(
            (self.name is None or _compile(self.name).match(name))
            and (self.regex is None or re.search(self.regex, name))
            and (self.module is None or not classes.isdisjoint(self.module))
        )

    def hint(self, records: list[ParamInfo]) -> str:
        """Explain why none of ``records`` matches."""
        if not records:
            return "The model has no parameters."
        names = [name for info in records for name in info.names]
        tags = sorted({tag for info in records for tag in info.tags})
        classes = sorted({c for info in records for around in info.keys.values() for c in around})
        if self.tags and not set(self.tags) & set(tags):
            return f"Nothing is tagged {list_names(self.tags)}. {suggest(self.tags[0], tags)}"
        if self.module and not set(self.module) & set(classes):
            return f"No module is a {list_names(self.module)}. {suggest(self.module[0], classes)}"
        if self.trainable is not None and all(i.trainable != self.trainable for i in records):
            return "Every parameter is frozen." if self.trainable else "Nothing is frozen."
        if self.name and not any(map(_compile(self.name).match, names)):
            glob = self.name[0]
            for wider in (f"{glob}.*", f"*.{glob}", f"*.{glob}.*"):
                if any(map(_compile((wider,)).match, names)):
                    return f"A glob must match the whole name. Did you mean {wider!r}?"
            return f"No name matches {glob!r}. {suggest(glob, names)}"
        return f"The fields must all hold at once. The parameters are {list_names(names)}."

    def _describe(self, fields: Iterable[str]) -> str:
        values = {field: getattr(self, field) for field in fields}
        return ", ".join(
            f"{field}={value[0] if isinstance(value, tuple) and len(value) == 1 else value!r}"
            for field, value in values.items()
            if value != attrs.fields_dict(type(self))[field].default
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._describe(attrs.fields_dict(type(self)))})"
