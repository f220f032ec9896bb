"""Declares a model as a function that requests its parameters by name."""

from paramreg.model import brew
from paramreg.model.helper import ModelHelper
from paramreg.model.initializing import initialize

__all__ = ["ModelHelper", "brew", "initialize"]
