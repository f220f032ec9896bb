"""Draws or reads the initial value of a declared parameter."""

import contextlib
import contextvars
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from paramreg.errors import ConfigError, RegistryError
from paramreg.registry import init
from paramreg.registry.caffe2 import filler_advice
from paramreg.weights.sources import WeightSource, map_key

_MAX_HINTS = 3
_skips_files = contextvars.ContextVar("skips_files", default=False)


@contextlib.contextmanager
def skipping_external_files() -> Iterator[None]:
    """Leave ``External`` parameters unfilled instead of reading their files.

    This is for building a model whose saved weights are about to be loaded.
    """
    token = _skips_files.set(True)
    try:
        yield
    finally:
        _skips_files.reset(token)


def as_initializer(name: str, given: Any) -> init.Initializer | None:
    """Accept an initializer, or the class of one that needs no arguments."""
    if (
        isinstance(given, type)
        and issubclass(given, init.Initializer)
        and given is not init.Constant
    ):
        return given()
    if not isinstance(given, init.Initializer | None):
        raise ConfigError(
            f"The initializer of {name!r} must be one such as init.Normal(0.02), "
            f"init.Constant(0) or init.External(tensor), got {given!r}. "
            f"{filler_advice(given)}".strip()
        )
    return given


def draw(
    initializer: init.Initializer, seed: int, name: str, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Draw on the CPU, so that the value is the same whichever device it is for."""
    value = torch.empty(shape, dtype=dtype, device="cpu")
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    generator = torch.Generator("cpu").manual_seed(int.from_bytes(digest, "little"))
    try:
        if value.numel():
            initializer.fill(value, generator)
    except (ValueError, RuntimeError) as error:
        raise RegistryError(
            f"{initializer!r} cannot fill {name!r}, a {dtype} tensor of shape {shape}: {error}"
        ) from error
    return value


class ExternalReader:
    """Reads ``External`` values. It opens each source once, and collects the mismatches."""

    def __init__(self) -> None:
        self.mismatches: dict[str, str] = {}
        self._sources: dict[Any, tuple[Any, WeightSource]] = {}

    def fetch(self, external: init.External, name: str, shape: tuple[int, ...]) -> Tensor | None:
        origin = external.source
        is_file = isinstance(origin, str | os.PathLike)
        if origin is None or (is_file and _skips_files.get()):
            return None
        handle = os.fspath(origin) if is_file else id(origin)
        if handle not in self._sources:
            self._sources[handle] = origin, WeightSource(origin)  # holding the origin keeps its id
        source = self._sources[handle][1]
        key = external.key or name
        key = map_key(name, key) if isinstance(key, Mapping) else key.replace("/", ".")
        misfit = source.mismatch(name, key, shape, hint=len(self.mismatches) < _MAX_HINTS)
        if misfit:
            self.mismatches[name] = misfit
            return None
        return source.read(key)

    def report(self) -> None:
        if self.mismatches:
            raise RegistryError(
                "\n  ".join(["External values do not fit:", *self.mismatches.values()])
                + "\nIf the source has other names, give External a key."
            )
