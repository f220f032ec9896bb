"""``pr.initialize``."""

import copy
import math

import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew, init
from paramreg.errors import ConfigError, RegistryError

NORMAL = pr.Policy(tags=["weight", "embedding"], init=init.Normal(0.02))


def net(width, fill=None):
    sizes = {"first": (40, width), "hidden": (width, 2 * width), "head": (2 * width, 40)}
    model = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    for layer in model.values() if fill else ():
        fill(layer.weight)
    return model


def helper(width, weight_init=None):
    def forward(model, ids):
        x = brew.embedding(model, ids, "table", 9, width, padding_idx=2, weight_init=weight_init)
        return brew.fc(model, x, "out", width, weight_init=weight_init)

    return pr.ModelHelper(forward, seed=0).build(torch.zeros(1, dtype=torch.long))


def assert_equal(model, values):
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)


def test_an_init_gives_what_declaring_it_would_and_an_optimizer_never_applies_it():
    model = helper(4)
    before = copy.deepcopy(model.state_dict())
    pr.RegistryOptimizer(model, pr.SGD(), [NORMAL]).apply([NORMAL])
    assert_equal(model, before)
    random_state = torch.get_rng_state()
    pr.initialize(model, [pr.Policy(init=init.Constant(0)), NORMAL])
    assert torch.equal(random_state, torch.get_rng_state())
    assert_equal(model, helper(4, init.Normal(0.02)).state_dict())
    pr.initialize(model, [NORMAL], seed=1)
    assert not torch.equal(model.out.weight, helper(4, init.Normal(0.02)).out.weight)


def test_ties_masters_and_padding_rows_are_kept():
    model = nn.ModuleDict({"table": nn.Embedding(9, 4, padding_idx=1), "head": nn.Linear(4, 9)})
    model["head"].weight = model["table"].weight
    half = copy.deepcopy(model)
    registry = pr.Registry.from_module(half)
    registry.cast(torch.bfloat16)
    for each in (model, half):
        pr.initialize(each, [pr.Policy(name="head.weight", init=init.Normal())])
    assert half["head"].weight is half["table"].weight
    assert torch.equal(registry["table.weight"].master, model["table"].weight)
    assert torch.equal(half["table"].weight, model["table"].weight.bfloat16())
    assert model["table"].weight.any(1).tolist() == [row != 1 for row in range(9)]
    other = pr.Policy(name="table.weight", init=init.Uniform())
    with pytest.raises(ConfigError, match="one tied parameter"):
        pr.initialize(model, [pr.Policy(name="head.weight", init=init.Normal()), other])


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "fill",
    [
        None,
        lambda weight: nn.init.normal_(weight, std=0.02),
        nn.init.kaiming_normal_,
        lambda weight: nn.init.kaiming_normal_(weight, mode="fan_out"),
        nn.init.xavier_uniform_,
    ],
)
def test_mup_scales_from_the_bases_deviation_however_the_model_was_initialized(fill, device):
    torch.manual_seed(0)
    narrow, wide = net(32, fill), net(512, fill)
    with torch.device(device):
        policies = [pr.MuP(net(32, fill))]
    for _ in range(2):  # the second call changes nothing
        pr.initialize(wide, policies)
        ratios = [(wide[name].weight.std() / narrow[name].weight.std()).item() for name in wide]
        assert ratios == pytest.approx([1, 1 / 4, 1 / 16], rel=0.06)
        assert (wide["hidden"].bias.std() / narrow["hidden"].bias.std()).item() == pytest.approx(
            1, rel=0.2
        )


def test_a_base_with_values_shows_an_unusual_initialization():
    def fill(weight):
        nn.init.normal_(weight, std=1 / weight.shape[1])

    torch.manual_seed(0)
    wide = net(512, fill)
    pr.initialize(wide, [pr.MuP(net(32, fill))])
    assert wide["hidden"].weight.std().item() == pytest.approx(1 / 32 / 4, rel=0.05)


@pytest.mark.parametrize(
    ("initializer", "std"),
    [(init.Normal(0.02), 0.02), (init.KaimingUniform(), math.sqrt(2 / 32)), (init.Constant(0), 0)],
)
def test_mup_scales_an_init_as_drawn_at_the_base_width(initializer, std):
    wide = net(512)
    pr.initialize(wide, [pr.MuP(net(32).to("meta")), pr.Policy(tags="weight", init=initializer)])
    assert wide["hidden"].weight.std().item() == pytest.approx(std / 4, rel=0.01)


def test_loaded_values_are_never_overwritten(tmp_path):
    model, saved = net(16), net(16)
    pr.save_weights(saved, tmp_path / "w.safetensors")
    pr.load_weights(
        pr.Registry.from_module(model).select(name="hidden.*"), tmp_path / "w.safetensors"
    )
    with pytest.warns(UserWarning, match=r"loaded values of 'hidden\.weight' are kept"):
        pr.initialize(model, [pr.Policy(tags="weight", init=init.Constant(0)), pr.MuP(net(4))])
    assert_equal(model["hidden"], saved["hidden"].state_dict())
    assert not model["head"].weight.any()

    external, loaded = pr.ModelHelper(), helper(4)
    external.create_param("w", (2, 2), init.External(torch.ones(2, 2)), tags="weight")
    loaded.load_state_dict(helper(4, init.Constant(1)).state_dict())
    for each in (external, loaded):
        before = copy.deepcopy(each.state_dict())
        with pytest.warns(UserWarning, match="are kept"):
            pr.initialize(each, [NORMAL])
        assert_equal(each, before)


def test_bad_input_is_refused():
    with pytest.raises(RegistryError, match="to_empty"):
        pr.initialize(net(4).to("meta"), [NORMAL])
    with pytest.raises(ConfigError, match="matches no parameter"):
        pr.initialize(net(4), [pr.Policy(tags="norm", init=init.Normal())])
    for bad in (0.02, nn.init.zeros_, init.External("weights.pt")):
        with pytest.raises(ConfigError, match=r"^init "):
            pr.Policy(init=bad)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_gets_the_same_values():
    model, scripted = (nn.Sequential(nn.Linear(3, 3, bias=False)) for _ in range(2))
    for each in (model, scripted := torch.jit.script(scripted)):
        pr.initialize(each, [NORMAL])
    assert_equal(scripted, model.state_dict())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_constant_bias_is_not_mistaken_for_torchs_default(device):
    base, model = nn.Linear(64, 64, device=device), nn.Linear(128, 128)
    for layer in (base, model):
        nn.init.constant_(layer.bias, 0.05)  # the default's standard deviation is 0.051
    pr.initialize(model, [pr.MuP(base)])
    assert model.bias.eq(0.05).all()
