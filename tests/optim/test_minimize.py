"""Updating during the backward pass gives the bits of backward, step and zero_grad."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError
from tests.optim.cases import CASES, assert_identical
from tests.optim.test_formats import stored

TOKENS = torch.arange(24).view(3, 8) % 11


class Tied(nn.Module):
    """Blocks between a table and its transpose. The first block is used twice, the last never."""

    def __init__(self, reentrant=None, blocks=6):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.reentrant = nn.Embedding(11, 64), reentrant
        layers = (nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(blocks))
        self.blocks = nn.ModuleList(layers)

    def forward(self, tokens):
        x = self.table(tokens)
        for block in [*self.blocks[:-1], self.blocks[0]]:
            plain = self.reentrant is None
            x = x + (block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant))
        return (x @ self.table.weight.T).float().logsumexp(-1).mean()


def assert_as_three_calls(model, *arguments, inputs=(TOKENS,), steps=3):
    twin = copy.deepcopy(model)
    ours, theirs = (pr.RegistryOptimizer(m, *arguments) for m in (model, twin))
    for step in range(steps):
        for each in (model, twin) if step == 1 else ():  # an earlier micro-batch
            (each(*inputs) + next(reversed(list(each.parameters()))).sum()).backward()
        ours.minimize(model(*inputs), grad_factor=0.5)
        twin(*inputs).backward()
        theirs.step(grad_factor=0.5)
        theirs.zero_grad()
    assert_identical(stored(ours), stored(theirs))
    assert ours.updates == steps and all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_rule_gives_the_same_bits(case):
    vectors = [pr.Policy(ndim=1, optimizer=pr.SGD())] * isinstance(case.rule, pr.Muon)
    assert_as_three_calls(Tied(), case.rule, vectors)


def test_narrow_formats_schedules_and_checkpoints_give_the_same_bits():
    growing = pr.schedules.Linear(0.5, 1, steps=2)
    rule = pr.AdamW(
        lr=growing, capacity_ratio=growing, min_capacity=0, state_bits=8, master="extra8"
    )
    assert_as_three_calls(Tied(reentrant=False).bfloat16(), rule)


def test_reentrant_checkpoints_give_the_same_bits_and_a_warning():
    with pytest.warns(UserWarning, match="use_reentrant=False"):
        assert_as_three_calls(Tied(reentrant=True), pr.AdamW())


def test_sparse_tables_give_the_same_bits():
    def forward(model, tokens):
        bags = brew.embedding_bag(model, tokens, None, "table", 11, 4)
        return brew.fc(model, bags, "head", 1).square().sum()

    assert_as_three_calls(pr.ModelHelper(forward, seed=0).build(TOKENS), pr.Adagrad())


def test_few_gradients_exist_at_once():
    model, held = Tied(blocks=16), []
    optimizer = pr.RegistryOptimizer(model, pr.AdamW())
    params = list(model.parameters())
    for param in params:
        param.register_hook(
            lambda _: held.append(sum(p.numel() for p in params if p.grad is not None))
        )
    optimizer.minimize(model(TOKENS))
    assert 0 < max(held) < sum(param.numel() for param in params) / 10


def test_it_leaves_no_hook_and_counts_for_a_scheduler(recwarn):
    model = Tied()
    optimizer = pr.RegistryOptimizer(model, pr.SGD())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.minimize(model(TOKENS))
    scheduler.step()
    before = stored(optimizer)
    model(TOKENS).backward()
    assert_identical(stored(optimizer), before)
    assert model.table.weight.grad is not None and not recwarn


@pytest.mark.parametrize("options", [{"max_grad_norm": 1}, {"loss_scale": "dynamic"}])
def test_what_needs_all_gradients_first_is_refused(options):
    model = Tied()
    with pytest.raises(ConfigError, match="ClipNorm"):
        pr.RegistryOptimizer(model, pr.SGD(), **options).minimize(model(TOKENS))
    assert model.table.weight.grad is None
