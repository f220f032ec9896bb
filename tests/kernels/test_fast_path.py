import attrs
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import ops
from paramreg.kernels import program, stages
from paramreg.kernels.fast_path import with_fast_path


@attrs.frozen(kw_only=True)
class CountsLargeWeights(pr.Rule):
    """Unless it is ``enabled``, its first pass no longer reads the weights once simplified."""

    enabled: bool = False

    @staticmethod
    def update(param, grad, state, hyper):
        counted = ops.where(hyper.enabled & (param > 1), 0, 1)
        return param - hyper.lr * grad * ops.mean(counted)


@pytest.mark.parametrize("master", ["extra16", "extra8"])
def test_a_kernel_runs_when_simplifying_removes_the_last_read_of_a_buffer(master):
    model = nn.ParameterList([torch.full((40, 256), 2.0, dtype=torch.bfloat16)])
    rule = CountsLargeWeights(lr=0.5, master=master)
    optimizer = pr.RegistryOptimizer(model, rule, backend="numba")
    model[0].grad = torch.ones_like(model[0])
    optimizer.step()
    assert model[0].eq(1.5).all()


@pytest.mark.parametrize("rule", [pr.AdamW, pr.Lion, pr.LAMB])
@pytest.mark.parametrize(("state_bits", "master"), [(16, "extra16"), (8, "extra8")])
def test_the_usual_rules_have_a_fast_path(rule, state_bits, master, monkeypatch):
    kernels = []

    def recording(kernel):
        kernels.append(with_fast_path(kernel))
        return kernels[-1]

    monkeypatch.setattr(stages, "with_fast_path", recording)
    monkeypatch.setattr(program, "_programs", {})
    model = nn.ParameterList([torch.ones(40, 256, dtype=torch.bfloat16)])
    optimizer = pr.RegistryOptimizer(
        model, rule(state_bits=state_bits, master=master), backend="torch", statistics=True
    )
    model[0].grad = torch.ones_like(model[0])
    optimizer.step()
    assert kernels[-1].fast is not None
