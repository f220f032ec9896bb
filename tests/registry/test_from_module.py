import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError, RegistryError


class OwnRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))


class Whitening(nn.GroupNorm):
    pass


class NormedLinear(nn.Linear):
    pass


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.zeros(1, 3, 4))
        self.experts = nn.Parameter(torch.zeros(2, 4, 4))
        self.gate = nn.Parameter(torch.zeros(4))
        self.register_buffer("cache", torch.zeros(1), persistent=False)


def tags_of(module):
    return {info.name: " ".join(sorted(info.tags)) for info in pr.Registry.from_module(module)}


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (OwnRMSNorm(), ["norm"]),
        (Whitening(1, 4), ["norm", "bias norm"]),
        (nn.LayerNorm((2, 3)), ["norm", "bias norm"]),
        (nn.BatchNorm1d(2), ["norm", "bias norm", "computed", "computed", "computed"]),
        (NormedLinear(4, 1), ["weight", "bias"]),
        (nn.ConvTranspose2d(1, 1, 1), ["weight", "bias"]),
        (nn.EmbeddingBag(3, 2), ["embedding"]),
        (nn.GRU(2, 2), ["weight", "weight", "bias", "bias"]),
        (nn.MultiheadAttention(2, 1), ["weight", "bias", "weight", "bias"]),
        (nn.PReLU(), [""]),
        (nn.Conv1d(2, 2, 3), ["kernel weight", "bias"]),
        (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), ["bias", "", "weight"]),
        (nn.utils.parametrizations.weight_norm(nn.Embedding(2, 2)), ["", "embedding"]),
        (Patches(), ["embedding", "weight", ""]),
        (nn.utils.parametrizations.orthogonal(nn.Embedding(3, 3)), ["embedding", "computed"]),
    ],
)
def test_tags_come_from_module_types(module, expected):
    assert tags_of(module) == dict(zip(module.state_dict(), expected, strict=True))


def test_heads_and_routers_are_told_from_layers_of_like_names():
    def module(*names, **children):
        return nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names} | children)

    block = module("heads", mlp=module("gate", "fc"), moe=module("gate", "experts"))
    model = module(stem=module("fc", "fc2"), blocks=nn.ModuleList([block]), top=module("fc"))
    assert {name: tags for name, tags in tags_of(model).items() if tags != "weight"} == {
        "blocks.0.moe.gate.weight": "router weight",
        "top.fc.weight": "head weight",
    }


def tied_model():
    model = nn.ModuleDict({"table": nn.Embedding(5, 3), "head": nn.Linear(3, 5)})
    model.head.weight = model.table.weight
    return model


def test_a_tied_tensor_has_one_record():
    model = tied_model()
    registry = pr.Registry.from_module(model)
    assert tags_of(model) == {"table.weight": "embedding head shared", "head.bias": "bias head"}
    assert registry["head/weight"] is registry[model.table.weight] is next(iter(registry))
    assert registry["table.weight"].aliases == ("head.weight",)
    assert "head.bias" in registry and "head.bias" not in registry.select(ndim=2)
    with pytest.raises(KeyError, match=r"Did you mean 'head\.bias'"):
        registry["head.bais"]


def test_wrappers_do_not_show_in_names():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    registry, names = pr.Registry.from_module(model), list(model.state_dict())
    version = registry.version
    model[0] = checkpoint_wrapper(model[0])
    assert pr.Registry.from_module(nn.DataParallel(model)) is registry
    assert ([info.name for info in registry], registry.version) == (names, version)


def test_a_module_and_its_parent_agree_on_masters_and_rules():
    def forward(model, x):
        return brew.fc(model, x, "fc", 2, optimizer=pr.SGD(), dtype=torch.bfloat16)

    helper, plain = pr.ModelHelper(forward), nn.Linear(2, 2)
    helper(torch.ones(2))
    parent = nn.Sequential(helper, plain)
    outer = pr.Registry.from_module(parent)
    outer.cast(torch.bfloat16, name="1.*")
    outer.seal()
    assert outer["0.fc.weight"].master is helper.registry["fc.weight"].master is not None
    assert outer["0.fc.weight"].optimizer == pr.SGD()
    assert outer["1.bias"].master is pr.Registry.from_module(plain)["bias"].master is not None
    with pytest.raises(RegistryError, match="sealed"):
        helper.create_param("late", (1,))

    twin = copy.deepcopy(parent)
    pr.Registry.from_module(twin)["0.fc.bias"].optimizer = pr.Adam()
    assert twin[0].registry["fc.bias"].optimizer == pr.Adam()
    assert helper.registry["fc.bias"].optimizer == pr.SGD()


def test_refresh_follows_replaced_added_and_removed_parameters():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    registry = pr.Registry.from_module(model)
    record, matrices = registry["0.weight"], registry.select(ndim=2)
    record.optimizer = pr.SGD()
    registry.refresh()
    assert not registry.refresh()

    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert registry.refresh()
    assert record.param is model[0].weight and record.optimizer == pr.SGD()

    model[1].running_mean = torch.ones(2)
    assert not registry.refresh()
    assert registry["1.running_mean"].param is model[1].running_mean

    model[0].extra = nn.Linear(2, 2, bias=False)
    del model[1]
    assert registry.refresh()
    assert [info.name for info in registry] == list(model.state_dict())
    assert [info.name for info in matrices] == ["0.weight", "0.extra.weight"]


def test_a_tie_made_later_merges_two_records():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    registry = pr.Registry.from_module(model)
    model[1].weight = model[0].weight
    assert registry.refresh()
    assert [info.names for info in registry] == [("0.weight", "1.weight")]


def test_a_broken_tie_stops_the_next_step_until_it_is_mended_or_accepted():
    model = tied_model()
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1))
    model.load_state_dict(model.state_dict(), assign=True)
    for _ in range(2):
        with pytest.raises(RegistryError, match=r"'table\.weight', 'head\.weight'"):
            optimizer.step()

    model.head.weight = model.table.weight
    expected = model.table.weight.detach() - 1
    model.table.weight.sum().backward()
    optimizer.step()
    assert torch.equal(model.head.weight, expected)

    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.warns(UserWarning, match="trained apart"):
        assert tags_of(model)["head.weight"] == "head weight"


def test_a_tied_parameter_has_one_state_one_master_and_one_update():
    model = tied_model()
    pr.Registry.from_module(model).cast(torch.bfloat16, tags="shared")
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=0.25, momentum=0.9))
    info = optimizer.registry["head.weight"]
    expected = info.master - 0.5
    (model.table.weight.sum() + model.head.weight.sum()).backward()
    optimizer.step()
    assert torch.equal(info.master, expected)
    assert sum(len(group["params"]) for group in optimizer.param_groups) == 2


def test_cast_keeps_the_original_and_can_be_undone():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), Patches())
    registry, weight = pr.Registry.from_module(model), model[0].weight
    original, x = weight.detach().clone(), torch.randn(2, 1, 2, 2)
    model[0](x).sum().backward()
    registry.cast(torch.bfloat16)
    assert model[0].weight is weight and torch.equal(weight, original.bfloat16())
    assert model[1].num_batches_tracked.dtype == torch.int64
    assert model[2].cache.dtype == torch.float32
    model[:2](x.bfloat16()).sum().backward()
    assert weight.grad.dtype == copy.deepcopy(model)[0].weight.grad_dtype == torch.float32

    model.load_state_dict(model.state_dict(), assign=True)
    registry.refresh()
    weight = model[0].weight
    weight.sum().backward()
    assert weight.grad.dtype == torch.float32

    weight.data[0] = original[0] = 3
    registry.cast(torch.float16, grad_dtype=torch.float16)
    assert weight.grad.dtype == torch.float16
    registry.cast(torch.float32)
    assert torch.equal(weight, original) and registry["0.weight"].master is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": torch.int8}, "dtype must be"),
        ({"dtype": torch.float16, "grad_dtype": torch.bfloat16}, "grad_dtype must be"),
        ({"dtype": torch.float16, "tags": "wieght"}, "Did you mean 'weight'"),
        ({"dtype": torch.float16, "tag": "weight"}, "Did you mean 'tags'"),
    ],
)
def test_a_bad_cast_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        pr.Registry.from_module(nn.Linear(2, 2)).cast(**arguments)


def test_a_lazy_module_must_run_first():
    model = nn.LazyLinear(2)
    with pytest.raises(RegistryError, match="Run the model once"):
        pr.RegistryOptimizer(model, pr.SGD())
    model(torch.ones(3))
    assert tags_of(model) == {"weight": "weight", "bias": "bias"}
