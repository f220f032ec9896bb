"""The saved form that holds both 16 bits and an 8-bit code."""

import torch

from paramreg.formats import STATE_FORMATS, packed


def test_packed_state_gives_its_values_back_and_a_cast_keeps_only_the_codes():
    values = torch.tensor([0.0, -1.5, 3e38, -torch.inf], dtype=torch.bfloat16)
    codes, decoded = torch.tensor([0, -128, 127, -1], dtype=torch.int8), torch.full((4,), 7.0)
    both = packed.pack(values, codes)
    assert packed.saved_format_of(both) is STATE_FORMATS[8]
    assert packed.saved_format_of(values) is STATE_FORMATS[16]
    assert torch.equal(packed.codes_of(both), codes)
    assert torch.equal(packed.values_of(both, decoded), values.float())
    assert torch.equal(packed.values_of(codes.int(), decoded), decoded)
