"""docs/config.md and docs/commands.md say what the classes and parsers do."""

import json
import pkgutil
import re
from pathlib import Path

import attrs
import pytest

import paramreg as pr
from paramreg import training
from paramreg.cli.arguments import make_parsers
from paramreg.experiment import reader
from paramreg.experiment.nodes import Place
from paramreg.experiment.sections import SECTIONS
from paramreg.rules import RULES
from paramreg.schedules import SCHEDULES
from paramreg.tasks import TASKS
from paramreg.training.settings import HARMLESS_CHANGES

DOCS = Path(__file__).parents[2] / "docs"
CONFIG = (DOCS / "config.md").read_text(encoding="utf-8")
COMMANDS = (DOCS / "commands.md").read_text(encoding="utf-8")


def table(heading):
    """The first two columns of the table under a heading, the second read as YAML."""
    section = re.search(rf"^#+ {heading}\n(.*?)^#", CONFIG, re.MULTILINE | re.DOTALL)[1]
    rows = re.findall(r"^\| `(\w+)` \|([^|]*)\|", section, re.MULTILINE)
    place = Place("config.md", DOCS)
    return {key: reader.parse_yaml(cell.strip(" `"), place).untyped() for key, cell in rows}


def as_documented(default):
    if default is attrs.NOTHING:
        return "required"
    if default == () or not isinstance(default, bool | int | float | str | tuple):
        return None
    return json.loads(json.dumps(default))


def defaults(cls, beyond=None):
    own = {field.alias: as_documented(field.default) for field in attrs.fields(cls) if field.init}
    common = defaults(beyond) if beyond else {}
    return {key: value for key, value in own.items() if (key, value) not in common.items()}


@pytest.mark.parametrize(
    ("heading", "cls", "beyond"),
    [
        ("data", training.Data, None),
        ("train", training.Train, None),
        ("train.shard", training.Shard, None),
        ("precision", training.Precision, None),
        ("stages", training.Stage, None),
        ("warm_start", training.WarmStart, None),
        ("Selectors", pr.Selector, None),
        ("Actions", pr.Policy, pr.Selector),
        ("Layer decay", pr.LayerDecay, None),
        ("muP", pr.MuP, None),
        ("Keys of every rule", pr.Rule, None),
    ],
)
def test_keys_and_defaults(heading, cls, beyond):
    assert table(heading) == defaults(cls, beyond)


def test_sections_rules_and_schedules():
    assert table("Sections").keys() == {"base", *SECTIONS}
    rules = {name: cls for name, cls in RULES.items() if cls is not pr.TorchRule}
    assert table("Rules") == {name: defaults(cls, pr.Rule) for name, cls in rules.items()}
    assert table("Schedules") == {name: defaults(cls) for name, cls in SCHEDULES.items()}


@pytest.mark.parametrize("name", TASKS)
def test_every_key_of_a_task_is_on_a_page_about_it(name):
    pages = [page.read_text(encoding="utf-8") for page in DOCS.glob("*.md")]
    keys = defaults(pkgutil.resolve_name(TASKS[name]))
    missing = [[key for key in keys if f"`{key}`" not in page] for page in pages if name in page]
    assert min(missing, key=len) == []


def test_limits():
    limits = re.findall(r"\| ([0-9,]+) \|$", CONFIG, re.MULTILINE)
    assert limits == [f"{n:,}" for n in (reader.MAX_SIZE, reader.MAX_VALUES, reader.MAX_DEPTH)]


def test_harmless_changes():
    row = re.search(r"^\|(.*)\| always \|$", COMMANDS, re.MULTILINE)[1]
    assert set(re.findall(r"`(\w+\.[\w.]+)`", row)) == HARMLESS_CHANGES


@pytest.mark.parametrize("name", make_parsers()[1])
def test_options(name):
    usage = make_parsers()[1][name].format_usage()
    synopsis = re.search(rf"^paramreg {name} .*", COMMANDS, re.MULTILINE)[0]
    assert set(re.findall(r"--[\w-]+", synopsis)) == set(re.findall(r"--[\w-]+", usage))
