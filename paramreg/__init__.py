"""A declarative parameter registry for PyTorch: a rule per parameter, one fused step."""

import importlib
from typing import TYPE_CHECKING, Any

from paramreg._compat.importer import install as _install_moved_names
from paramreg._compat.moved import MOVED as _MOVED

if TYPE_CHECKING:
    from paramreg import errors, schedules
    from paramreg.experiment import load_optimizer
    from paramreg.model import ModelHelper, brew, initialize
    from paramreg.optim import RegistryOptimizer, recomputed_batch_norm
    from paramreg.registry import (
        LayerDecay,
        MuP,
        ParamInfo,
        Policy,
        Registry,
        Selector,
        init,
    )
    from paramreg.rules import (
        FTRL,
        LAMB,
        LARS,
        SGD,
        SOAP,
        Adadelta,
        Adafactor,
        Adagrad,
        Adam,
        AdamW,
        AdEMAMix,
        Lion,
        Muon,
        Prodigy,
        RMSprop,
        RowWiseAdagrad,
        Rule,
        ScheduleFreeAdamW,
        State,
        TorchRule,
        modifiers,
        ops,
    )
    from paramreg.training import Task, Trainer
    from paramreg.weights import load_weights, save_weights

_install_moved_names(_MOVED)

# Names are imported on first use, so that `paramreg --help` does not wait for torch.
_NAMES_BY_PACKAGE = {
    "experiment": "load_optimizer",
    "model": "ModelHelper brew initialize",
    "optim": "RegistryOptimizer recomputed_batch_norm",
    "registry": "LayerDecay MuP ParamInfo Policy Registry Selector init",
    "rules": "FTRL LAMB LARS SGD SOAP Adadelta Adafactor Adagrad Adam AdamW AdEMAMix Lion Muon "
    "Prodigy RMSprop RowWiseAdagrad Rule ScheduleFreeAdamW State TorchRule modifiers ops",
    "training": "Task Trainer",
    "weights": "load_weights save_weights",
}
_PACKAGE_OF = {
    name: package for package, names in _NAMES_BY_PACKAGE.items() for name in names.split()
}
_MODULES = ("errors", "schedules")

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "LayerDecay",
    "Lion",
    "ModelHelper",
    "MuP",
    "Muon",
    "ParamInfo",
    "Policy",
    "Prodigy",
    "RMSprop",
    "Registry",
    "RegistryOptimizer",
    "RowWiseAdagrad",
    "Rule",
    "ScheduleFreeAdamW",
    "Selector",
    "State",
    "Task",
    "TorchRule",
    "Trainer",
    "brew",
    "errors",
    "init",
    "initialize",
    "load_optimizer",
    "load_weights",
    "modifiers",
    "ops",
    "recomputed_batch_norm",
    "save_weights",
    "schedules",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _PACKAGE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_PACKAGE_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
