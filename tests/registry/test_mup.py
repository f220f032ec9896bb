"""MuP's factors, against the mup package and against the steps that rules really take."""

import copy
import math
from typing import ClassVar

import attrs
import mup
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.schedules import Linear


def mlp(width, head=nn.Linear, device="cpu"):
    with torch.device(device):
        hidden = nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width), nn.Tanh()
        return nn.Sequential(nn.Linear(6, width), nn.Tanh(), *hidden, head(width, 3))


def rules_of(model, rule, *policies):
    optimizer = pr.RegistryOptimizer(model, rule, policies, backend="torch")
    return {info.name: info.optimizer for info in optimizer.registry if not info.computed}


def with_mup_package(width, base_width):
    theirs = mlp(width, mup.MuReadout).double()
    base, delta = mlp(base_width, mup.MuReadout), mlp(base_width + 1, mup.MuReadout)
    return mup.set_base_shapes(theirs, base, delta=delta)


@pytest.mark.parametrize(
    ("rule", "their_class", "options"),
    [
        (pr.AdamW, mup.MuAdamW, {"lr": 0.01, "weight_decay": 0.3, "eps": 1e-30}),
        (pr.SGD, mup.MuSGD, {"lr": 0.05, "weight_decay": 0.3, "momentum": 0.5}),
    ],
)
@pytest.mark.parametrize("width", [4, 64])
def test_training_follows_the_mup_package(rule, their_class, options, width):
    """The package divides the head's input by the widening, and its weight is that much larger."""
    torch.manual_seed(0)
    theirs, ours = with_mup_package(width, 8), mlp(width).double()
    ours.load_state_dict(theirs.state_dict())
    ours[-1].weight.data /= width / 8
    their_optimizer = their_class(theirs.parameters(), **options)
    policies = [pr.MuP(mlp(8, device="meta"))]
    optimizer = pr.RegistryOptimizer(ours, rule(**options), policies, backend="torch")
    for x in torch.randn(6, 5, 6, dtype=torch.float64):
        for model, each in ((theirs, their_optimizer), (ours, optimizer)):
            each.zero_grad()
            (model(x) - x[:, :3]).square().mean().backward()
            each.step()
        torch.testing.assert_close(ours(x), theirs(x), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_initial_values_are_those_of_the_mup_package(device):
    base = mlp(32, device=device)
    torch.manual_seed(0)
    theirs = with_mup_package(512, 32).state_dict()
    theirs["6.weight"] /= 16
    torch.manual_seed(0)
    ours = mlp(512).double()
    pr.initialize(ours, [pr.MuP(base)])
    torch.testing.assert_close(ours.state_dict(), theirs)


@pytest.mark.parametrize("rule", [pr.AdamW(), pr.SGD(weight_decay=0.1), pr.LAMB(), pr.Prodigy()])
def test_at_the_base_width_nothing_changes(rule):
    model = mlp(8)
    before, policy = copy.deepcopy(model.state_dict()), pr.MuP(mlp(8))
    pr.initialize(model, [policy])
    assert set(rules_of(model, rule, policy).values()) == {rule}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "muon",
    [
        pr.Muon(lr=1, weight_decay=0),
        pr.Muon(lr=1, weight_decay=0, adjust_lr_fn="match_rms_adamw", split=2),
        pr.TorchRule(torch.optim.Muon, lr=1, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
    ],
)
@pytest.mark.parametrize(("inputs", "outputs"), [(4, 4), (1, 4), (4, 1), (2, 8)])
@pytest.mark.parametrize("kind", [nn.Linear, nn.Embedding])
def test_muons_step_has_the_spectral_norm_that_mup_asks_for(muon, inputs, outputs, kind):
    def spectral_norm(layer):
        optimizer = pr.RegistryOptimizer(layer, muon, [pr.MuP(base)], backend="torch")
        nn.init.zeros_(layer.weight)
        layer.weight.grad = torch.zeros_like(layer.weight)
        layer.weight.grad[0, 0] = 1  # so that the iteration gives the same value for any shape
        optimizer.step()
        return float(layer.weight.detach().abs().max())

    inputs = inputs if kind is nn.Linear else 1
    base, wide = kind(8, 4), kind(8 * inputs, 4 * outputs)
    base.bias = wide.bias = None
    ratio = spectral_norm(wide) / spectral_norm(copy.deepcopy(base))
    assert ratio == pytest.approx(math.sqrt(outputs / inputs), rel=0.02)


class Conv1D(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))


@pytest.mark.parametrize(
    ("layer", "adam", "sgd"),
    [
        (lambda n: nn.Embedding(5 * n, n), 1, 4),
        (lambda n: nn.LayerNorm((3, n)), 1, 4),
        (lambda n: nn.Conv2d(3, n, 3), 1, 4),
        (lambda n: nn.Conv1d(n, 3, 3), 1 / 4, 1 / 4),
        (lambda n: nn.Conv2d(n, n, 3, groups=n), 1, 4),
        (lambda n: nn.ConvTranspose2d(n, 3, 3), 1 / 4, 1 / 4),
        (lambda n: Conv1D(3, n), 1, 4),
        (lambda n: nn.ParameterDict({"weight": torch.randn(n, n, n)}), 1 / 4, 1),  # experts
        (lambda n: nn.Conv2d(n, 1, 1), 1 / 4, 1 / 4),
    ],
)
def test_inputs_and_outputs_are_found_in_each_kind_of_layer(layer, adam, sgd):
    for rule, expected in ((pr.Adam(), adam), (pr.SGD(), sgd)):
        assert rules_of(layer(8), rule, pr.MuP(layer(2)))["weight"].lr_scale == expected


@pytest.mark.parametrize("shape", [(1, -1, 1, 1), (1, 1, -1), (-1, 1, 1)])
def test_a_gain_that_is_shaped_for_broadcasting_is_a_vector(shape):
    base, model = (nn.ParameterDict({"gamma": torch.ones(n).view(shape)}) for n in (2, 8))
    pr.initialize(model, [pr.MuP(base)])
    assert model["gamma"].eq(1).all()
    for rule, expected in ((pr.Adam(), 1), (pr.SGD(), 4)):
        assert rules_of(model, rule, pr.MuP(base))["gamma"].lr_scale == expected


@pytest.mark.parametrize(
    ("rule", "decay"),
    [
        (pr.Lion(weight_decay=1), 4),
        (pr.ScheduleFreeAdamW(weight_decay=1), 4),
        (pr.TorchRule(torch.optim.AdamW, weight_decay=1.0), 4),
        (pr.Adam(weight_decay=1), 1),  # the penalty and the gradient shrink alike
        (pr.RMSprop(weight_decay=1), 1),
        (pr.AdEMAMix(weight_decay=1, weight_decouple=True, fixed_decay=True), 1),
    ],
)
def test_weight_decay_keeps_its_effect_on_a_hidden_matrix(rule, decay):
    scaled = rules_of(mlp(32), rule, pr.MuP(mlp(8)))["2.weight"]
    assert (scaled.lr_scale, scaled.settings()["weight_decay"]) == (0.25, decay)


@pytest.mark.parametrize("rule", [pr.SGD(), pr.Muon()])
def test_a_matrix_that_a_policy_tags_transposed_is_scaled_as_its_transpose_would_be(rule):
    def scales(shape, *policies):
        base, model = (nn.ParameterDict({"w": torch.full(shape(n), 1.0)}) for n in (8, 32))
        pr.initialize(model, [pr.MuP(base), *policies])
        return rules_of(model, rule, pr.MuP(base), *policies)["w"].lr_scale, model["w"][0, 0].item()

    assert scales(lambda n: (n, 3), pr.Policy(add_tags="transposed")) == scales(lambda n: (3, n))
    assert scales(lambda n: (n, 3)) != scales(lambda n: (3, n))


def test_a_users_rule_must_say_how_it_scales():
    @attrs.frozen(kw_only=True)
    class Sign(pr.Rule):
        @staticmethod
        def update(param, grad, state, hyper):
            return param - hyper.lr * pr.ops.sign(grad)

    @attrs.frozen(kw_only=True)
    class AdamLikeSign(Sign):
        scales_like: ClassVar[str] = "adam"

    with pytest.raises(ConfigError, match=r"Sign.*'0\.weight'.*scales_like"):
        rules_of(mlp(32), Sign(), pr.MuP(mlp(8)))
    assert rules_of(mlp(32), AdamLikeSign(), pr.MuP(mlp(8)))["2.weight"].lr_scale == 0.25


def test_it_multiplies_whatever_the_other_policies_decide_wherever_it_stands():
    policies = [
        pr.MuP(mlp(8)),
        pr.Policy(name="2.*", optimizer=pr.Lion(lr=Linear(1, 0, 10))),
        pr.LayerDecay(0.5, layers="2"),
    ]
    assert rules_of(mlp(32), pr.AdamW(), *policies)["2.weight"] == pr.Lion(
        lr=Linear(1, 0, 10), lr_scale=0.125
    )


def test_the_factors_outlast_a_scheduler_and_a_reload():
    model = mlp(32)
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1), [pr.MuP(mlp(8))], backend="torch")
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 9, div_factor=2, cycle_momentum=False)
    reloaded = pr.RegistryOptimizer(model, pr.SGD(lr=1), [pr.MuP(mlp(8))], backend="torch")
    reloaded.load_state_dict(optimizer.state_dict())
    for param in model.parameters():
        param.grad = -torch.ones_like(nn.init.zeros_(param))
    reloaded.step()
    steps = [float(param.detach().mean()) for param in model.parameters()]
    assert steps == [2, 2, 0.5, 2, 0.5, 2, 0.125, 0.5]


def test_explain_shows_the_factors():
    optimizer = pr.RegistryOptimizer(mlp(32), pr.AdamW(), [pr.MuP(mlp(8))])
    text = " ".join(optimizer.explain().split())
    assert "(lr_scale x0.25; weight_decay x4; initial std x0.5 of the base's) 2.weight" in text
    assert "initial std x0.25 of the base's) 6.weight" in text


def transformer(width, heads, tied):
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(9, width),
            "mixer": nn.TransformerEncoderLayer(width, heads, width),
            "head": nn.Linear(width, 9),
        }
    )
    if tied:
        model["head"].weight = model["table"].weight
    return model


@pytest.mark.filterwarnings("error")
def test_it_names_what_only_the_model_can_do():
    base = transformer(8, 2, tied=True)
    with pytest.warns(UserWarning, match=r"'table\.weight' is tied.*by 0\.25.*'mixer\.self_attn'"):
        rules = rules_of(transformer(32, 2, tied=True), pr.AdamW(), pr.MuP(base))
    assert rules["table.weight"].lr_scale == 1
    with pytest.warns(UserWarning, match="attention logits"):
        pr.initialize(transformer(32, 2, tied=False), [pr.MuP(transformer(8, 2, tied=False))])
    pr.initialize(transformer(32, 8, tied=False), [pr.MuP(transformer(8, 2, tied=False))])
    pr.initialize(transformer(32, 2, tied=True), [pr.MuP(base, warn=False)])


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        (lambda: [pr.MuP(mlp(8)[:3])], r"the base has no '4\.weight'"),
        (lambda: [pr.MuP({"width": 8})], "only a Trainer"),
        (lambda: [pr.MuP(64)], "base must be the model"),
        (lambda: [pr.MuP(mlp(8)), pr.MuP(mlp(8))], "both a MuP"),
    ],
)
def test_a_bad_base_is_refused(policies, message):
    with pytest.raises(ConfigError, match=message):
        rules_of(mlp(32), pr.AdamW(), *policies())
