"""Every backend stores the bits of release e4a91e5's formats, whatever the blocks hold."""

import pytest

from tests.formats.cases import cases
from tests.formats.random_steps import CASES, check_random_step


@pytest.mark.parametrize("case", cases(by_default=4), ids=str)
def test_a_step_from_random_bits_stores_those_of_the_oracle(case, fast_target):
    first = 100 * CASES.index(case)
    for seed in range(first, first + (5 if fast_target.backend == "numba" else 2)):
        check_random_step(case, seed, *fast_target)


@pytest.mark.parametrize("case", cases(by_default=1), ids=str)
@pytest.mark.usefixtures("interpreter")
def test_tritons_interpreter_stores_those_of_the_oracle(case):
    check_random_step(case, seed=7, backend="triton", widths=[256, 301])
