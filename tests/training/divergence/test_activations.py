import math

import pytest
import torch
from torch import nn

from paramreg.training.divergence.activations import OutputWatcher, is_finite


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def first_bad(*functions):
    model, watcher = nn.Sequential(*map(Apply, functions)), OutputWatcher()
    with watcher.watching(model):
        model(torch.ones(3))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return watcher.first_bad


def test_a_harmless_mask_is_passed_over():
    def mask(x):
        return x.masked_fill(torch.tensor([True, False, False]), -math.inf)

    assert first_bad(mask, lambda x: x.softmax(0)) is None
    assert first_bad(mask, lambda x: x.softmax(0), lambda x: x / 0).module == "2"
    assert first_bad(torch.neg, mask, lambda x: x * 0).module == "1"


def test_outputs_may_be_nested_or_overwrite_the_input():
    assert first_bad(torch.neg, lambda x: {"ids": x.long(), "y": [x.sqrt()]}).module == "1"
    found = first_bad(torch.neg, lambda x: x.div_(0).neg_(), torch.neg)
    assert (found.module, found.had_bad_input) == ("1", False)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.cfloat().conj(),
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
    ],
)
def test_every_kind_of_tensor_can_be_checked(convert):
    assert is_finite(convert(torch.eye(2)))
    assert not is_finite(convert(torch.eye(2) / 0))
