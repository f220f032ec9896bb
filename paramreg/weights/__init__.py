"""Read and write weight files."""

from paramreg.weights.model_files import load_weights, save_weights

__all__ = ["load_weights", "save_weights"]
