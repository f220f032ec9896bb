"""Seed the global generators from the position in the run. No generator state is saved."""

import hashlib
import random

import numpy as np
import torch

_CPU = torch.device("cpu")


def seed_all(*position: object, device: torch.device = _CPU) -> None:
    """Seed torch, numpy and ``random``. Resuming relies on this derivation: it must not change."""
    digest = hashlib.blake2b(":".join(map(str, position)).encode(), digest_size=8).digest()
    seed = int.from_bytes(digest, "little")
    random.seed(seed)
    np.random.seed(seed >> 32)
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # far cheaper than seeding every kind of device
    else:
        torch.manual_seed(seed)


def fingerprint() -> object:
    """Return a value that changes whenever a random number is drawn on the CPU."""
    legacy = np.random.get_state()
    numpy_state = (legacy[1].tobytes(), legacy[2:]) if isinstance(legacy, tuple) else None
    return random.getstate(), numpy_state, torch.get_rng_state().numpy().tobytes()
