"""A small model with three rules, and the plain loop that other trainers must reproduce."""

import torch
from torch.nn import functional as F

import paramreg as pr
from paramreg import brew

STEPS, HALFWAY = 6, 3
_generator = torch.Generator().manual_seed(0)
TOKENS = torch.randint(9, (STEPS, 4, 3), generator=_generator)
LABELS = torch.randint(9, (STEPS, 4), generator=_generator)


def forward(model, tokens, labels, sparse=False):
    x = brew.embedding_bag(model, tokens, None, "table", 9, 6, sparse=sparse)
    x = brew.layer_norm(model, brew.fc(model, x, "hidden", 6).tanh(), "norm")
    return F.cross_entropy(brew.fc(model, x.tanh(), "head", 9).float(), labels)


def make_model(seed=0, half=torch.bfloat16):
    model = pr.ModelHelper(forward, seed=seed).build(TOKENS[0], LABELS[0])
    if half:
        model.registry.cast(half, name="head.*")
    return model


def make_optimizer(model, **options):
    decay = pr.schedules.Linear(0.3, 0.0, steps=STEPS)
    policies = [
        pr.Policy(tags="weight", optimizer=pr.Muon(lr=0.05)),
        pr.Policy(tags="embedding", optimizer=pr.SGD(lr=0.2, momentum=0.8)),
    ]
    return pr.RegistryOptimizer(model, pr.AdamW(lr=0.1, weight_decay=decay), policies, **options)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)


def train(model, optimizer, scheduler, steps, **keywords):
    for step in steps:
        model(TOKENS[step], LABELS[step], **keywords).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def values(model):
    return {info.name: info.full_value() for info in pr.Registry.from_module(model)}


def uninterrupted(half=torch.bfloat16, sparse=False, **options):
    model = make_model(half=half)
    optimizer = make_optimizer(model, **options)
    train(model, optimizer, make_scheduler(optimizer), range(STEPS), sparse=sparse)
    return values(model)


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
