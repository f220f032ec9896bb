"""A form for checkpoints that holds a piece of state in 16 bits and in 8 bits at once.

Each element is an int32. Its low byte is the 8-bit code, which is all that a cast to int8 keeps.
The bytes above it are the 16 bits and a marker. A cast from int8 leaves no marker, and then the
code is used. ``optim.saved_shards`` says when state is saved in this form.
"""

import torch
from torch import Tensor

from paramreg.formats.state import STATE_FORMATS, StateFormat, state_format_of

_MARKER = 1 << 24


def is_packed(saved: Tensor) -> bool:
    return saved.dtype == torch.int32


def saved_format_of(saved: Tensor) -> StateFormat:
    """Like ``state_format_of``, but packed state counts as 8-bit state."""
    return STATE_FORMATS[8] if is_packed(saved) else state_format_of(saved)


def pack(values: Tensor, codes: Tensor) -> Tensor:
    """Join bfloat16 values and their 8-bit codes."""
    return (values.view(torch.int16).int() & 0xFFFF) << 8 | (codes.int() & 0xFF) | _MARKER


def codes_of(packed: Tensor) -> Tensor:
    return packed.to(torch.int8)


def values_of(packed: Tensor, decoded: Tensor) -> Tensor:
    """Return the 16-bit values where there are any, and the ``decoded`` codes elsewhere."""
    return torch.where(packed >> 24 == 1, (packed >> 8 << 16).view(torch.float32), decoded)
