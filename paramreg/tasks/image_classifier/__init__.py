"""Sort images into classes with a perceptron or a convolutional network."""

from paramreg.tasks.image_classifier.task import ImageClassifier

__all__ = ["ImageClassifier"]
