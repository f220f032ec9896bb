"""Narrow masters: their precision, and outside writes to the weights."""

import pytest
import torch
from torch import nn

import paramreg as pr
from tests.formats.cases import BF16, F16, draw, odd_model
from tests.optim.cases import assert_identical, model_of, train

NARROW_MASTERS = [
    (BF16, "extra16"),
    (BF16, "extra8"),
    (F16, "extra8"),
    (BF16, "none"),
    (F16, "none"),
]

every_master = pytest.mark.parametrize(("dtype", "master"), NARROW_MASTERS, ids=str)


class Become(pr.Rule):
    update = staticmethod(lambda param, grad, state, hyper: grad)


@every_master
def test_a_master_rounds_without_bias_to_its_own_precision(dtype, master):
    spare = {"extra16": 16, "extra8": 8, "none": 0}[master]
    row = torch.cat([draw(200), draw(56) * 1e-5])  # float16's are subnormal
    model = model_of(torch.zeros(400, 256, dtype=dtype))
    model[0].grad_dtype = torch.float32
    optimizer = pr.RegistryOptimizer(model, Become(master=master))
    model[0].grad = row.repeat(400, 1)
    optimizer.step()
    limits = torch.finfo(dtype)
    unit = limits.eps * 2 ** row.abs().clamp(min=limits.tiny).log2().floor()
    errors = (optimizer.registry["0"].full_value().double() - row) / unit
    assert errors.abs().max() <= 2**-spare
    assert errors.mean(0).abs().max() <= 2**-spare / 8
    assert ((model[0].double() - row) / unit).abs().max() <= (0.51 if spare else 1)


@every_master
def test_every_half_value_stands_after_an_outside_write(dtype, master, fast_target):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(fast_target.device)
    model = model_of(draw(2**16).to(fast_target.device))
    pr.Registry.from_module(model).cast(dtype)
    rule = pr.SGD(lr=0, master=master)
    optimizer = pr.RegistryOptimizer(model, rule, backend=fast_target.backend)
    model[0].data.copy_(halves)
    special = (halves == 0) | ~halves.isfinite()
    value = optimizer.registry["0"].full_value()
    torch.testing.assert_close(value[special].to(dtype), halves[special], equal_nan=True)
    model[0].grad = torch.zeros_like(halves, dtype=torch.float32)
    optimizer.step()
    torch.testing.assert_close(model[0].detach(), halves, rtol=0, atol=0, equal_nan=True)


def test_extra16_gives_the_float32_masters_bit_for_bit(target):
    masters = []
    for master in "float32", "extra16":
        model = odd_model(torch.float32, target.device)
        pr.Registry.from_module(model).cast(BF16)
        optimizer = pr.RegistryOptimizer(model, pr.AdamW(master=master), backend=target.backend)
        train(model, optimizer, 3)
        masters.append([info.master for info in optimizer.registry])
    assert_identical(*masters)


def test_a_half_table_without_a_master_adds_up_steps_too_small_for_it():
    table = nn.Embedding(50, 256, sparse=True, dtype=F16)
    nn.init.ones_(table.weight)
    optimizer = pr.RegistryOptimizer(table, pr.SGD(lr=1e-4, master="none"))
    for _ in range(100):
        table(torch.tensor([3])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert list(optimizer.state[table.weight]) == ["step"]
    assert table.weight[3].float().mean().item() == pytest.approx(0.99, abs=5e-4)
    assert table.weight[4:].eq(1).all()
