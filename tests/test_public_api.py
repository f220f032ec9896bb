"""A change to the public API must show in review, as a change to public_api.txt.

To accept one: ``.venv/bin/python -m tests.test_public_api``. Nothing that was released may go:
tests/release/test_api.py checks that against a copy that is never regenerated.
"""

import importlib
import inspect
import pkgutil
import re
import types
from pathlib import Path

import attrs

from paramreg.cli.arguments import make_parsers
from paramreg.rules import RULES
from paramreg.tasks import TASKS

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MANUAL = "".join(page.read_text("utf-8") for page in SNAPSHOT.parents[1].glob("docs/*.md"))
DOCUMENTED = set(re.findall(r"[.`](\w+)", MANUAL))
PACKAGES = ["paramreg", "paramreg.experiment", "paramreg.training"]
# Modules that hold internals too, with the names that users are given.
NAMES_BY_MODULE = {
    "paramreg.data.cells": "category read_numbers",
    "paramreg.data.corpus": "Corpus",
    "paramreg.data.decoding": "open_bytes read_chunks read_lines read_text seekable_utf8",
    "paramreg.data.images": "Images read_images",
    "paramreg.data.labelled_text": "Example LabelledText",
    "paramreg.data.rows": "Rows stack_rows",
    "paramreg.data.tables": "Column Table read_table",
    "paramreg.data.tokens": "HashedWords pad_rows",
    "paramreg.experiment.config": "Experiment",
    "paramreg.integrations.hugging_face": "attach",
}


def is_ours(value):
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(name).startswith("paramreg")


def signature(function):
    """Without annotations, whose spelling differs between versions of Python."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # exceptions
        return ""
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub(" at 0x[0-9a-f]+", "", str(bare))


def public_names(module):
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    return sorted(name for name in own if not name.startswith("_"))


def members(cls):
    """What the class adds to its public bases, as far as the manual speaks of it."""
    names = (
        {field.name for field in attrs.fields(cls) if not field.init} if attrs.has(cls) else set()
    )
    owners = [c for c in cls.__mro__ if c is cls or (is_ours(c) and c.__name__.startswith("_"))]
    for owner in owners:
        names |= {
            k for k, v in vars(owner).items() if not isinstance(v, types.MemberDescriptorType)
        }
    return sorted(name for name in names & DOCUMENTED if not name.startswith("_"))


def describe(name, value, seen):
    if id(value) in seen:
        yield f"{name} = {seen[id(value)]}"
        return
    seen[id(value)] = name
    if inspect.ismodule(value):
        for key in public_names(value):
            yield from describe(f"{name}.{key}", getattr(value, key), seen)
    elif inspect.isclass(value):
        shown = [b for b in value.__bases__ if issubclass(b, Exception) or not is_ours(b)]
        bases = "".join(f" < {base.__name__}" for base in shown if base is not object)
        yield f"{name}{signature(value)}{bases}"
        for key in members(value):
            member = getattr(value, key, None)
            yield f"    .{key}{signature(member) if inspect.isroutine(member) else ''}"
    else:
        yield f"{name}{signature(value) if callable(value) else ''}"


def current_api():
    lines, seen = [], {}
    for package in PACKAGES:
        lines += describe(package, importlib.import_module(package), seen)
    for module, names in NAMES_BY_MODULE.items():
        for name in names.split():
            lines += describe(f"{module}.{name}", pkgutil.resolve_name(f"{module}:{name}"), seen)
    for name, reference in sorted(TASKS.items()):
        task = pkgutil.resolve_name(reference)
        lines.append(f"{reference.replace(':', '.')}{signature(task)}")
        lines.append(f"task {name} = {reference.replace(':', '.')}")
    lines += [f"rule {name} = {seen[id(rule)]}" for name, rule in sorted(RULES.items())]
    lines += [f"config {path.stem}" for path in sorted(SNAPSHOT.parents[1].glob("configs/*.yaml"))]
    for name, parser in make_parsers()[1].items():
        words = [" ".join(action.option_strings) or action.metavar for action in parser._actions]
        lines.append(f"command {name} {' '.join(words)}")
    return lines


def test_the_public_api_is_the_one_on_record():
    assert current_api() == SNAPSHOT.read_text(encoding="utf-8").splitlines(), __doc__


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in current_api()), encoding="utf-8")
