"""The fields of a user's rule."""

from typing import Literal

import attrs
import pytest
import torch

import paramreg as pr
from paramreg.errors import ConfigError
from tests.optim.cases import model_of, train


@attrs.frozen(kw_only=True)
class Typed(pr.Rule):
    kind: Literal["float32", "bfloat16"] = "float32"
    other: "Literal['float32', 'bfloat16'] | None" = None
    floor: "float | None" = None

    @staticmethod
    def update(param, grad, state, hyper):
        return param + (hyper.floor if hyper.kind == "bfloat16" else 0)


def test_a_fields_type_decides_whether_it_is_a_number():
    model = model_of(torch.zeros(1))
    rule = Typed(kind="bfloat16", other="float32", floor=lambda step: 3)
    train(model, pr.RegistryOptimizer(model, rule, backend="torch"), 1)
    assert model[0].item() == 3
    with pytest.raises(ConfigError, match="kind must be one of 'float32', 'bfloat16'"):
        Typed(kind="float16")
