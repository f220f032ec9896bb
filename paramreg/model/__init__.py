"""Declares a model as a function that requests its parameters by name."""

from paramreg.model import brew
from paramreg.model.helper import ModelHelper

__all__ = ["ModelHelper", "brew"]
