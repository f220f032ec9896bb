"""Updating during the backward pass gives the bits of backward, step and zero_grad."""

import copy
import threading
import time
import warnings

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError, TrainingError
from paramreg.optim.launch_plan import LaunchPlan
from tests.formats.cases import stored
from tests.optim.cases import CASES, assert_identical, model_of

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


@pytest.mark.parametrize(
    "options", [{"max_grad_norm": 1}, {"loss_scale": "dynamic"}, {"skip_spikes": 6}]
)
def test_what_needs_all_gradients_first_is_refused(options):
    model = Tied()
    with pytest.raises(ConfigError, match="ClipNorm"):
        pr.RegistryOptimizer(model, pr.SGD(), **options).minimize(model(TOKENS))
    assert model.table.weight.grad is None


def test_step_hooks_run_once_around_it():
    model, seen = Tied(), []
    optimizer = pr.RegistryOptimizer(model, pr.SGD())
    optimizer.register_step_pre_hook(lambda o, *_: seen.append(("pre", o.updates)))
    optimizer.register_step_post_hook(lambda o, *_: seen.append(("post", o.updates)))
    with register_optimizer_step_post_hook(lambda o, *_: seen.append(("global", o.updates))):
        optimizer.minimize(model(TOKENS))
    assert seen == [("pre", 0), ("post", 1), ("global", 1)]


def test_gradients_may_arrive_on_several_threads(monkeypatch):
    model = model_of(*torch.zeros(8, 4))
    optimizer, update = pr.RegistryOptimizer(model, pr.SGD(lr=1)), LaunchPlan.update

    def slow_update(*arguments):
        time.sleep(0.005)  # lets another thread in, after the gradients have been taken
        update(*arguments)

    def fan_out(_):
        losses = [(param * (index + 1)).sum() for index, param in enumerate(model)]
        threads = [threading.Thread(target=loss.backward) for loss in losses]
        for act in threading.Thread.start, threading.Thread.join:
            list(map(act, threads))

    monkeypatch.setattr(LaunchPlan, "update", slow_update)
    loss = torch.zeros((), requires_grad=True)
    loss.register_hook(torch.enable_grad()(fan_out))
    optimizer.minimize(loss)
    assert [param[0].item() for param in model] == [-1, -2, -3, -4, -5, -6, -7, -8]


class Reread(nn.Module):
    """A checkpointed block that uses the weight of the layer after it."""

    def __init__(self, use):
        super().__init__()
        self.first, self.last, self.use = nn.Linear(4, 4), nn.Linear(4, 4), use

    def forward(self):
        def block(x):
            return self.use(self.first(x), self.last.weight).sin()

        return self.last(checkpoint(block, torch.ones(2, 4), use_reentrant=False)).square().sum()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, weight: x @ weight.detach(),
        lambda x, weight: x @ weight.data,
        lambda x, weight: x * torch.no_grad()(torch.stack)([weight, weight]).sum(),
    ],
)
def test_recomputing_from_an_updated_weight_is_refused(use):
    model = Reread(use)
    optimizer, before = pr.RegistryOptimizer(model, pr.SGD(lr=1)), model.first.weight.clone()
    with pytest.raises(TrainingError, match=r"already updated 'last\.weight'"):
        optimizer.minimize(model())
    assert torch.equal(model.first.weight, before)
    assert type(model.last.weight) is nn.Parameter and not vars(model.last.weight)


def test_a_result_that_is_detached_later_gives_a_warning():
    model = Reread(lambda x, weight: x * (x @ weight).detach())
    with pytest.warns(UserWarning, match=r"already updated 'last\.weight'"):
        pr.RegistryOptimizer(model, pr.SGD()).minimize(model())


@pytest.mark.parametrize(
    "use",
    [
        lambda x, weight: x @ weight,
        lambda x, weight: x.type_as(weight).to(weight) * weight.shape[0] + weight.new_ones(4),
    ],
)
def test_other_uses_of_a_weight_in_an_earlier_block_give_the_same_bits(use):
    with warnings.catch_warnings(action="error"):
        assert_as_three_calls(Reread(use), pr.AdamW(lr=0.1), inputs=())
