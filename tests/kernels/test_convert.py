"""Reading and writing whole tensors outside a step."""

import numpy as np
import pytest
import torch

from paramreg.formats import MASTER_FORMATS, STATE_FORMATS
from paramreg.kernels import convert
from tests.formats import oracle
from tests.formats.random_steps import awkward_matrix, bits_in

SHAPE = (700, 301)  # four slices on a CPU


@pytest.fixture
def slices(monkeypatch):
    """The number of elements in each slice that has been converted."""
    sizes, evaluate = [], convert.evaluate

    def counting(kernel, memory, *rest):
        sizes.append(memory.operands.param.numel())
        evaluate(kernel, memory, *rest)

    monkeypatch.setattr(convert, "evaluate", counting)
    return sizes


@np.errstate(all="ignore")
def check_round_trips(device):
    values, nearest = awkward_matrix(np.random.default_rng(0), SHAPE), 0x8000
    on_device = torch.from_numpy(values).to(device)

    parts = torch.empty(SHAPE, dtype=torch.int8), torch.empty(SHAPE[0], 3, dtype=torch.int32)
    parts = [part.to(device) for part in parts]
    convert.write_state(STATE_FORMATS[8], parts, on_device)
    expected = oracle.write_8_bit_state(values, nearest)
    np.testing.assert_equal(tuple(map(bits_in, parts)), expected)
    found = convert.read_state(STATE_FORMATS[8], parts).cpu().numpy()
    np.testing.assert_equal(found, oracle.read_8_bit_state(*expected))

    parts = [torch.empty(SHAPE, dtype=t).to(device) for t in (torch.bfloat16, torch.int8)]
    convert.write_master(MASTER_FORMATS["extra8"], *parts, on_device)
    expected = oracle.write_master(values, nearest, True, 8)
    np.testing.assert_equal(tuple(map(bits_in, parts)), expected)
    found = convert.read_master(MASTER_FORMATS["extra8"], *parts).cpu().numpy()
    np.testing.assert_equal(found, oracle.read_master(*expected, True, 8))


def test_a_cpu_converts_in_slices_that_fit_its_cache(slices):
    check_round_trips("cpu")
    assert len(slices) == 4 * 4 and max(slices) <= 2**16


@pytest.mark.sim
def test_an_accelerator_converts_in_large_slices(slices, sim):
    check_round_trips("sim")
    assert slices == 4 * [SHAPE[0] * SHAPE[1]]
