"""Build trainers and optimizers from YAML files, and manage run folders and sweeps."""

from paramreg.experiment.config import load_experiment, load_optimizer

__all__ = ["load_experiment", "load_optimizer"]
