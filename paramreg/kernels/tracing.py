"""Recording the arithmetic of a rule and its modifiers by running them once on symbolic values."""

import contextlib
import functools
import linecache
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paramreg.errors import ConfigError, suggest
from paramreg.kernels.layout import StateField
from paramreg.rules import Rule, ops
from paramreg.rules.base import ADDED_FIELDS, parts_of
from paramreg.rules.expression import NUMBERED, Expr, Per, as_number, in_order
from paramreg.rules.fields import added_fields
from paramreg.rules.hyperparameters import Hyperparameters
from paramreg.rules.modifier import Modifier
from paramreg.rules.new_elements import STATE_KEYS

_LANGUAGE = {__file__, ops.__file__, str(Path(ops.__file__).with_name("expression.py"))}
_REDUCED_BY = {
    Per.ROW: "ops.row_mean",
    Per.COLUMN: "ops.column_mean",
    Per.TENSOR: "ops.sum, mean, max or norm",
    Per.RULE: "ops.rule_sum",
}


class Tracer:
    """Runs the methods of a rule and its modifiers on symbols.

    Attributes:
        state: The value that each field has been given so far.
        scalars: The symbol for each number that the host must supply, by prefix and name.
    """

    def __init__(self, rule: Rule, state: Mapping[StateField, Expr]) -> None:
        self._rule, self._parts = rule, parts_of(rule)
        self._modifiers = [prefix for prefix in self._parts if prefix]
        self.state = dict(state)
        self.scalars: dict[tuple[str, str], Expr] = {}

    def scalar(self, prefix: str, name: str) -> Expr:
        """Return the symbol for a number that the host supplies."""
        return self.scalars.setdefault((prefix, name), Expr("scalar", label=len(self.scalars)))

    def new_value(self, param: Expr, grad: Expr, active: Expr | None) -> Expr:
        """Trace one step. Where ``active`` is false, the element is outside the capacity mask."""
        grad = grad * (Expr("factor") * self.scalar("", "grad_scale"))
        if self._rule.clip_value is not None:
            clip = self.scalar("", "clip_value")
            grad = ops.where(clip > 0, ops.clamp(grad, -clip, clip), grad)
        # Under `maximize`, modifiers see the negated gradient, as if the rule minimized.
        ascends = self._modifiers and getattr(self._rule, "maximize", False) is True
        descended = -grad if ascends else grad
        for prefix in self._having("on_gradient"):
            descended = self._call(prefix, "on_gradient", descended, param)
        value = self._call("", "update", param, -descended if ascends else descended)
        if self._having("on_step") or self._having("on_decay"):
            value = self._with_modified_step(value, param, descended)

        fills = self._rule.masked_out_value is not None
        held = self.scalar("", "masked_out_value") if fills else param
        value = value if active is None else ops.where(active, value, held)
        for prefix in self._having("on_value"):
            modified = self._call(prefix, "on_value", value)
            value = modified if active is None else ops.where(active, modified, held)
        return value

    def averaged_value(self, param: Expr) -> Expr | None:
        """Return the averaged weight of the last modifier that keeps one, else of the rule."""
        for prefix in reversed(self._parts):
            if (value := self._run(prefix, "averaged_value", param)) is not None:
                return as_number(value)
        return None

    def _with_modified_step(self, value: Expr, param: Expr, grad: Expr) -> Expr:
        marks = [node for node in in_order([value]) if node.op == "mul" and node.label == "decayed"]
        for prefix in () if marks else self._having("on_decay"):
            raise ConfigError(
                f"{type(self._parts[prefix]).__name__} needs a rule with decoupled weight decay, "
                f"which is marked by ops.decayed, and {self._rule!r} has none."
            )
        decayed = marks[-1] if marks else param
        step = value.args[1] if value.op == "sub" and value.args[0] is decayed else decayed - value
        for prefix in self._modifiers:
            step = self._call(prefix, "on_step", step, grad, param)
            decayed = self._call(prefix, "on_decay", decayed, step, param)
        return decayed - step

    def _having(self, method: str) -> list[str]:
        """Return the prefixes of the modifiers that define this method."""
        default = getattr(Modifier, method)
        return [p for p in self._modifiers if getattr(self._parts[p], method) is not default]

    def _call(self, prefix: str, method: str, *arguments: Expr) -> Expr:
        result, title = self._run(prefix, method, *arguments), self._title(prefix, method)
        if not isinstance(result, Expr):
            raise ConfigError(f"{title} must return the element's new value, got {result!r}.")
        if prefix:
            written = (value for field, value in self.state.items() if field.prefix == prefix)
            given = set(in_order(arguments))
            if any(n.op == "rule_sum" and n not in given for n in in_order([result, *written])):
                raise ConfigError(f"{title}: only a rule can use ops.rule_sum.")
        return as_number(result)

    def _run(self, prefix: str, method: str, *arguments: Expr) -> Any:
        """Trace a method twice, to find those that would freeze a changing value into the code."""
        part, before, traces = self._parts[prefix], dict(self.state), []
        for _ in range(2):
            self.state.update(before)
            with _naming_the_line(self._title(prefix, method)):
                result = getattr(part, method)(
                    *arguments, _State(self, prefix), _Hyper(self, prefix, part)
                )
            traces.append([result, *self.state.values()])
        if not _are_equal_graphs(*traces):
            raise ConfigError(
                f"{self._title(prefix, method)} gave different arithmetic when it was traced "
                "twice. It does not run at each step, so a value such as random.gauss() would "
                "become a constant. Use ops.normal() or ops.uniform() for random numbers, and "
                "scalars() for other numbers that change."
            )
        return result

    def _title(self, prefix: str, method: str) -> str:
        return f"{type(self._parts[prefix]).__name__}.{method}"


def _are_equal_graphs(first: list[Any], second: list[Any]) -> bool:
    @functools.cache
    def description(node: Expr) -> int:
        """Give equal subgraphs the same number."""
        label = node.label
        if node.op == "constant":
            label = repr(label)  # NaN does not equal itself
        elif node.op in (*NUMBERED, "on_matrices"):  # each trace may define its own function
            label = None
        return known.setdefault((node.op, label, *map(description, node.args)), len(known))

    known: dict[Any, int] = {}
    ours, theirs = ([description(x) for x in xs if isinstance(x, Expr)] for xs in (first, second))
    return ours == theirs


@contextlib.contextmanager
def _naming_the_line(title: str) -> Iterator[None]:
    """Turn a mistake in traced code into a ``ConfigError`` that quotes the line."""
    try:
        yield
    except (ConfigError, AttributeError, TypeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename not in (*_LANGUAGE, contextlib.__file__)]
        problem, place = str(error), ""
        if isinstance(getattr(error, "obj", None), Expr):
            name = getattr(error, "name", "")
            problem = f"An element has no {name!r}; use paramreg.ops. {suggest(name, ops.__all__)}"
        if own:
            line = linecache.getline(own[-1].filename, own[-1].lineno or 0).strip()
            place = f"\n  {Path(own[-1].filename).name}, line {own[-1].lineno}: {line}"
        raise ConfigError(f"{title}: {problem}{place}") from error


class _State:
    """What traced code sees as ``state``: the fields of its own rule or modifier."""

    def __init__(self, tracer: Tracer, prefix: str) -> None:
        fields = {field.name: field for field in tracer.state if field.prefix == prefix}
        if not prefix:  # a rule also reads what NewElements keeps for it
            fields |= {f.key: f for f in tracer.state if f.key in STATE_KEYS.values()}
        vars(self).update({" values": tracer.state, " fields": fields})

    def _find(self, name: str, error: type[Exception]) -> StateField:
        fields = vars(self)[" fields"]
        if name not in fields:
            raise error(
                f"state.{name} is used, which initial_state() does not declare, or only with a "
                f"shape for ops.on_matrices. {suggest(name, fields)}"
            )
        return fields[name]

    def __getattr__(self, name: str) -> Expr:
        return vars(self)[" values"][self._find(name, AttributeError)]

    def __setattr__(self, name: str, value: Any) -> None:
        field, value = self._find(name, ConfigError), as_number(value)
        assert field.per is not None
        if value.per & ~field.per:
            raise ConfigError(
                f"state.{name} has one number for each {field.per.name.lower()}, and is given one "
                f"for each {value.per.name.lower()}. It can depend on those only by "
                f"{_REDUCED_BY[field.per]}."
            )
        vars(self)[" values"][field] = value


class _Hyper:
    """What traced code sees as ``hyper``: floats become symbols, and other fields do not."""

    def __init__(self, tracer: Tracer, prefix: str, part: Hyperparameters) -> None:
        self.__tracer, self.__prefix, self.__part = tracer, prefix, part

    def __getattr__(self, name: str) -> Any:
        part = self.__part
        if name in part.reals():
            return self.__symbols(name, part.reals()[name])
        is_storage = name in ADDED_FIELDS and name in added_fields(type(part))
        is_fixed = hasattr(part, name) and not callable(getattr(part, name)) and not is_storage
        is_derived = isinstance(getattr(type(part), name, None), property)
        if is_derived or (is_fixed and name == "min_capacity"):
            raise ConfigError(f"hyper.{name} cannot be read here; pass it through scalars().")
        return getattr(part, name) if is_fixed else self.__symbols(name, 0.0)

    def __symbols(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self.__symbols(f"{name}[{i}]", part) for i, part in enumerate(value))
        return None if value is None else self.__tracer.scalar(self.__prefix, name)


def scalar_values(rule: Rule, step: int, names: Mapping[tuple[str, str], Any]) -> list[float]:
    """Return the named scalars at a parameter's ``step``, for a rule that holds no schedules."""
    parts, values = parts_of(rule), {}
    for prefix, part in parts.items():
        values[prefix] = _flattened(part.reals()) | part.scalars(step)
    for prefix, name in names:
        if name not in values[prefix]:
            hint = suggest(name, filter(str.isidentifier, values[prefix]))
            raise ConfigError(
                f"{type(parts[prefix]).__name__} reads hyper.{name}, which is neither a field nor "
                f"a key of scalars(). {hint}"
            )
    return [values[prefix][name] for prefix, name in names]


def _flattened(reals: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(reals)
    for name, value in reals.items():
        if isinstance(value, tuple):
            flat |= _flattened({f"{name}[{i}]": part for i, part in enumerate(value)})
    return flat
