"""Image classification with an MLP or a convolutional network."""

from paramreg.tasks.image_classifier.task import ImageClassifier

__all__ = ["ImageClassifier"]
