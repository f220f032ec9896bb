"""The update rules. Each file holds the hyperparameters, state and arithmetic of one family."""

from paramreg.rules import modifiers, ops
from paramreg.rules.adafactor import Adafactor
from paramreg.rules.adagrad import FTRL, Adagrad, RowWiseAdagrad
from paramreg.rules.adam import LAMB, Adam, AdamW
from paramreg.rules.ademamix import AdEMAMix
from paramreg.rules.base import Rule
from paramreg.rules.lion import Lion
from paramreg.rules.muon import Muon
from paramreg.rules.prodigy import Prodigy
from paramreg.rules.rmsprop import Adadelta, RMSprop
from paramreg.rules.schedule_free import ScheduleFreeAdamW
from paramreg.rules.sgd import LARS, SGD
from paramreg.rules.soap import SOAP
from paramreg.rules.state import State
from paramreg.rules.torch_rule import TorchRule

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "RULES",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "Muon",
    "Prodigy",
    "RMSprop",
    "RowWiseAdagrad",
    "Rule",
    "ScheduleFreeAdamW",
    "State",
    "TorchRule",
    "modifiers",
    "ops",
]

RULES: dict[str, type[Rule]] = {
    "adadelta": Adadelta,
    "adafactor": Adafactor,
    "adagrad": Adagrad,
    "adam": Adam,
    "adamw": AdamW,
    "ademamix": AdEMAMix,
    "ftrl": FTRL,
    "lamb": LAMB,
    "lars": LARS,
    "lion": Lion,
    "muon": Muon,
    "prodigy": Prodigy,
    "rmsprop": RMSprop,
    "row_wise_adagrad": RowWiseAdagrad,
    "schedule_free_adamw": ScheduleFreeAdamW,
    "sgd": SGD,
    "soap": SOAP,
    "torch_rule": TorchRule,
}
