"""A policy that gives earlier layers a lower learning rate."""

import re
from collections.abc import Callable
from typing import Any

import attrs

from paramreg.errors import ConfigError, suggest
from paramreg.registry.info import ParamInfo
from paramreg.registry.names import as_strings, dotted
from paramreg.schedules import is_number


def _as_layers(value: Any) -> tuple[str, ...]:
    return tuple(map(dotted, as_strings(value)))


def _compile(layer: str) -> re.Pattern[str]:
    pieces = [re.escape(piece).replace(r"\*", ".*") for piece in re.split(r"\{\w*\}", layer)]
    return re.compile(r"(\d+)".join(pieces) + r"(?:\.|$)")


@attrs.frozen
class LayerDecay:
    """Multiply ``lr_scale`` by ``decay`` once for each layer between a parameter and the output.

    The last layer gets ``decay``, the one before it ``decay ** 2``, and whatever lies in no
    layer, such as the head, is left alone. A tied parameter belongs to its earliest layer.

    Args:
        decay: The factor between neighbouring layers.
        layers: Scopes, from input to output. ``{i}`` stands for each number found there, in
            rising order, and may be used more than once; ``*`` stands for anything.
        optional: Allow an entry of ``layers`` to match nothing.
    """

    decay: float = attrs.field()
    layers: tuple[str, ...] = attrs.field(converter=_as_layers)
    optional: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not (is_number(self.decay) and 0 < self.decay <= 1):
            raise ConfigError(
                f"LayerDecay: decay must be a number above 0 and at most 1, got {self.decay!r}."
            )
        if not self.layers:
            raise ConfigError("LayerDecay: layers must name a scope, such as 'blocks.{i}'.")

    def factors(self, records: list[ParamInfo]) -> dict[ParamInfo, float]:
        """Return the learning rate factor of each record that belongs to a layer."""
        places: dict[ParamInfo, tuple[int, ...]] = {}
        for index, layer in enumerate(self.layers):
            pattern = _compile(layer)
            hits = [(i, hit) for i in records for hit in map(pattern.match, i.names) if hit]
            if not hits and not self.optional:
                scopes = {re.sub(r"\b\d+\b", "{i}", i.name.rpartition(".")[0]) for i in records}
                raise ConfigError(
                    f"the layer {layer!r} holds no parameter. {suggest(layer, sorted(scopes))}"
                )
            for info, hit in hits:
                place = (index, *map(int, hit.groups()))
                places[info] = min(place, places.get(info, place))
        from_the_output = sorted(set(places.values()), reverse=True)
        depths = {place: depth for depth, place in enumerate(from_the_output, 1)}
        return {info: self.decay ** depths[place] for info, place in places.items()}

    def map_reals(self, change: Callable[[Any], Any]) -> "LayerDecay":
        """Return this policy unchanged, since it has no schedules."""
        return self
