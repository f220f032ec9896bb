"""Where Muon finds its matrices, and what it does with them."""

import json

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError
from paramreg.rules import muon
from tests.optim import oracles
from tests.optim.cases import assert_identical, give_gradients, model_of, train

SETTINGS = {"lr": 0.05, "weight_decay": 0.3}
POLAR_EXPRESS = [(8.287, -23.596, 17.3), (4.107, -2.948, 0.545), (3.949, -2.909, 0.552)]


@pytest.fixture(autouse=True)
def torchs_precision(monkeypatch):
    monkeypatch.setattr(muon, "iteration_dtype", lambda device: torch.bfloat16)


def trained(model, backend="torch", **options):
    rule = pr.Muon(**SETTINGS, **options)
    train(model, pr.RegistryOptimizer(model, rule, backend=backend), 3)
    return model


def error_on_matrices(shape, matrices_of, make_oracle, backend="torch", **options):
    """Train a tensor, and its matrices as parameters of their own. Return the worst's error."""
    model = model_of(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    start = [matrix.detach().contiguous().clone() for matrix in matrices_of(model[0])]
    reference = model_of(*(matrix.clone() for matrix in start))
    optimizer = pr.RegistryOptimizer(model, pr.Muon(**SETTINGS, **options), backend=backend)
    oracle = make_oracle(reference)
    for step in range(25):
        give_gradients(step, model)
        model[0].grad *= torch.logspace(-1, 1, shape[0]).view(-1, *[1] * (len(shape) - 1))
        for matrix, grad in zip(reference, matrices_of(model[0].grad), strict=True):
            matrix.grad = grad.contiguous().clone()
        optimizer.step(), oracle.step()
    triples = zip(matrices_of(model[0]), reference, start, strict=True)
    return max(((ours - its).norm() / (its - first).norm()).item() for ours, its, first in triples)


LAYOUTS = [
    ((4, 64, 32), list, {}),
    ((2, 3, 8, 16), lambda x: x.flatten(0, 1), {"layout": "stack"}),
    ((8, 4, 6), lambda x: [x.flatten(1)], {"layout": "flatten"}),
    ((8, 32), lambda x: [x.T], {"layout": "transposed"}),
    ((48, 16), lambda x: x.chunk(3), {"split": 3}),
    ((48, 16), lambda x: x.split([32, 8, 8]), {"split": [32, 8, 8]}),
    ((2, 8, 32), lambda x: x.mT.reshape(4, 16, 8), {"layout": "transposed", "split": 2}),
]


@pytest.mark.parametrize(("shape", "matrices_of", "options"), LAYOUTS)
def test_each_matrix_trains_as_under_torchs_muon(shape, matrices_of, options):
    def oracle(model):
        return torch.optim.Muon(model.parameters(), **SETTINGS)

    assert error_on_matrices(shape, matrices_of, oracle, **options) < 0.01  # bfloat16's noise


@pytest.mark.parametrize(("shape", "matrices_of", "options"), LAYOUTS)
def test_each_matrix_is_normalized_as_if_it_were_alone(shape, matrices_of, options, monkeypatch):
    def alone(model):
        return pr.RegistryOptimizer(model, pr.Muon(normalize=True, **SETTINGS), backend="torch")

    monkeypatch.setattr(muon, "iteration_dtype", lambda device: torch.float64)
    assert error_on_matrices(shape, matrices_of, alone, normalize=True, **options) < 1e-5


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_normalize_is_normuon(backend):
    def oracle(model):
        normuon = oracles.published("pytorch_optimizer.optimizer:NorMuon")
        return normuon([{"params": list(model), "use_muon": True}], **SETTINGS)

    arguments = (48, 16), lambda x: [x], oracle, backend
    assert error_on_matrices(*arguments, normalize=True) < 0.01 < error_on_matrices(*arguments) / 10


def test_each_step_of_the_iteration_takes_its_own_coefficients(monkeypatch):
    monkeypatch.setattr(muon, "iteration_dtype", lambda device: torch.float64)
    model = model_of(torch.zeros(6, 9))
    optimizer = pr.RegistryOptimizer(model, pr.Muon(lr=1, ns_coefficients=POLAR_EXPRESS))
    saved, optimizer = optimizer.state_dict(), pr.RegistryOptimizer(model, pr.SGD())
    optimizer.load_state_dict(saved)
    train(model, optimizer, 1)
    left, values, right = torch.linalg.svd(model[0].grad.double(), full_matrices=False)
    values = values / values.norm()
    for a, b, c in POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    torch.testing.assert_close(model[0], -(left * values @ right).float())


def experts(**attributes):
    module = nn.Module()
    module.up = nn.Parameter(torch.randn(3, 4, 16))
    vars(module).update(attributes)
    return module


def gpt2_layer():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(16, 4)
    layer.bias = None
    return layer


def xlnet_projection():
    xlnet = pytest.importorskip("transformers.models.xlnet")
    config = xlnet.XLNetConfig(d_model=16, n_head=4)
    layer = xlnet.modeling_xlnet.XLNetRelativeAttention(config).requires_grad_(False)
    for param in layer.parameters():
        nn.init.normal_(param)
    layer.q.requires_grad = True
    return layer


def helper_convolution():
    model = pr.ModelHelper(lambda model, x: brew.conv(model, x, "conv", 16, 3, bias=False))
    return model.build(torch.zeros(1, 2, 5))


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (lambda: nn.Linear(4, 16, bias=False), "flatten"),
        (lambda: nn.Conv1d(2, 16, 3, bias=False), "flatten"),
        (lambda: nn.Conv2d(2, 16, 3, bias=False), "flatten"),
        (helper_convolution, "flatten"),
        (xlnet_projection, "flatten"),
        (experts, "stack"),
        (lambda: experts(is_transposed=True), "transposed"),
        (gpt2_layer, "transposed"),
    ],
)
def test_auto_decides_by_the_record(make, layout):
    def weights(layout):
        torch.manual_seed(0)
        model = make()
        optimizer = pr.RegistryOptimizer(model, pr.Muon(layout=layout), backend="torch")
        train(list(model.parameters()), optimizer, 1)
        return model.parameters()

    assert_identical(weights("auto"), weights(layout))


def test_state_saved_before_there_were_layouts_resumes_flattened():
    start = torch.randn(4, 16, 8)
    model, uninterrupted = model_of(start.clone()), model_of(start.clone())
    optimizer = pr.RegistryOptimizer(model, pr.Muon(layout="flatten", **SETTINGS), backend="torch")
    train(model, optimizer, 1)
    saved = optimizer.state_dict()
    (group,) = saved["param_groups"]
    added = {"layout", "split", "normalize"}
    older = json.loads(group["paramreg"], object_hook=lambda d: {k: d[k] for k in d.keys() - added})
    group["paramreg"] = json.dumps(older)

    resumed = pr.RegistryOptimizer(model, pr.Muon(**SETTINGS), backend="torch")
    resumed.load_state_dict(saved)
    train(model, resumed, 2, first=1)
    assert_identical(model, trained(uninterrupted, layout="flatten"))
    assert not torch.allclose(model[0], trained(model_of(start))[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "stacked"}, "layout must be one of 'auto', 'flatten', 'stack', 'transposed'"),
        ({"split": 0}, "split takes a number of parts or a list of sizes"),
        ({"split": []}, "split takes a number of parts or a list of sizes"),
        ({"split": 3}, "'0': Muon: split=3 does not fit the 8 outputs"),
        ({"split": [4, 3]}, r"split=\(4, 3\) does not fit the 8 outputs"),
        ({"ns_coefficients": [(1, 2, 3), (1, 2)]}, r"ns_coefficients\[1\] takes 3 values"),
        ({"ns_coefficients": POLAR_EXPRESS, "ns_steps": 4}, "a triple for each of 3 steps"),
    ],
)
def test_illegal_settings_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        trained(model_of(torch.zeros(8, 6)), **options)
