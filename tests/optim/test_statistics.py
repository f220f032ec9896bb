"""Each parameter's three norms equal those that plain torch computes in float64."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import paramreg as pr
from paramreg import brew, modifiers
from paramreg.errors import ConfigError
from paramreg.kernels import convert
from paramreg.optim import estimated_distance
from paramreg.registry.tensors import full_tensor
from tests import meshes
from tests.optim.cases import CASES, assert_identical, awkward_tensors, give_gradients, model_of
from tests.optim.test_in_backward import TOKENS, Tied

FORMATS = {
    "float32": (torch.float32, {}),
    "extra8": (torch.bfloat16, {"master": "extra8", "state_bits": 8}),
    "no master": (torch.float16, {"master": "none", "capacity_ratio": 0.5, "min_capacity": 0}),
    "extra16": (torch.bfloat16, {"master": "extra16", "state_bits": 16}),
    "float16, extra8": (torch.float16, {"master": "extra8", "state_bits": 16}),
    "float16, float32": (torch.float16, {}),
    "bfloat16, no master": (torch.bfloat16, {"master": "none"}),
    "float64": (torch.float64, {}),
}


def widened(tensor):
    tensor = full_tensor(tensor.detach()).to_dense().cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to(float, copy=True)


def values_of(optimizer):
    return {info.name: widened(info.full_value()) for info in optimizer.registry}


def check_step(optimizer, step=None, grads=None, factor=1.0):
    """Take a step, and compare its statistics with the gradients and with the values around it."""
    if grads is None:
        grads = {i.name: i.param.grad for i in optimizer.registry if i.param.grad is not None}
    before = values_of(optimizer)
    (step or optimizer.step)()
    after, outcome = values_of(optimizer), optimizer.last_step
    expected = {
        name: [
            x.norm().item() for x in (widened(g) * factor, after[name] - before[name], after[name])
        ]
        for name, g in grads.items()
    }
    assert list(outcome.statistics) == list(expected)
    for name, one in outcome.statistics.items():
        found = [one.grad_norm, one.update_norm, one.weight_norm]
        assert found == pytest.approx(expected[name], rel=1e-6, abs=0, nan_ok=True), name
    total = math.sqrt(sum(norms[0] ** 2 for norms in expected.values()))
    assert outcome.grad_norm == pytest.approx(total, rel=1e-6, nan_ok=True)


def check_rule(rule, form, backend, device="cpu", place=None, **options):
    dtype, settings = FORMATS[form]
    if isinstance(rule, pr.TorchRule):  # it has no narrow state and no mask
        settings = {key: value for key, value in settings.items() if key == "master"}
    large = [torch.linspace(-1, 2, 33 * 131).view(33, 131).to(device, dtype)]
    if place:
        tensors = [place(each) for each in (*large, large[0][:2, :5], large[0][:7, :9] * 0.01)]
    else:
        tensors = awkward_tensors(rule, dtype, device) + large
    model, rule = model_of(*tensors), rule.replace(**settings)
    optimizer = pr.RegistryOptimizer(model, rule, backend=backend, statistics=True, **options)
    for step in range(3):
        give_gradients(step, model) if not place else give_sharded_gradients(step, model, place)
        if step == 1:
            model[1].grad = None
        check_step(optimizer, lambda: optimizer.step(grad_factor=-0.5), factor=0.5)
    return model


def give_sharded_gradients(step, model, place):
    generator = torch.Generator().manual_seed(step)
    for param in model:
        param.grad = place(torch.randn(param.shape, generator=generator).to(param.dtype))


def forms_for(name, offset):
    """AdamW takes every format, and each other rule takes one, which the offset varies."""
    forms = list(FORMATS)
    return forms if name == "adamw" else [forms[(list(CASES).index(name) + offset) % len(forms)]]


@pytest.mark.parametrize("name", CASES)
def test_every_rule(name):
    for form in forms_for(name, offset=0):
        check_rule(CASES[name].rule, form, "torch")


@pytest.mark.parametrize("form", list(FORMATS)[:2])
def test_every_backend(form, target):
    check_rule(CASES["adamw"].rule, form, *target)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_rule_in_every_format(name, fast_target):
    """Each fused kernel takes time to compile, so only the torch backend runs all the pairs."""
    for form in FORMATS if fast_target.backend == "torch" else forms_for(name, offset=1):
        check_rule(CASES[name].rule, form, *fast_target)


def test_the_gradient_norm_is_unscaled_and_before_clipping(fast_target):
    model = model_of(torch.ones(70_000, device=fast_target.device))
    rule, options = pr.SGD(lr=1, clip_value=1e-3), {"loss_scale": 8, "max_grad_norm": 1}
    optimizer = pr.RegistryOptimizer(
        model, rule, backend=fast_target.backend, statistics=True, **options
    )
    give_gradients(0, model)
    check_step(optimizer, factor=1 / optimizer.loss_scale)


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 0.0, 1e19, 1e30, math.nan])
def test_norms_whose_squares_do_not_fit_in_float32(scale, fast_target):
    values = torch.linspace(1, 2, 1000, device=fast_target.device)
    model = model_of(values * scale, values * torch.where(values > 1.5, scale, 1))
    rule = pr.SGD(lr=0.5)
    optimizer = pr.RegistryOptimizer(model, rule, backend=fast_target.backend, statistics=True)
    for param in model:
        param.grad = param.detach().flip(0)
    check_step(optimizer)


def test_complex_parameters_count_both_parts():
    model = model_of(torch.full((3,), 1 + 2j))
    model[0].grad = torch.full((3,), 3 - 4j)
    check_step(pr.RegistryOptimizer(model, pr.SGD(lr=0.1), backend="torch", statistics=True))


def test_statistics_change_no_stored_bit_and_without_them_kernels_sum_nothing():
    optimizers = []
    for statistics in False, True:
        model = model_of(torch.linspace(-1, 2, 33 * 131).view(33, 131).bfloat16())
        rule = CASES["adamw"].rule.replace(**FORMATS["extra8"][1])
        optimizers.append(pr.RegistryOptimizer(model, rule, statistics=statistics))
        give_gradients(0, model)
        optimizers[-1].step()
    assert_identical(*(next(iter(each.state.values())).values() for each in optimizers))
    assert_identical(*(values_of(each).values() for each in optimizers))
    (without,), (with_them,) = (o._stepper.plan.groups[0].stages.kernels for o in optimizers)
    assert not without.totals and len(with_them.totals) == 3
    assert not optimizers[0].last_step.statistics and optimizers[0].last_step.grad_norm is None


@pytest.mark.parametrize("name", ["lamb", "muon", "prodigy"])
def test_minimize(name):
    model, twin = Tied(), Tied()
    vectors = [pr.Policy(ndim=1, optimizer=pr.SGD())]
    optimizer = pr.RegistryOptimizer(
        model, CASES[name].rule, vectors, backend="torch", statistics=True
    )
    twin(TOKENS).backward()
    grads = {name: p.grad for name, p in twin.named_parameters() if p.grad is not None}
    check_step(optimizer, lambda: optimizer.minimize(model(TOKENS), grad_factor=2), grads, factor=2)


def test_a_skipped_step_has_its_gradients_and_the_unchanged_weights(fast_target):
    check_skipped_steps(*fast_target)


def check_skipped_steps(backend, device, **settings):
    model = model_of(*torch.ones(3, 5, 2, device=device))
    options = {"backend": backend, "statistics": True, "max_grad_norm": 1}
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1, **settings), **options)
    for step in range(6):
        give_gradients(step, model)
        if step in (0, 2, 3, 5):
            model[1].grad[0] = math.nan
        if step in (3, 5):
            model[0].detach().mul_(3)
        check_step(optimizer)
        assert optimizer.last_step.culprits == ["1"] * (step not in (1, 4))


def test_an_outcome_keeps_its_numbers_and_can_be_pickled():
    model = model_of(torch.zeros(4))
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=0.5), backend="torch", statistics=True)
    outcomes = []
    for value in 1.0, 2.0, math.nan:
        model[0].grad = torch.full((4,), value)
        optimizer.step()
        outcomes.append(optimizer.last_step)
    assert [each.statistics["0"] for each in outcomes[:2]] == [(2, 1, 1), (4, 2, 3)]
    assert pickle.loads(pickle.dumps(outcomes[1])).statistics == {"0": (4, 2, 3)}
    assert math.isnan(copy.deepcopy(optimizer).last_step.grad_norm)
    assert not outcomes[2].skipped and not outcomes[2].culprits  # no option asked for a check


def lookup(model, indices):
    return brew.embedding_bag(model, indices, None, "table", 700, 6).sum()


@pytest.mark.parametrize("form", list(FORMATS)[:2])
def test_a_sparse_table_is_read_whole_only_after_an_outside_write(form, target, monkeypatch):
    check_sparse_table(form, *target, monkeypatch)


def check_sparse_table(form, backend, device, monkeypatch, **more):
    reads, read = [], convert.squared_norm
    monkeypatch.setattr(convert, "squared_norm", lambda *args: reads.append(step) or read(*args))
    dtype, settings = FORMATS[form]
    model = pr.ModelHelper(lookup).build(torch.zeros(1, 1, dtype=int)).to(device, dtype)
    rule = pr.Adagrad(lr=0.5, **settings, **more)
    options = {"backend": backend, "statistics": True, "max_grad_norm": 100}
    optimizer, table = pr.RegistryOptimizer(model, rule, **options), model.table.weight
    for step in range(5):
        indices, scale = torch.tensor([[step, 7], [7, 499]]), math.nan if step == 2 else 1
        if step == 3:
            table.detach()[100:] *= 2
        (model(indices.to(device)) * scale).backward()
        grad = torch.zeros(700, 6).index_add_(0, indices.flatten(), torch.full((4, 6), 1.0 * scale))
        check_step(optimizer, grads={"table.weight": grad})
    assert reads == [0, 3]


def test_sparse_and_dense_gradients_in_turn_and_a_write_that_no_counter_sees():
    model = model_of(*torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0)))
    rule = pr.Adagrad(lr=0.5, modifiers=[modifiers.ClipNorm(1.0)])
    optimizer = pr.RegistryOptimizer(model, rule, backend="torch", statistics=True)
    for step, is_sparse in enumerate([True, True, False, True, True]):
        give_gradients(step, model)
        if is_sparse:
            model[0].grad = (model[0].grad * torch.eye(4)[step % 4, :, None]).to_sparse(1)
        check_step(optimizer)
    model[0].data *= 5
    for _ in range(70):
        optimizer.step()
    check_step(optimizer)


def check_on_shards():
    mesh = meshes.make_mesh((dist.get_world_size(),))
    for number, name in enumerate(name for name in CASES if name != "torch_rule"):
        for turn, form in enumerate(forms_for(name, offset=2)):
            place = meshes.distributor(mesh, [Shard((number + turn) % 2)])
            options = {"max_grad_norm": 5} if number % 3 else {}
            check_rule(CASES[name].rule, form, "torch", place=place, **options)

    place = meshes.distributor(mesh, [Shard(0)])
    model = model_of(place(torch.ones(4, 2)), torch.ones(2), place(torch.ones(2, 2)))
    optimizer = pr.RegistryOptimizer(
        model, pr.SGD(), backend="torch", statistics=True, skip_spikes=6
    )
    for step in range(12):
        grads = [torch.ones(param.shape) for param in model]
        grads[0][3], grads[2][0] = (99 if step == 10 else 1), (math.nan if step == 11 else 1)
        model[0].grad, model[1].grad, model[2].grad = place(grads[0]), grads[1], place(grads[2])
        check_step(optimizer)
        if dist.get_rank() == step % 3:  # reading is not a collective
            assert optimizer.last_step.culprits == {10: ["0"], 11: ["2"]}.get(step, [])
    assert optimizer.updates == 10


@pytest.mark.slow
def test_every_rule_and_every_format_on_three_ranks():
    meshes.run_ranks((3, check_on_shards))


@pytest.mark.slow
@pytest.mark.sim
@pytest.mark.parametrize("options", [{}, {"skip_spikes": 6}], ids=str)
def test_offloaded_parameters_that_travel_in_chunks(options, sim, monkeypatch):
    monkeypatch.setattr("paramreg.optim.offload.staging.MAX_BUFFER_BYTES", 4096)
    for name, form in ("adamw", "extra8"), ("lamb", "float32"), ("muon", "extra16"):
        check_rule(CASES[name].rule.replace(offload=True), form, "auto", "sim", **options)
    check_skipped_steps("auto", "sim", offload=True)
    check_sparse_table("extra8", "auto", "sim", monkeypatch, offload=True)


@pytest.mark.sim
def test_a_device_waits_for_no_number_of_a_step_until_one_is_read(sim):
    check_skipped_steps("torch", "sim")
    model = model_of(*torch.ones(2, 5, device="sim"))
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(), statistics=True, skip_spikes=6)
    for step in range(13):
        for param in model:
            param.grad = torch.full((5,), 100.0 if step == 11 else 1.0, device="sim")
        sim.reset()
        optimizer.step()
        outcome, statistics = optimizer.last_step, optimizer.last_step.statistics
        assert sim.counts["waits"] == 0 and sim.counts["to_host"] == 8  # the norm is on its way
        assert outcome.is_spike == (step == 11) == (statistics["0"].update_norm == 0)
        assert sim.counts["waits"] > 0
    assert optimizer.updates == 12

    # Step counts are on the host, so a step must learn whether the one before it was skipped.
    sim.reset()
    for _ in range(3):
        optimizer.step()
    assert sim.counts["waits"] == 2 and sim.counts["to_host"] == 3 * 8


def test_prodigys_distance_can_be_read():
    model = model_of(torch.ones(3), torch.ones(3))
    policies = [pr.Policy(name="1", optimizer=pr.Prodigy(d0=0.5))]
    optimizer = pr.RegistryOptimizer(model, pr.SGD(), policies, backend="torch")
    assert estimated_distance(optimizer) == optimizer.state[model[1]]["d"] == 0.5
    assert estimated_distance(pr.RegistryOptimizer(model_of(torch.ones(3)), pr.SGD())) is None


def test_statistics_must_be_a_bool():
    with pytest.raises(ConfigError, match="statistics must be True or False, got 'no'"):
        pr.RegistryOptimizer(model_of(torch.ones(3)), pr.SGD(), statistics="no")
