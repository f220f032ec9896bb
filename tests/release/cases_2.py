"""The model behind the files of the second release, with the rules and formats that it added.

The pickle names ``forward`` in this module.
"""

import torch

import paramreg as pr
from paramreg import brew
from paramreg import modifiers as m
from paramreg.schedules import Cosine, Linear
from tests.release.cases import IDS

# Tensors under 4,096 elements keep float32 state. Rows of 136 end in a short block.
LARGE, SMALL = (31, 136), (5, 5)
NARROW = {
    "extra8": pr.AdamW(lr=0.05, state_bits=8, master="extra8"),
    "extra16": pr.LAMB(lr=0.05, state_bits=16, master="extra16"),
    "no_master": pr.Lion(lr=0.02, state_bits=8, master="none", capacity_ratio=Linear(0.5, 1, 8)),
}
OTHERS = {
    "adafactor": pr.Adafactor(lr=0.05),
    "ademamix": pr.AdEMAMix(lr=0.05),
    "lars": pr.LARS(momentum=0.9, weight_decay=0.1, trust_coeff=0.1),
    "prodigy": pr.Prodigy(d0=1e-2),
    "schedule_free": pr.ScheduleFreeAdamW(lr=0.05),
    "soap": pr.SOAP(lr=0.05, precondition_frequency=3),
    "clipped": pr.SGD(lr=0.1, modifiers=[m.ClipNorm(0.5), m.L1(0.1), m.L2(0.1), m.GroupL1(0.1)]),
    "cautious": pr.AdamW(lr=0.05, modifiers=[m.Cautious(), m.CautiousDecay(), m.Average(0.5)]),
    "bounded": pr.SGD(lr=0.5, modifiers=[m.Bounds(-0.5, 0.5), m.MaxNorm(0.8)]),
    "normalized": pr.SGD(lr=0.5, modifiers=[m.ConstantNorm(1.0)]),
}


def forward(model, ids):
    rows = brew.embedding_bag(model, ids, None, "items", 12, 4)
    for name in NARROW:
        model.create_param(f"narrow.{name}", LARGE, pr.init.Normal(), dtype=torch.bfloat16)
    for name in OTHERS:
        model.create_param(f"others.{name}", SMALL, pr.init.Uniform())
    normuon = pr.Muon(lr=0.05, normalize=True, split=2)
    model.create_param("muon.split", (6, 4), pr.init.Orthogonal(), optimizer=normuon)
    model.create_param("given", (4,), pr.init.External(torch.arange(4.0)))
    return rows, brew.batch_norm(model, brew.fc(model, rows, "head", 3), "norm")


def helper_and_optimizer():
    model = pr.ModelHelper(forward, seed=2).build(IDS)
    policies = [
        *(pr.Policy(name=f"narrow.{name}", optimizer=rule) for name, rule in NARROW.items()),
        *(pr.Policy(name=f"others.{name}", optimizer=rule) for name, rule in OTHERS.items()),
        pr.Policy(name="items.*", optimizer=pr.RowWiseAdagrad(lr=0.1)),
    ]
    default = pr.AdamW(lr=Cosine(0.05, 0.01, 10))
    return model, pr.RegistryOptimizer(
        model, default, policies, max_grad_norm=50.0, backend="torch", seed=3
    )
