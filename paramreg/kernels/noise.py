"""The random bits for stochastic rounding.

They are a hash of the seed, the parameter's name, its step and the element's index in the full
tensor, so every backend and every sharding rounds in the same way.
"""

import numpy as np

from paramreg.formats.int32 import Int32, element_index, tensor_int
from paramreg.kernels.capacity import element_hash


class RoundingNoise:
    """The hash ``index * a + b``, where ``a`` and ``b`` are drawn anew for each tensor and step.

    One element's bits are uniform and independent from step to step, which is all that rounding
    needs. Neighbouring elements are correlated, so this is not a general source of random numbers.
    """

    def __init__(self) -> None:
        self._hash = element_index() * tensor_int("noise0") + tensor_int("noise1")

    def stream(self, number: int) -> Int32:
        """Return 16 random bits. Stream 0 is for the master, and the others are for the state."""
        if number < 3:  # the top bytes of these three windows, which matter most, do not overlap
            return (self._hash >> (8, 16, 0)[number]) & 0xFFFF
        return (self._hash * (element_hash(number, 0x2545F491, 0x4F6CDD1D) | 1)) >> 16


def noise_inputs(keys: np.ndarray, steps: np.ndarray) -> dict[str, np.ndarray]:
    """Return the hash's ``a`` and ``b`` for tensors with these mask keys and step counts."""
    first, second = keys.T
    return {
        "noise0": element_hash(steps, second, first) | 1,
        "noise1": element_hash(steps, first ^ 0x5BD1E995, second),
    }
