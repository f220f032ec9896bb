"""The manual's examples work, and its links lead somewhere.

A page's ``python`` blocks run in order, in one namespace, in an empty folder. A ``yaml`` block
with a ``task`` section must load. Fence a fragment that cannot run as ``py``.
"""

import re
import shlex
import sys
import textwrap
import types
from pathlib import Path

import pytest

from paramreg.cli import main
from paramreg.experiment import load_experiment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """Each block, after as many blank lines as make its line numbers those of the page."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3])
        for match in FENCE.finditer(text)
        if match[2] == language
    ]


def configs(page):
    """The blocks that are whole configs and name no module of the reader's."""
    whole = [text for text in blocks(page, "yaml") if re.search("^task:", text, re.MULTILINE)]
    own = re.compile(r"type: (?!torch\.)[\w.]+:\w")
    return [text for text in whole if not own.search(text) and "..." not in text]


def pages_with(examples):
    pages = [page for page in PAGES if examples(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with(lambda page: blocks(page, "python"))
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real module, since attrs and pickle look a class's module up by name.
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for source in blocks(page, "python"):
        exec(compile(source, str(page), "exec"), vars(module))


@pages_with(configs)
def test_yaml_examples_load(page, tmp_path):
    for text in configs(page):
        (tmp_path / page.name).write_text(text, encoding="utf-8")
        load_experiment(tmp_path / page.name)


@pytest.mark.slow
def test_the_tours_commands_run_on_its_config(tmp_path, monkeypatch):
    tour = ROOT / "docs" / "tour.md"
    monkeypatch.chdir(tmp_path)
    Path("tour.yaml").write_text(configs(tour)[0], encoding="utf-8")
    for line in filter(None, "".join(blocks(tour, "sh")).splitlines()):
        uncompiled = ["train.backend=torch"] if line.startswith("paramreg train") else []
        assert main(shlex.split(line, comments=True)[1:] + uncompiled) == 0, line
    assert Path("runs/sharded/result.json").exists()


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages_with(Path.exists)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), f"{page.name} links to {target}"
        assert not anchor or anchor in anchors(linked), f"{page.name} links to {target}#{anchor}"
