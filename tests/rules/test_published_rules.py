"""APOLLO and Adam-mini, written as a user's rules, follow their authors' packages."""

import importlib.util
import sys
from types import ModuleType

import pytest
import torch

import paramreg as pr
from tests.optim.cases import give_gradients, model_of
from tests.optim.oracles import published
from tests.rules.published_rules import AdamMini, Apollo

SETTINGS = {"lr": 0.05, "betas": (0.7, 0.9), "eps": 1e-2, "weight_decay": 0.3}


def two_models(shapes):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    return (model_of(*(tensor.clone() for tensor in tensors)) for _ in range(2))


def test_adam_mini_follows_its_package(target):
    shapes = {"q_proj": (12, 12), "k_proj": (8, 12), "mlp": (20, 12), "bias": (12,), "norm": (12,)}
    ours, theirs = (model.to(target.device) for model in two_models(shapes.values()))
    policies = [
        pr.Policy(name="0", set={"heads": 3}),
        pr.Policy(name="1", set={"heads": 2}),
        pr.Policy(name="3", set={"weight_decay": 0}),
        pr.Policy(name="4", set={"weight_decay": 0, "heads": 1}),
    ]
    optimizer = pr.RegistryOptimizer(ours, AdamMini(**SETTINGS), policies, backend=target.backend)
    oracle = published("adam_mini:Adam_mini")(
        zip(shapes, theirs, strict=True), dim=12, n_heads=3, verbose=False, **SETTINGS
    )
    oracle.world_size = 1  # it takes each visible GPU for a rank
    for step in range(6):
        give_gradients(step, ours, theirs)
        optimizer.step()
        oracle.step()
        torch.testing.assert_close(list(ours), list(theirs), rtol=1e-11, atol=1e-12)


@pytest.fixture
def apollo_package(monkeypatch):
    """Skip the package's ``__init__``, which imports bitsandbytes for its other optimizers."""
    if (spec := importlib.util.find_spec("apollo_torch")) is None:
        pytest.skip("the oracle apollo-torch is not installed; tools/setup test installs it")
    package = ModuleType(spec.name)
    package.__path__ = spec.submodule_search_locations
    monkeypatch.setitem(sys.modules, spec.name, package)
    return importlib.import_module("apollo_torch.apollo")


@pytest.mark.parametrize("shape", [(12, 7), (7, 12)], ids=str)
def test_apollo_follows_its_package_given_the_same_projection(apollo_package, monkeypatch, shape):
    ours, theirs = two_models([shape])
    optimizer = pr.RegistryOptimizer(ours, Apollo(rank=3, gap=3, **SETTINGS), backend="torch")
    group = {"rank": 3, "update_proj_gap": 3, "proj": "random", "proj_type": "std"}
    group |= {"params": list(theirs), "scale_type": "channel", "scale": 1}
    oracle, projections = apollo_package.AdamW([group], **SETTINGS), []

    def same_projection(self, weights, rank, type, seed):
        projections.append(optimizer.state[ours[0]]["projection"].clone())
        return projections[-1] if type == "left" else projections[-1].T

    monkeypatch.setattr(apollo_package.GradientProjector, "get_orthogonal_matrix", same_projection)
    for step in range(8):
        give_gradients(step, ours, theirs)
        optimizer.step()
        oracle.step()
        torch.testing.assert_close(list(ours), list(theirs), rtol=1e-11, atol=1e-12)
    assert len(torch.stack(projections).unique(dim=0)) == 3
