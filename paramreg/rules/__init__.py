"""Update rules: hyperparameters, state and arithmetic, a file per family."""

from paramreg.rules import modifiers, ops
from paramreg.rules.adagrad import FTRL, Adagrad, RowWiseAdagrad
from paramreg.rules.adam import LAMB, Adam, AdamW
from paramreg.rules.base import Rule
from paramreg.rules.muon import Muon
from paramreg.rules.rmsprop import Adadelta, RMSprop
from paramreg.rules.sgd import SGD
from paramreg.rules.state import State
from paramreg.rules.torch_rule import TorchRule

__all__ = [
    "FTRL",
    "LAMB",
    "RULES",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "RMSprop",
    "RowWiseAdagrad",
    "Rule",
    "State",
    "TorchRule",
    "modifiers",
    "ops",
]

RULES: dict[str, type[Rule]] = {
    "adadelta": Adadelta,
    "adagrad": Adagrad,
    "adam": Adam,
    "adamw": AdamW,
    "ftrl": FTRL,
    "lamb": LAMB,
    "muon": Muon,
    "rmsprop": RMSprop,
    "row_wise_adagrad": RowWiseAdagrad,
    "sgd": SGD,
    "torch_rule": TorchRule,
}
