import copy
import io
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError, RegistryError

X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
OLD_DYNAMO = torch.__version__ < "2.13"  # docs/models.md has its two limits
SCHEDULED = pr.SGD(lr=pr.schedules.Linear(0.1, 0.0, steps=10))


def tower(model, x):
    return brew.fc(model, brew.fc(model, x, "fc1", 3).tanh(), "fc2", 3)


def siamese(model, left, right):
    with model.share({"right": "left"}):
        with model.scope("left"):
            a = tower(model, left)
        with model.scope("right"):
            b = tower(model, right)
    rule = SCHEDULED if OLD_DYNAMO else pr.SGD(lr=pr.schedules.Linear(0.1, 0.0, steps=10))
    gain = model.create_param("gain", (1,), pr.init.Constant(2.0), tags="scale", optimizer=rule)
    return gain * (a * b).sum(-1)


def gradients(model, *inputs, call=None):
    model.zero_grad()
    (model if call is None else call)(*inputs).sum().backward()
    return {name: param.grad for name, param in model.named_parameters()}


def test_a_siamese_model_equals_its_plain_twin():
    model = pr.ModelHelper(siamese, seed=0).build(X, -X)
    plain = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    plain[0].load_state_dict(model.left.fc1.state_dict())
    plain[2].load_state_dict(model.left.fc2.state_dict())
    (2 * plain(X) * plain(-X)).sum().backward()
    torch.testing.assert_close(gradients(model, X, -X)["left.fc1.weight"], plain[0].weight.grad)
    assert {info.name: sorted(info.tags) for info in model.registry} == {
        "left.fc1.weight": ["shared", "weight"],
        "left.fc1.bias": ["bias", "shared"],
        "left.fc2.weight": ["shared", "weight"],
        "left.fc2.bias": ["bias", "shared"],
        "gain": ["scale"],
    }


@pytest.mark.parametrize(
    ("name", "shape", "options", "message"),
    [
        ("training", (1,), {}, "reserved"),
        ("a/type", (1,), {}, "reserved, as an attribute of nn.Module"),
        ("new.type.w", (1,), {}, "reserved"),
        ("scope.w", (1,), {}, "attribute of ModelHelper"),
        ("a", (1,), {}, "already a scope"),
        ("a.w.x", (1,), {}, "already a parameter"),
        ("", (1,), {}, "empty"),
        ("x//y", (1,), {}, "empty"),
        (3, (1,), {}, "must be a string"),
        ("a.w", (3, 2), {}, r"has shape \(2, 3\).*\(3, 2\)"),
        ("a.w", (2, 3), {"dtype": torch.float64}, "float32.*float64"),
        ("b", (1.5,), {}, "Expected integers"),
        ("b", (-1,), {}, "negative"),
        ("b", (1,), {"tags": "Weight"}, "lower-case"),
        ("b", (1,), {"dtype": torch.int64}, "Tag it 'computed'"),
        ("b", (1,), {"dtype": "float16"}, "torch.dtype"),
        ("b", (1,), {"optimizer": torch.optim.SGD}, "TorchRule"),
        ("b", (1,), {"optimizer": pr.SGD(), "tags": "computed"}, "takes no optimizer"),
        ("b", (1,), {"initializer": 0.5}, "init.Constant"),
        ("b.c", (1,), {"initializer": pr.init.XavierUniform}, r"cannot fill 'b\.c'"),
    ],
)
def test_a_bad_declaration_is_explained_and_leaves_nothing(name, shape, options, message):
    model = pr.ModelHelper()
    model.create_param("a.w", (2, 3))
    with pytest.raises((ConfigError, RegistryError), match=message):
        model.create_param(name, shape, **options)
    assert [info.name for info in model.registry] == ["a.w"]
    assert [name for name, _ in model.named_modules()] == ["", "a"]


@pytest.mark.parametrize(
    "seal", [pr.ModelHelper.build, lambda m: pr.RegistryOptimizer(m, pr.SGD())]
)
def test_a_sealed_model_gains_parameters_only_by_growing(seal):
    model = pr.ModelHelper()
    head = model.create_param("head", (2, 2))
    seal(model)
    with pytest.raises(RegistryError, match=r"sealed.*Did you mean 'head'"):
        model.create_param("heat", (2, 2))
    with pytest.raises(RegistryError, match="sealed"):
        model.adopt("extra", nn.Linear(1, 1))
    with model.grow():
        model.build()
        child = model.create_param("child", (3, 2), pr.init.External(head[[0, 0, 1]]))
    assert torch.equal(child, head[[0, 0, 1]])
    with pytest.raises(RegistryError, match="sealed"):
        model.create_param("other", (1,))


def test_build_leaves_computed_values_and_random_state_alone():
    norm = nn.BatchNorm1d(3)

    def forward(model, x):
        random.random(), np.random.rand()
        model.create_param("calls", (), tags="computed", dtype=torch.int64).add_(1)
        x = model.adopt("norm", norm)(brew.batch_norm(model, brew.dropout(model, x), "bn") + 1)
        return model.adopt("head", nn.Linear(3, 1))(model.adopt("inner", inner)(x + 1))

    inner = pr.ModelHelper(lambda model, x: brew.batch_norm(model, x, "bn"))
    model = pr.ModelHelper(forward)
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]
    model.build(X)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    np.testing.assert_equal(np.random.get_state()[1:3], before[2])
    assert model.calls == norm.num_batches_tracked == 0
    assert not model.bn.running_mean.any() and not norm.running_mean.any()
    assert not model.registry["inner.bn.running_mean"].param.any()
    model(X)
    assert model.calls == 1 and model.bn.running_mean.any()


def test_a_failed_call_leaves_no_scope_behind():
    model = pr.ModelHelper(siamese).build(X, X)
    with pytest.raises(RegistryError, match="has shape"):
        model(X, X[:, :2])
    assert len(model.get_params()) == 5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_parameter_keeps_the_float32_draw_and_float32_gradients(dtype):
    model = pr.ModelHelper(seed=1)
    half = model.create_param("w", (4, 4), dtype=dtype)
    full = pr.ModelHelper(seed=1).create_param("w", (4, 4))
    assert torch.equal(model.registry["w"].master, full)
    assert torch.equal(half, full.to(dtype))
    for _ in range(1000):
        half.sum().backward()
    assert half.grad.eq(1000).all()


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_a_file, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_is_whole_and_independent(duplicate):
    model = pr.ModelHelper(siamese).build(X, X)
    model.registry.cast(torch.bfloat16, name="*fc1*")
    with model.scope("elsewhere"):
        twin = duplicate(model)
    assert torch.equal(twin(X, X), model(X, X))
    ours, theirs = model.registry["left.fc1.weight"], twin.registry["right.fc1.weight"]
    assert theirs.param is twin.left.fc1.weight is not ours.param
    assert torch.equal(theirs.master, ours.master) and theirs.master is not ours.master
    assert gradients(twin, X, X)["left.fc1.weight"].dtype == torch.float32
    assert ours.param.grad is None
    assert twin.registry["gain"].optimizer == model.registry["gain"].optimizer
    with pytest.raises(RegistryError, match="sealed"):
        twin.create_param("new", (1,))


def test_threads_do_not_see_each_others_scopes():
    both_inside = threading.Barrier(2, timeout=30)

    def forward(model, side):
        with model.scope(side):
            both_inside.wait()
            tensor = model.create_param("w", (1,))
            both_inside.wait()
        return model.get_param_info(tensor).name

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(pr.ModelHelper(forward), "ab")) == ["a.w", "b.w"]


def every_layer(model, tokens):
    x = brew.embedding(model, tokens, "table", 5, 4)
    with model.use_optimizer({"weight": pr.Muon(), "default": pr.AdamW()}), model.scope("block"):
        attention = lambda x: brew.causal_attention(model, x, "attention", 2)  # noqa: E731
        x = x + (attention(x) if OLD_DYNAMO else model.checkpoint(attention, x))
    x = brew.conv(model, brew.layer_norm(model, x, "ln"), "conv", 2, 1)
    x = brew.batch_norm(model, x, "bn")
    x = (
        model.adopt("adopted", ADOPTED)(x[:, 0])
        + brew.lstm_cell(model, x[:, 1], None, "cell", 4)[0]
    )
    x = x + brew.embedding_bag(model, tokens, None, "table", 5, 4, sparse=False)
    return brew.fc(model, x, "table", 5, bias=False).square()


ADOPTED = nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("forward", "inputs"), [(siamese, (X, -X)), (every_layer, (torch.tensor([[0, 4], [2, 2]]),))]
)
def test_the_whole_model_compiles_to_one_graph(forward, inputs):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model = pr.ModelHelper(forward, seed=0).build(*inputs)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for _ in range(2):
        torch.testing.assert_close(
            gradients(model, *inputs, call=compiled), gradients(model, *inputs)
        )
    assert len(graphs) == 1
    assert pr.Registry.from_module(compiled) is model.registry


def two_blocks(wrap):
    def forward(model, x):
        def block(x):
            return brew.dropout(model, brew.batch_norm(model, tower(model, x), "bn")).sin()

        x = block(x)
        with model.scope("second"):
            return wrap(model, block, x)

    return pr.ModelHelper(forward, seed=0).build(X)


def test_checkpoint_recomputes_in_the_same_scope_and_counts_a_batch_once():
    plain = two_blocks(lambda model, block, x: block(x))
    saving = two_blocks(lambda model, block, x: model.checkpoint(model.checkpoint, block, x))
    results = []
    for model in (plain, saving):
        torch.manual_seed(0)
        results.append((gradients(model, X), model.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_plain_checkpointing_is_refused_inside_a_model_and_allowed_around_it(reentrant):
    model = two_blocks(lambda model, block, x: checkpoint(block, x, use_reentrant=reentrant))
    with pytest.raises(RegistryError, match=r"Use model\.checkpoint"):
        gradients(model, X)

    model, x = pr.ModelHelper(siamese).build(X, X), X.clone().requires_grad_()
    around = gradients(model, call=lambda: checkpoint(model, x, x, use_reentrant=reentrant))
    torch.testing.assert_close(around, gradients(model, x, x))


def test_forward_reads_whatever_stands_in_the_slots():
    model = pr.ModelHelper(siamese).build(X, X)
    doubled = torch.func.functional_call(model, {"gain": torch.tensor([4.0])}, (X, X))
    torch.testing.assert_close(doubled, 2 * model(X, X))
    nn.utils.parametrize.register_parametrization(model.left.fc2, "weight", nn.Threshold(9, 0))
    assert not model(X, X).any()


def test_a_model_builds_on_the_meta_device_without_memory():
    def huge(model, x):
        x = brew.embedding_bag(model, x, None, "table", 10**11, 1000, dtype=torch.bfloat16)
        return brew.batch_norm(model, brew.fc(model, x, "fc", 10**9), "bn")

    with torch.device("meta"):
        model = pr.ModelHelper(huge).build(torch.zeros(2, 3, dtype=torch.int64))
    assert len(model.registry) == 7
    assert all(info.param.is_meta for info in model.registry)


def test_parameters_follow_the_model_and_its_inputs():
    assert pr.ModelHelper(tower).double().build(X).fc1.weight.dtype == torch.float64
    assert pr.ModelHelper(tower).build(X.to("meta")).fc1.weight.is_meta
    model = pr.ModelHelper(lambda model, x: brew.batch_norm(model, x, "bn")).build(X).double()
    assert model.registry["bn.running_var"].param is model.bn.running_var
    with torch.inference_mode():
        model = pr.ModelHelper(tower).build(X)
    assert gradients(model, X)["fc1.weight"].any()


def test_an_adopted_module_joins_with_its_tags_ties_and_scope():
    encoder = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3, bias=False))
    encoder[2].weight = encoder[0].weight

    def forward(model, x):
        with model.use_optimizer({"norm": pr.SGD()}), model.share({"b": "a"}):
            return model.adopt("a/enc", encoder)(x) + model.adopt("b/enc", encoder)(-x)

    model = pr.ModelHelper(forward).build(X)
    tied = model.registry["a.enc.0.weight"]
    assert tied.aliases == ("a.enc.2.weight", "b.enc.0.weight", "b.enc.2.weight")
    assert [i.name for i in model.registry if i.optimizer] == ["a.enc.1.weight", "a.enc.1.bias"]
    gradients(copy.deepcopy(model), X)
    assert encoder[0].weight.grad is None  # the copy used its own, though forward names this one


def test_adopting_another_form_under_one_name_is_refused():
    model = pr.ModelHelper()
    first = model.adopt("m", nn.Linear(2, 2))
    assert model.adopt("m", nn.Linear(2, 2)) is first
    with pytest.raises(RegistryError, match="not of the same form"):
        model.adopt("m", nn.Linear(2, 3))


def test_linked_models_keep_their_own_modes():
    def forward(model):
        return model.adopt("drop", nn.Dropout()).training

    training = pr.ModelHelper(forward).build()
    testing = pr.ModelHelper(forward, param_model=training).eval()
    assert [training(), testing(), training()] == [True, False, True]


def test_a_subclass_may_write_its_own_forward():
    class Net(pr.ModelHelper):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(3)

        def forward(self, x):
            return self.norm(brew.fc(self, x, "fc", 3))

    model = Net().build(X)
    assert {info.name for info in model.registry} == model.state_dict().keys()
    assert model.registry["norm.weight"].tags == {"norm"}


def test_build_copes_with_an_expanded_buffer():
    layer = nn.Linear(3, 3)
    layer.register_buffer("ones", torch.ones(1).expand(3))
    model = pr.ModelHelper(lambda model, x: model.adopt("layer", layer)(x)).build(torch.ones(3))
    assert model.registry["layer.ones"].param.tolist() == [1, 1, 1]


def test_build_leaves_a_lazy_norm_with_fresh_statistics():
    norm = nn.LazyBatchNorm1d()
    pr.ModelHelper(lambda model, x: model.adopt("norm", norm)(x)).build(torch.rand(5, 3) + 1)
    assert norm.running_mean.tolist() == [0, 0, 0] and norm.num_batches_tracked == 0


def test_an_optimizer_that_was_refused_does_not_seal_the_model():
    model = pr.ModelHelper()
    model.create_param("a", (2,))
    with pytest.raises(ValueError, match="No rule"):
        pr.RegistryOptimizer(model)
    assert model.create_param("b", (2,)).shape == (2,)


def test_a_parameter_that_is_created_frozen_trains_only_once_a_policy_unfreezes_it():
    def forward(model, x):
        fixed = model.create_param("fixed", (3,), pr.init.Constant(1.0), trainable=False)
        return x * fixed * model.create_param("free", (3,), pr.init.Constant(1.0))

    model = pr.ModelHelper(forward).build(X)
    for policies, moves in [([], False), ([pr.Policy(name="fixed", frozen=False)], True)]:
        optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=0.1), policies, backend="torch")
        model(X).sum().backward()
        optimizer.step()
        assert bool((model.fixed != 1).all()) == moves and (model.free != 1).all()
    pr.RegistryOptimizer(model, pr.SGD())
    assert not model.fixed.requires_grad
    with model.grow(), pytest.raises(RegistryError, match="created trainable"):
        model.create_param("free", (3,), trainable=False)
