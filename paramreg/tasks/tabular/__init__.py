"""Predicting a class or a number from the columns of a table."""

from paramreg.tasks.tabular.task import Tabular

__all__ = ["Tabular"]
