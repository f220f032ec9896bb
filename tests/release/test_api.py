"""Every name, argument and flag of each release still exists. Additions pass, removals fail.

``api.txt`` and ``api_2.txt`` are the releases' own ``tests/public_api.txt``. Never regenerate them.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import attrs
import pytest
import torch

import paramreg as pr
from paramreg.cli.arguments import make_parsers
from paramreg.rules import RULES
from paramreg.tasks import TASKS

HERE = Path(__file__).parent
LINE = re.compile(r"(?P<name>[\w.]+)(?P<signature>\(.*\))?(?P<bases>( < \w+)*)")


def find(dotted):
    """What ``from a.b import c`` or ``a.b.c`` gives."""
    try:
        return importlib.import_module(dotted)
    except ModuleNotFoundError:
        owner, _, name = dotted.rpartition(".")
        return getattr(find(owner), name)


def released_arguments(signature):
    """The positional names in order, and every name's default as text, or None if required."""
    spec = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [*spec.posonlyargs, *spec.args]
    padding = [None] * (len(positional) - len(spec.defaults))
    pairs = zip(
        [*positional, *spec.kwonlyargs], [*padding, *spec.defaults, *spec.kw_defaults], strict=True
    )
    defaults = {argument.arg: default and ast.unparse(default) for argument, default in pairs}
    return [argument.arg for argument in positional], defaults, spec


def broken_calls(signature, function):
    """How a call written for the released signature could fail, or mean something else."""
    positional, defaults, spec = released_arguments(signature)
    now = inspect.signature(function).parameters
    kinds = {parameter.kind.name for parameter in now.values()}
    in_order = [name for name, parameter in now.items() if "POSITIONAL_" in parameter.kind.name]
    if in_order[: len(positional)] != positional:
        yield f"the positional arguments were {positional}, and are {in_order}"
    for kind, was in [("VAR_POSITIONAL", spec.vararg), ("VAR_KEYWORD", spec.kwarg)]:
        if was and kind not in kinds:
            yield f"*{was.arg} is gone"
    for name, default in defaults.items():
        if name not in now:
            yield f"{name} is gone"
        elif default is not None and repr(now[name].default) != default:
            yield f"the default of {name} was {default}, and is {now[name].default!r}"
    for name, parameter in now.items():
        is_required = parameter.default is parameter.empty and "VAR_" not in parameter.kind.name
        if is_required and name not in defaults:
            yield f"{name} is new and required"


def broken_command(name, *words):
    actions = make_parsers()[1][name]._actions
    flags = {flag for action in actions for flag in action.option_strings}
    yield from (f"{word} is gone" for word in words if word[0] == "-" and word not in flags)
    was = [word for word in words if word[0] != "-"]
    if [action.metavar for action in actions if not action.option_strings][: len(was)] != was:
        yield "its positional arguments differ"


def broken_promises(line, owner):
    """``owner`` is the class that an indented line belongs to."""
    match line.split():
        case ["command", *words]:
            yield from broken_command(*words)
        case ["config", name]:
            if not (HERE.parents[1] / "configs" / f"{name}.yaml").exists():
                yield "it is not shipped"
        case ["task", name, "=", target]:
            if find(TASKS[name].replace(":", ".")) is not find(target):
                yield "it names another class"
        case ["rule", name, "=", target]:
            if RULES[name] is not find(target):
                yield "it names another class"
        case [alias, "=", target]:
            if find(alias) is not find(target):
                yield "they differ"
        case _:
            name, signature, bases = LINE.fullmatch(line.strip()).group(1, 2, 3)
            if line.startswith(" "):
                if attrs.has(find(owner)) and name[1:] in attrs.fields_dict(find(owner)):
                    return
                if owner == "paramreg.RegistryOptimizer" and not signature:
                    getattr(pr.RegistryOptimizer(torch.nn.Linear(1, 1), pr.SGD()), name[1:])
                    return
                name = owner + name
            value = find(name)
            if signature and "Protocol" not in bases:
                yield from broken_calls(signature, value)
            for base in bases.split(" < ")[1:]:
                if base not in [cls.__name__ for cls in value.__mro__]:
                    yield f"it is no longer a {base}"


def faults(lines):
    found, owner = [], None
    for line in lines:
        if not line.startswith(" "):
            owner = re.match(r"[\w.]+", line)[0]
        try:
            problems = list(broken_promises(line, owner))
        except (AttributeError, KeyError) as error:
            problems = [repr(error)]
        where = owner + line.strip() if line.startswith(" ") else line
        found += [f"{where.partition('(')[0]}: {problem}" for problem in problems]
    return found


@pytest.mark.parametrize("snapshot", ["api.txt", "api_2.txt"])
def test_all_that_was_released_is_still_there(snapshot):
    assert faults((HERE / snapshot).read_text(encoding="utf-8").splitlines()) == []


@pytest.mark.parametrize(
    "lines",
    [
        ["paramreg.Gone()"],
        ["paramreg.data.gone.read(path)"],
        ["paramreg.Task()", "    .gone(self)"],
        ["paramreg.ops.where(a, condition, b)"],
        ["paramreg.ops.where(condition, a)"],
        ["paramreg.SGD(*, gone=1)"],
        ["paramreg.SGD(*, lr=0.5)"],
        ["paramreg.errors.DataError < KeyError"],
        ["command train CONFIG --gone"],
        ["rule sgd = paramreg.Adam"],
        ["task gone = paramreg.Task"],
        ["config gone"],
    ],
)
def test_a_break_would_be_noticed(lines):
    assert len(faults(lines)) == 1
