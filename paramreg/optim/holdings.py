"""The class in which pickles of release 0.1.0 keep an optimizer's records."""

from typing import Any

from paramreg.registry import ParamInfo, released
from paramreg.registry.decisions import Decision


class Holdings:
    """Unpickled, and then read once by ``RegistryOptimizer.__setstate__``."""

    _set_aside: dict[ParamInfo, tuple[Any, str, frozenset[str]]]

    def decisions(self) -> dict[ParamInfo, Decision]:
        """The optimizer's own decision for each of its parameters."""
        pairs = self._set_aside.items()
        return {info: released.decision(*facts, info.declaration) for info, facts in pairs}
