"""On any mesh and placement, and on the same gradients, shards follow one process."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import paramreg as pr
from paramreg import modifiers, ops
from paramreg.registry.tensors import full_tensor
from tests import meshes
from tests.optim.cases import CASES, model_of

# Uneven shards, a stack, shards without rows or without columns, and a vector.
SMALL = [(7, 5), (5, 3, 4), (1, 6), (6, 1), (5,)]
# Large enough for narrow state. On 2 and on 3 ranks, the first two are cut between 8-bit blocks.
LARGE = [(7, 768), (3, 2, 768), (31, 141)]
FORMATS = [
    (torch.bfloat16, {"master": "extra8", "state_bits": 8}),
    (torch.bfloat16, {"master": "extra16", "state_bits": 16}),
    (torch.float16, {"master": "extra8", "state_bits": 16}),
    (torch.bfloat16, {"master": "none"}),
    (torch.float32, {"state_bits": 8}),
]
MASK = {"capacity_ratio": 0.6, "min_capacity": 3}
ELEMENT_WISE = [
    *("adamw", "sgd", "adam", "adagrad", "rmsprop", "adadelta"),
    *("ftrl", "lion", "ademamix", "schedule_free_adamw"),
]


def draw(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make(rule, place, shapes, dtype=torch.float32, backend="torch", policies=()):
    shapes = [shape for shape in shapes if len(shape) > 1 or not isinstance(rule, pr.Muon)]
    model = model_of(*(place(draw(shape, 0).to(dtype)) for shape in shapes))
    return pr.RegistryOptimizer(model, rule, policies, seed=1, backend=backend), model


def train(optimizer, model, place, steps):
    for step in steps:
        for number, param in enumerate(model):
            param.grad = place(draw(param.shape, 100 * step + number).to(param.dtype))
        optimizer.step()
    return optimizer


def contents(optimizer):
    """Return the full weights and the live state, without the state of matrix stages."""
    found = {}
    for info in optimizer.registry:
        found[info.name] = full_tensor(info.param.detach())
        for key, value in optimizer.state[info.param].items():
            if isinstance(value, DTensor) or not key.startswith(("gram", "basis", "torch_")):
                found[f"{info.name}.{key}"] = full_tensor(value).flatten()
    return found


def with_the_same_bits_as(optimizer):
    """Return policies that give 16-bit state to the tensors whose shards cut 8-bit blocks."""
    return [
        pr.Policy(name=info.name, set={"state_bits": 16})
        for info in optimizer.registry
        if any(
            key != "master_extra" and value.dtype == torch.bfloat16
            for key, value in optimizer.state[info.param].items()
        )
    ]


def compare(rule, place, shapes, tolerance, dtype=torch.float32, backend="torch", steps=2):
    sharded = train(*make(rule, place, shapes, dtype, backend), place, range(1, steps + 1))
    policies = with_the_same_bits_as(sharded)
    plain = make(rule, torch.clone, shapes, dtype, backend, policies)
    ours, theirs = contents(sharded), contents(train(*plain, torch.clone, range(1, steps + 1)))
    if isinstance(rule, pr.SOAP):  # one rank has its second moment
        ours, theirs = ({k: v for k, v in x.items() if "_sq" not in k} for x in (ours, theirs))
    where = f"{rule} on {next(iter(sharded.registry)).param.placements}: {{}}".format
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=where)
    return sharded


MODIFIERS = [
    [modifiers.ClipNorm(1.0), modifiers.L1(0.1), modifiers.L2(0.1), modifiers.MaxNorm(1.5)],
    [modifiers.GroupL1(0.1), modifiers.Cautious(), modifiers.Bounds(-1, 1)],
    [modifiers.CautiousDecay(), modifiers.ConstantNorm(2.0), modifiers.Average(0.5)],
]


class Centered(pr.Rule):
    """A user's rule with state for rows and for columns that span several dimensions."""

    def initial_state(self):
        return {"rows": pr.State(per="row"), "columns": pr.State(1.0, per="column")}

    @staticmethod
    def update(param, grad, state, hyper):
        state.rows += ops.row_sum(grad) + ops.row_max(-abs(grad))
        state.columns += ops.column_mean(grad)
        return param - 0.1 * (grad - state.rows) * state.columns


def every_rule():
    return [
        *(case.rule.replace(**MASK) for case in CASES.values()),
        pr.Muon(lr=0.1, layout="flatten", normalize=True),
        pr.Muon(lr=0.1, layout="stack", normalize=True),
        pr.Muon(lr=0.1, layout="transposed", normalize=True),
        *(pr.AdamW(lr=0.1, modifiers=each, **MASK) for each in MODIFIERS),
        Centered(),
    ]


def distributors(mesh_shape, names=None):
    meshes.muon_in_float64().start()
    mesh = meshes.make_mesh(mesh_shape)
    placements = meshes.placements_on(mesh)
    return [meshes.distributor(mesh, placements[name]) for name in names or placements]


def check_every_rule(mesh_shape):
    for place, rule in itertools.product(distributors(mesh_shape), every_rule()):
        compare(rule, place, SMALL, 1e-9, torch.float64)


def check_same_bits(mesh_shape):
    names = itertools.cycle(ELEMENT_WISE)
    for place, (dtype, storage) in itertools.product(distributors(mesh_shape), FORMATS):
        compare(CASES[next(names)].rule.replace(**storage, **MASK), place, LARGE, 0, dtype)


def check_fused_backend(mesh_shape, names, backend):
    narrow = pr.AdamW(lr=0.1, master="extra8", state_bits=8, **MASK)
    for place in distributors(mesh_shape, names):
        compare(narrow, place, LARGE, 0, torch.bfloat16, backend)
        compare(pr.Adafactor(modifiers=MODIFIERS[0][-1:]), place, SMALL, 1e-5, backend=backend)


def check_which_tensors_keep_8_bits(mesh_shape):
    (place,) = distributors(mesh_shape, ["last_two" if len(mesh_shape) > 1 else "last"])
    optimizer, model = make(pr.AdamW(state_bits=8), place, LARGE)
    dtypes = [optimizer.state[param]["exp_avg"].dtype for param in model]
    assert dtypes == [torch.int8, torch.int8, torch.bfloat16]
    narrow, wide = optimizer.explain().split("with 16-bit state")
    assert "7x768" in narrow and "3x2x768" in narrow and "31x141" in wide


def check_partial_gradients(mesh_shape):
    """Each rank has a different term of the gradient's sum, as under sequence parallelism."""
    world = dist.get_world_size()
    for place in distributors(mesh_shape):
        mesh = place(torch.zeros(1)).device_mesh

        def partial(grad, mesh=mesh):
            share = (dist.get_rank() + 1) / (world * (world + 1) / 2)
            return DTensor.from_local(grad * share, mesh, [Partial()] * mesh.ndim)

        ours = train(*make(pr.LAMB(), place, SMALL, torch.float64), partial, [1])
        theirs = train(*make(pr.LAMB(), torch.clone, SMALL, torch.float64), torch.clone, [1])
        torch.testing.assert_close(contents(ours), contents(theirs))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6)).double()


def check_fsdp_over_tensor_parallelism(rules):
    mesh = meshes.make_mesh((2, 2))
    meshes.muon_in_float64().start()
    for rule in rules:
        plain, sharded = network(), network()
        plan = {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "3": RowwiseParallel(output_layouts=Shard(1)),
        }
        fully_shard(parallelize_module(sharded, mesh["tp"], plan), mesh=mesh["dp"])
        default, policies = pr.AdamW(lr=0.1, **MASK), [pr.Policy(ndim=2, optimizer=rule)]
        ours, theirs = (
            pr.RegistryOptimizer(model, default, policies, max_grad_norm=0.5, backend="torch")
            for model in (sharded, plain)
        )
        for step in range(3):
            batch = draw((8, 4, 6), step).double()
            dp, tp = mesh.get_coordinate()
            (sharded(batch.chunk(2)[dp].chunk(2, 1)[tp]).square().sum() * 2).backward()
            plain(batch).square().sum().backward()
            for optimizer in ours, theirs:
                optimizer.step()
                optimizer.zero_grad()
        assert float(ours.last_step.grad_norm) == pytest.approx(float(theirs.last_step.grad_norm))
        weights = [full_tensor(param.detach()) for param in sharded.parameters()]
        torch.testing.assert_close(weights, list(plain.parameters()))


def check_a_sample():
    by_columns, strided = distributors((2, 2), ["fsdp_over_row_wise", "fsdp_over_column_wise"])
    compare(pr.AdamW(master="extra8", state_bits=8, **MASK), by_columns, LARGE, 0, torch.bfloat16)
    compare(Centered(), by_columns, SMALL, 1e-9, torch.float64)
    compare(CASES["soap"].rule, strided, SMALL, 1e-9, torch.float64)
    check_which_tensors_keep_8_bits((2, 2))


def check_real_model():
    # These gradients differ by rounding, which would choose the basis of a matrix's longer side.
    soap = pr.SOAP(lr=0.1, eps=1e-3, max_precondition_dim=6)
    rules = [pr.Muon(lr=0.1, normalize=True), pr.Adafactor(), soap]
    check_fsdp_over_tensor_parallelism(rules)


def check_all(mesh_shape):
    check_which_tensors_keep_8_bits(mesh_shape)
    check_same_bits(mesh_shape)
    check_partial_gradients(mesh_shape)
    check_every_rule(mesh_shape)


@pytest.mark.slow
def test_a_sample_of_rules_on_a_mesh_of_two_dimensions():
    meshes.run_ranks((4, check_a_sample))


@pytest.mark.slow
@pytest.mark.parametrize("mesh_shape", [(2,), (3,), (2, 2)], ids=str)
def test_every_rule_and_format_on_every_placement(mesh_shape):
    meshes.run_ranks((math.prod(mesh_shape), check_all, mesh_shape))


@pytest.mark.slow
def test_fsdp2_over_tensor_and_sequence_parallelism():
    meshes.run_ranks((4, check_real_model))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_fused_backends_on_shards_of_columns(backend, monkeypatch):
    pytest.importorskip(backend)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    meshes.run_ranks((2, check_fused_backend, (2,), ["last", "strided_columns"], backend))
