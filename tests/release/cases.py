"""The models and steps behind the stored files, in the API of the first release.

The pickles name ``forward`` in this module. Gradients are drawn, not computed, so that they are
the same on every CPU.
"""

import numpy as np
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.schedules import Cosine, Linear, Piecewise

STEPS_BEFORE, STEPS_AFTER = 4, 3
OVERFLOWING_STEP = 2
IDS = torch.tensor([[5, 9, 5], [0, 11, 2]])
MUON_SHAPES = {"matrix": (6, 4), "stack": (3, 4, 5), "kernel": (4, 2, 3, 3)}
OTHER_RULES = {
    "sgd": pr.SGD(lr=0.05, momentum=0.9, nesterov=True),
    "amsgrad": pr.Adam(lr=0.05, amsgrad=True),
    "adagrad": pr.Adagrad(lr=0.1, lr_decay=0.1),
    "adadelta": pr.Adadelta(lr=5.0),
    "rmsprop": pr.RMSprop(momentum=0.5, centered=True),
    "lamb": pr.LAMB(lr=Piecewise([5], [0.1, Linear(0.05, 0.01, 4)])),
    "ftrl": pr.FTRL(lr=0.1, l1=0.01),
    "nadam": pr.TorchRule(torch.optim.NAdam, lr=0.05),
}


def forward(model, ids):
    """Return the rows of a sparse table, and the output of layers with both kinds of tie."""
    rows = brew.embedding_bag(model, ids, None, "items", 12, 4)
    x = rows + brew.embedding(model, ids[:, 0], "words", 12, 4)
    with model.share({"blocks.2": "blocks.1"}):
        for layer in range(3):
            x = brew.fc(model, x, f"blocks.{layer}", 4).tanh()
    x = brew.batch_norm(model, x, "norm")
    for name, shape in MUON_SHAPES.items():
        model.create_param(f"muon.{name}", shape, optimizer=pr.Muon(lr=0.05))
    for name in [*OTHER_RULES, "growing", "still"]:
        model.create_param(f"others.{name}", (5, 4))
    return rows, brew.fc(model, x, "words", 12, bias=False)


def helper_and_optimizer():
    model = pr.ModelHelper(forward, seed=1).build(IDS)
    model.registry.cast(torch.bfloat16, name=["blocks.*", "items.*", "muon.matrix", "others.lamb"])
    model.registry.cast(torch.float16, name=["words.*", "others.nadam", "others.growing"])
    growth = {"capacity_ratio": Linear(0.3, 0.9, 8), "min_capacity": 2}
    optimizer = pr.RegistryOptimizer(
        model,
        pr.AdamW(lr=Cosine(0.05, 0.01, 10, warmup=2), betas=(0.8, Linear(0.9, 0.99, 6))),
        [
            *(pr.Policy(name=f"others.{n}", optimizer=rule) for n, rule in OTHER_RULES.items()),
            pr.Policy(name="items.*", optimizer=pr.RowWiseAdagrad(lr=0.1)),
            pr.Policy(name="others.growing", set=growth),
            pr.Policy(name="others.still", frozen=True),
            pr.Policy(tags="bias", set={"weight_decay": 0.0}, add_tags=["undecayed"]),
            pr.LayerDecay(0.5, ["words", "blocks.{i}"]),
        ],
        max_grad_norm=5.0,
        loss_scale="dynamic",
        backend="torch",
        seed=7,
    )
    return model, optimizer


def module_and_optimizer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 12))
    model[3].weight = model[0].weight
    pr.Registry.from_module(model).cast(torch.bfloat16)
    policies = [
        pr.Policy(tags="norm", optimizer=pr.SGD(lr=0.05, momentum=0.9)),
        pr.Policy(name="3.bias", frozen=True),
    ]
    rule = pr.AdamW(lr=Linear(0.05, 0.01, 10))
    return model, pr.RegistryOptimizer(model, rule, policies, backend="torch")


def train(model, optimizer, steps):
    for step in steps:
        random = np.random.RandomState(step)
        tensors = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if isinstance(model, pr.ModelHelper):
            tensors["items.weight"] = model.eval()(IDS)[0]
        loss = 0
        for _, tensor in sorted(tensors.items()):
            # Small multiples of 1/64 are exact in every dtype, also under the loss scale.
            gradient = torch.from_numpy(random.randint(-16, 17, tensor.shape) / 64).float()
            loss = loss + (tensor.float() * gradient).sum()
        overflows = step == OVERFLOWING_STEP and isinstance(model, pr.ModelHelper)
        optimizer.backward(loss * (float("inf") if overflows else 1))
        optimizer.step()
        optimizer.zero_grad()
    if steps[-1] == STEPS_BEFORE - 1:  # a change that only the saved state knows of
        optimizer.update_hyper_parameters({"lr": 0.02}, tags="norm")


def train_before(model, optimizer):
    train(model, optimizer, range(STEPS_BEFORE))


def train_after(model, optimizer):
    train(model, optimizer, range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER))


def observe(model, optimizer):
    """What a user can see, as tensors and primitives."""
    records = list(pr.Registry.from_module(model))
    with torch.no_grad():
        output = model.eval()(IDS)
    return {
        "values": {
            r.name: (r.param if r.master is None else r.master).detach() + 0 for r in records
        },
        "records": {
            r.name: [str(r.param.dtype), sorted(r.aliases), r.trainable, r.master is None]
            for r in records
        },
        "tags": {r.name: sorted(r.tags) for r in optimizer.registry},
        "rules": {r.name: type(r.optimizer).__name__ for r in optimizer.registry if r.trainable},
        "counts": [optimizer.updates, optimizer.loss_scale],
        "output": output[1].float(),
    }
