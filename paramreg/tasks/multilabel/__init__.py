"""Multi-label text classification with an encoder and a label tree, trained coarse to fine."""

from paramreg.tasks.multilabel.task import Multilabel

__all__ = ["Multilabel"]
