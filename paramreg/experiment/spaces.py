"""The ranges of a sweep: overrides whose value is ``log(1e-4, 1e-2)`` or the like."""

import math
import random
import re
from pathlib import Path
from typing import Any

import attrs
import yaml

from paramreg.errors import suggest
from paramreg.experiment.nodes import Node, Place, shorten

_CALL = re.compile(r"(\w+)\s*\((.*)\)", re.DOTALL)
_EXAMPLES = {
    "log": "log(1e-4, 1e-2)",
    "uniform": "uniform(0, 0.5)",
    "int": "int(2, 8)",
    "choice": "choice(64, 128)",
}


@attrs.frozen
class Range:
    """The values that a sweep tries for one key. ``values`` are the bounds, or the choices."""

    key: str
    kind: str
    values: tuple[Any, ...]

    @property
    def size(self) -> float:
        """The number of values in the range, which is infinite for a range of floats."""
        if self.kind == "int":
            return self.values[1] - self.values[0] + 1
        return len(self.values) if self.kind == "choice" else math.inf

    def draw(self, trial: Any) -> str:
        """Sample a value for an Optuna trial, as an override. A trial always gets the same one."""
        if self.kind == "choice":
            value = trial.suggest_categorical(self.key, self.values)
        elif self.kind == "int":
            value = trial.suggest_int(self.key, *self.values)
        else:
            value = trial.suggest_float(self.key, *self.values, log=self.kind == "log")
        return f"{self.key}={value}"

    def example(self, generator: random.Random) -> Any:
        """Return a random value in the range."""
        low, high, fraction = self.values[0], self.values[-1], generator.random()
        if self.kind == "choice":
            return self.values[int(fraction * len(self.values))]
        if self.kind == "log":
            return low * (high / low) ** fraction
        return (round if self.kind == "int" else float)(low + fraction * (high - low))

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(map(str, self.values))})"


def parse_range(assignment: str) -> Range | None:
    """Parse ``key.path=kind(...)``. Return None if it is an ordinary override."""
    key, _, text = (part.strip() for part in assignment.partition("="))
    if (call := _CALL.fullmatch(text)) is None:
        return None
    place = Place(f"range {shorten(assignment, 100)!r}", Path())
    kind, inside = call[1].lower(), f"[{call[2]}]"
    if kind not in _EXAMPLES:
        raise place.error(f"There is no range called {kind!r}. {suggest(kind, _EXAMPLES)}")
    try:
        nodes = next(yaml.compose_all(inside, Loader=yaml.BaseLoader)).value
    except (yaml.YAMLError, RecursionError):
        nodes = []
    items = [inside[node.start_mark.index : node.end_mark.index] for node in nodes]
    if kind == "choice":
        if not items:
            raise place.error(f"List the values with commas between, as in {_EXAMPLES[kind]}.")
        return Range(key, kind, tuple(dict.fromkeys(items)))
    bounds: list[Any] = [Node(item, place).scalar() for item in items]
    types = (int,) if kind == "int" else (int, float)
    least = 0 if kind == "log" else -math.inf
    are_numbers = len(bounds) == 2 and all(type(bound) in types for bound in bounds)
    if not (are_numbers and least < bounds[0] < bounds[1] < math.inf):
        numbers = {"int": "integers", "log": "numbers above 0"}.get(kind, "numbers")
        raise place.error(f"Give two {numbers}, the lower first, as in {_EXAMPLES[kind]}.")
    return Range(key, kind, tuple(bounds if kind == "int" else map(float, bounds)))
