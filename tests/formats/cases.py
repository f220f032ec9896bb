"""Models, formats and helpers for the tests of narrow storage."""

import pytest
import torch

from tests.formats.random_steps import CASES
from tests.optim.cases import model_of

BF16, F16 = torch.bfloat16, torch.float16

FORMATS = {
    "extra16-16": (BF16, {"master": "extra16", "state_bits": 16}),
    "extra8-8": (BF16, {"master": "extra8", "state_bits": 8}),
    "none-8": (BF16, {"master": "none", "state_bits": 8}),
    "float16-extra8-16": (F16, {"master": "extra8", "state_bits": 16}),
    "float16-none-8": (F16, {"master": "none", "state_bits": 8}),
}

every_format = pytest.mark.parametrize(("dtype", "storage"), FORMATS.values(), ids=FORMATS)


def cases(by_default):
    """The cases for ``check_random_step``. All but the first few are left to CI."""
    return [
        *CASES[:by_default],
        *(pytest.param(c, marks=pytest.mark.slow) for c in CASES[by_default:]),
    ]


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def odd_model(dtype, device="cpu"):
    """Rows that end in a part of a block, rows shorter than one, and a tensor that stays wide."""
    return model_of(
        *(draw(*shape).to(device, dtype) for shape in [(15, 301), (130, 3, 11), (9, 5)])
    )


def stored(optimizer):
    """Every bit that the optimizer and its model hold."""
    state = optimizer.state_dict()["state"].values()
    tensors = [info.param.detach() for info in optimizer.registry]
    tensors += [value for each in state for _, value in sorted(each.items())]
    return [tensor.cpu().clone() for tensor in tensors if isinstance(tensor, torch.Tensor)]


STORAGES = [{}, *(storage for dtype, storage in FORMATS.values() if dtype == BF16)]
