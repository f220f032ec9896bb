"""Every backend stores the bits of release e4a91e5's formats, whatever the blocks hold."""

import pytest
import torch
from torch import nn

import paramreg as pr
from tests.formats.cases import cases
from tests.formats.random_steps import CASES, Moments, check_random_step


@pytest.mark.parametrize("case", cases(by_default=4), ids=str)
def test_a_step_from_random_bits_stores_those_of_the_oracle(case, fast_target):
    first = 100 * CASES.index(case)
    for seed in range(first, first + (5 if fast_target.backend == "numba" else 2)):
        check_random_step(case, seed, *fast_target)


@pytest.mark.parametrize("case", cases(by_default=1), ids=str)
@pytest.mark.usefixtures("interpreter")
def test_tritons_interpreter_stores_those_of_the_oracle(case):
    check_random_step(case, seed=7, backend="triton", widths=[256, 301])


@pytest.mark.parametrize("nan_bits", [0x7FC00000, 0x7FFFFFFF], ids=["cpu_nan", "cuda_nan"])
def test_a_block_of_only_nan_and_zero_keeps_its_nan(nan_bits, fast_target):
    backend, device = fast_target
    model = nn.ParameterList([torch.zeros(32, 128, device=device)])
    grad = torch.zeros(32, 128, dtype=torch.int32)
    grad[0], grad[1, 5] = nan_bits, nan_bits
    model[0].grad = grad.view(torch.float32).to(device)
    optimizer = pr.RegistryOptimizer(model, Moments(state_bits=8), backend=backend)
    optimizer.step()
    optimizer.step()  # subtracts the stored gradient from the weights
    assert torch.equal(model[0].isfinite().cpu(), grad == 0)
