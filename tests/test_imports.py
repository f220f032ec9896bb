"""The package's modules import each other without cycles, and write to no other's globals."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "paramreg"


def test_there_are_no_import_cycles():
    """Imports inside functions and under ``TYPE_CHECKING`` count too."""
    graph = pytest.importorskip("grimp").build_graph("paramreg", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "paramreg.training.loop.run" in imports["paramreg.training.trainer"]
    graphlib.TopologicalSorter(imports).prepare()  # raises with the modules of a cycle


def writes_to_imported_names(source):
    """Return the attributes that this code sets on what it has imported from the package."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and "paramreg" in n.module]
    imported = {alias.asname or alias.name for node in imports for alias in node.names}
    owners = [n for n in nodes if isinstance(n, ast.Attribute) and not isinstance(n.ctx, ast.Load)]
    return [ast.unparse(n) for n in owners if ast.unparse(n.value) in imported]


def test_no_module_writes_to_the_globals_of_another():
    example = "from paramreg.training import ranks\nranks.in_fit = True"
    assert writes_to_imported_names(example) == ["ranks.in_fit"]
    found = {
        str(path): writes_to_imported_names(path.read_bytes()) for path in PACKAGE.rglob("*.py")
    }
    assert not {name: writes for name, writes in found.items() if writes}
