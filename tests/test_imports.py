"""The package's modules import each other without cycles."""

import graphlib

import pytest


def test_there_are_no_import_cycles():
    """Imports inside functions and under ``TYPE_CHECKING`` count too."""
    graph = pytest.importorskip("grimp").build_graph("paramreg", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "paramreg.training.loop.run" in imports["paramreg.training.trainer"]
    graphlib.TopologicalSorter(imports).prepare()  # raises with the modules of a cycle
