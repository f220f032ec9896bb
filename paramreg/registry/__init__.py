"""One record per parameter, and the policies that refine the records."""

from paramreg.registry import init
from paramreg.registry.info import ParamInfo
from paramreg.registry.layer_decay import LayerDecay
from paramreg.registry.mup import MuP
from paramreg.registry.policies import Policy
from paramreg.registry.registry import Registry
from paramreg.registry.selectors import Selector

__all__ = [
    "LayerDecay",
    "MuP",
    "ParamInfo",
    "Policy",
    "Registry",
    "Selector",
    "init",
]
