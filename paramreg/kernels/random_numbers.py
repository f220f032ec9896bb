"""The random numbers of ``ops.uniform``, ``ops.normal`` and ``state.generator``.

They come from Threefry-2x32 with 20 rounds (Salmon et al., 2011), which encrypts a counter under a
key. The key depends on the seed, the parameter's name and its step. The counter is the element's
index in the full tensor and the number of the call. So no state is kept, and shards agree.

Only ``+ - * /`` turn the bits into floats, so every backend also gives exactly the same numbers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from paramreg.formats.int32 import Int32, constant, element_index, tensor_int
from paramreg.rules import ops
from paramreg.rules.expression import DRAWS, Expr, in_order, rewritten

_WORD = 0xFFFFFFFF
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA

# A standard normal number exceeds `t * P(t) / Q(t)` in magnitude with probability `exp(-t)`. These
# coefficients, from the constant term up, are a minimax fit with a relative error of 5e-7.
_P = (1.25331354, 1.89897877, 0.707173706, 0.0649630305, 0.000999699987)
_Q = (1.0, 2.0151328, 1.14370776, 0.192981986, 0.00754194276, 2.93094487e-05)


def threefry(key: Sequence[Any], counter: Sequence[Any]) -> tuple[Any, Any]:
    """Return two random 32-bit integers. Each may be an int, an int64 array or an ``Int32``."""
    keys = key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY
    x, y = (keys[0] + counter[0]) & _WORD, (keys[1] + counter[1]) & _WORD
    for done in range(1, 21):
        rotation = _ROTATIONS[(done - 1) % 8]
        x = (x + y) & _WORD
        y = (((y << rotation) & _WORD) | (y >> (32 - rotation))) ^ x
        if done % 4 == 0:
            n = done // 4
            x, y = (x + keys[n % 3]) & _WORD, (y + (keys[(n + 1) % 3] + n)) & _WORD
    return x, y


def random_inputs(keys: np.ndarray, steps: np.ndarray) -> dict[str, np.ndarray]:
    """Return this step's keys for the kernels, for tensors with these mask keys and step counts."""
    first, second = threefry((keys[:, 0], keys[:, 1]), (steps & _WORD, 0))
    return {"random0": first, "random1": second}


def generator_seed(key: Sequence[int], step: int, stage: int, matrix: int) -> int:
    """Return the seed of ``state.generator``, for a tensor with this mask key and step count."""
    low, high = threefry(threefry(key, (step & _WORD, 1)), (matrix, stage))
    return high << 32 | low


def with_random_numbers(values: Sequence[Expr]) -> list[Expr]:
    """Replace each ``ops.uniform()`` and ``ops.normal()`` by the arithmetic that computes it."""
    draws = sorted((n for n in in_order(values) if n.op in DRAWS), key=lambda node: node.label)
    numbers = {}
    for call, draw in enumerate(draws):
        key = tensor_int("random0"), tensor_int("random1")
        words = threefry(key, (element_index(), constant(call)))
        numbers[draw] = _uniform(words[0]) if draw.op == "uniform" else _normal(*words)
    return rewritten(values, numbers.get) if draws else list(values)


def _uniform(word: Int32) -> Expr:
    return (word >> 8).to_float() * 2.0**-24


def _normal(word: Int32, sign: Int32) -> Expr:
    """Invert the distribution function. 31 bits reach 6.3 standard deviations."""
    t = _negative_log(((word >> 1).to_float() + 0.5) * 2.0**-31)
    magnitude = t * _polynomial(_P, t) / _polynomial(_Q, t)
    return ops.where(sign < 0, -magnitude, magnitude)


def _negative_log(x: Expr) -> Expr:
    """Return ``-log(x)`` for ``x`` from 2**-32 to 1. The backends' own logarithms differ."""
    doublings: Any = 0.0
    for count in (16, 8, 4, 2, 1):
        is_small = x < 2.0**-count
        x = ops.where(is_small, x * 2.0**count, x)
        doublings += ops.where(is_small, count, 0)
    ratio = (1 - x) / (1 + x)  # at most 1/3, and -log(x) is 2 * atanh(ratio)
    series = _polynomial([2 / power for power in range(1, 14, 2)], ratio * ratio)
    return doublings * math.log(2) + ratio * series


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result
