"""The ``predict.py`` of each task's export, which runs the exported program without paramreg."""

import importlib.resources
import re

# A script may import from those modules of paramreg.data that import nothing from paramreg.
_IMPORT = re.compile(r"^from paramreg\.data\.(\w+) import .*$", re.MULTILINE)


def script(name: str) -> str:
    """Return a script's source, with each import from paramreg replaced by that module's source."""

    def read(package: str, module: str) -> str:
        return (importlib.resources.files(package) / f"{module}.py").read_text(encoding="utf-8")

    return _IMPORT.sub(lambda match: read("paramreg.data", match[1]), read(__name__, name))
