"""The formats in which optimizer state and master weights are stored.

Each format is one object, which knows its tensors, how to encode and decode them, and how to
recognise them in a checkpoint. The arithmetic is symbolic, so every backend stores the same bits.
Checkpoints hold these bits, so an existing format must never change.
"""

from paramreg.formats.block_codes import BLOCK
from paramreg.formats.halves import HALF_DTYPES, ROUND_TO_NEAREST
from paramreg.formats.masters import MASTER_FORMATS, MASTER_KEYS, MasterFormat, saved_master
from paramreg.formats.state import (
    FULL_PRECISION,
    STATE_FORMATS,
    StateFormat,
    possible_state_keys,
    state_format_of,
)

__all__ = [
    "BLOCK",
    "FULL_PRECISION",
    "HALF_DTYPES",
    "MASTER_FORMATS",
    "MASTER_KEYS",
    "ROUND_TO_NEAREST",
    "STATE_FORMATS",
    "MasterFormat",
    "StateFormat",
    "possible_state_keys",
    "saved_master",
    "state_format_of",
]
