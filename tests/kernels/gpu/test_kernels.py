"""Triton's kernels against the other backends, where the battery does not look."""

import math

import numpy as np
import pytest
import torch

import paramreg as pr
from paramreg import brew
from paramreg.errors import RegistryError
from paramreg.kernels import capacity
from paramreg.kernels.kernel import GRAD
from paramreg.kernels.launcher import Operands, SparseGradient, StepInputs
from paramreg.kernels.layout import layout_of
from paramreg.kernels.program import program_for
from paramreg.kernels.storage import PARAM
from paramreg.kernels.table import field
from tests.kernels.gpu.rules import EveryOperation, Standardised
from tests.optim.cases import assert_identical, model_of, train

launchers = pytest.importorskip("paramreg.kernels.gpu.launchers", reason="needs Triton")
tiles = pytest.importorskip("paramreg.kernels.gpu.tiles")
uploads = pytest.importorskip("paramreg.kernels.gpu.uploads")


def assert_same_numbers(ours, theirs):
    torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "rows"])
def test_masks_equal_the_other_backends_bit_for_bit(device, sparse):
    def moved(backend, device):
        shapes = [(80, 128), (67, 71), (3, 1), (40, 20)]
        model = model_of(*(torch.zeros(shape, device=device) for shape in shapes))
        rule = pr.SGD(lr=1.0, capacity_ratio=0.3, min_capacity=500)
        optimizer = pr.RegistryOptimizer(model, rule, backend=backend, seed=7)
        promised = [optimizer.capacity_mask(str(i)).cpu() for i in range(len(model))]
        for param in model:
            param.grad = torch.ones_like(param).to_sparse(1) if sparse else torch.ones_like(param)
        optimizer.step()
        assert_identical([(param != 0).cpu() for param in model], promised)
        return promised

    masks = moved("triton", device)
    assert 0.28 < masks[0].float().mean() < 0.32 and masks[3].sum() == 500
    assert_identical(masks, moved("torch", "cpu"))
    assert_identical(masks, moved("numba", "cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_arithmetic_is_ieee(device, dtype):
    generator, limits = torch.Generator().manual_seed(0), torch.finfo(dtype)
    special = [0, 1, -1, math.inf, -math.inf, math.nan, limits.tiny / 8, limits.tiny, limits.max]
    pairs = torch.cartesian_prod(*[torch.tensor(special, dtype=dtype)] * 2)
    start, grad = torch.cat([pairs, torch.randn(900, 2, generator=generator, dtype=dtype) * 9]).T
    model = model_of(start.contiguous().to(device))
    optimizer = pr.RegistryOptimizer(model, EveryOperation(), backend="triton")
    model[0].grad = grad.contiguous().to(device)
    optimizer.step()

    p, g, real = start.numpy(), grad.numpy(), start.numpy().dtype.type
    with np.errstate(all="ignore"):
        logic = (g <= 0) + 2 * np.isnan(g) + 4 * (g != p) + 8 * (g < np.inf)
        expected = {
            "quotient": p / g,
            "root": np.sqrt(abs(g)),
            "product": p * g + real(0.1),
            "logic": logic.astype(real),
            "uniform": np.full_like(p, np.sqrt(real(0.5)) / real(3)),
            "zero_signs": 1 / np.where(p < 0, real(-0.0), -g),
        }
    state = optimizer.state[model[0]]
    for name, values in expected.items():
        values[abs(values) < limits.tiny] = 0  # state is flushed on purpose, and only state
        assert_same_numbers(state[name], torch.from_numpy(values))
    assert_same_numbers(model[0].detach(), -grad)
    close = {"rtol": 8 * limits.eps, "atol": 8 * limits.eps, "equal_nan": True}
    library = {
        "power": grad.exp() + start.log(),
        "tanh": grad.tanh() * math.tanh(0.5),
        "angle": start.atan2(grad) * torch.full_like(grad, 0.5).atan2(grad.abs()),
        "softplus": grad.logaddexp(torch.zeros_like(grad)),
    }
    torch.testing.assert_close({name: state[name].cpu() for name in library}, library, **close)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_and_every_tie_converts_as_in_torch(device, dtype):
    def after_a_step_to(values):
        model = model_of(torch.zeros(len(values), device=device))
        pr.Registry.from_module(model).cast(dtype, grad_dtype=values.dtype)
        optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1.0), backend="triton")
        model[0].grad = -values.to(device)
        optimizer.step()
        return model[0].detach(), optimizer.state[model[0]]["master"]

    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    param, master = after_a_step_to(halves)
    assert_same_numbers(param, halves)
    assert_same_numbers(master, halves.float())

    ties = ((halves[1:].double() + halves[:-1].double()) / 2).float()
    beside = [ties[::16].nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    edges = torch.tensor([65519.99, 65520, torch.finfo().max, -torch.finfo().max])
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    values = torch.cat([ties, *beside, edges, nans])
    assert_same_numbers(after_a_step_to(values)[0], values.to(dtype))


def test_views_at_any_alignment_leave_their_neighbours_alone(device):
    memory = torch.zeros(5000, device=device)
    spans = [slice(0, 16), slice(17, 49), slice(52, 59), slice(64, 4169), slice(4170, 4171)]
    model = model_of(*(memory[span] for span in spans))
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1.0), backend="triton")
    grads, expected = torch.arange(1.0, 5002, device=device)[1:], torch.zeros_like(memory)
    for param, span in zip(model, spans, strict=True):
        param.grad, expected[span] = grads[span], -grads[span]
    optimizer.step()
    assert_identical([memory], [expected])


@pytest.mark.parametrize("tile", ["elements", "blocks", "touched_rows"])
def test_offsets_have_64_bits(device, tile, monkeypatch):
    """The addresses are moved back, as if the tensor's last elements were all that existed."""
    far, key, sparse, by_rows = 5 << 32, (3, 4), tile == "touched_rows", tile == "blocks"
    param, grad = torch.zeros(2, 8, device=device), torch.ones(2, 8, device=device)
    rule = pr.SGD(lr=1.0)
    program = program_for(rule, layout_of(rule, param.shape, param.dtype))
    stages, buffer = program.stages(masked=True), program.storage.buffers[PARAM]
    kind = launchers.TritonRowLauncher if sparse else launchers.TritonLauncher
    operands = Operands("far", param, {buffer.place: param}, (1, 2, 8), 11, far + 16)
    launcher = kind(stages, [operands], torch.float32)
    if sparse:
        rows = torch.tensor([0, 1], device=device) + far // 8
        launcher.take_gradients([SparseGradient(rows, grad, in_range=True)])
    else:
        launcher.take_gradients([grad])
        launcher.table[0, field(GRAD)] -= far * 4
        task = [0, far // 8, far // 8 + 2] if by_rows else [0, far, far + 16]
        monkeypatch.setattr(tiles, "split_into_tasks", lambda *_: np.array([task]))
        monkeypatch.setattr(kind, "_make_writer", tiles.Blocks if by_rows else tiles.Elements)
    launcher.table[0, field(buffer)] -= far * 4

    words = capacity.mask_inputs(np.array([key]), np.array([1 << 31]))
    scalars, totals = np.array([program.scalars(rule, 1)]), param.new_zeros(1, 0)
    launcher.run(stages.kernels[0], StepInputs(scalars, np.array([0]), words, totals))
    active = capacity.element_hash(torch.arange(16) + far + 11, *key) < 1 << 31
    assert_same_numbers(param.flatten(), -active.float())


def three_tables(model, ids, offsets, weights):
    wide = brew.embedding_bag(model, ids, offsets, "wide", 30, 150, per_sample_weights=weights)
    brew.embedding(model, ids[:0], "idle", 5, 3, sparse=True)
    narrow = brew.embedding(model, ids % 7, "narrow", 9, 2, sparse=True)
    return wide.float().sin().sum() + narrow.float().cos().sum()


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (pr.RowWiseAdagrad(lr=0.1, weight_decay=0.1), torch.float32),
        (pr.AdamW(lr=0.1, eps=0.1, capacity_ratio=0.5, min_capacity=0), torch.bfloat16),
        (Standardised(lr=0.1), torch.float32),
    ],
    ids=["row_state", "master", "nested_means"],
)
def test_sparse_rows_follow_the_torch_backend(device, rule, dtype):
    """Row 4 repeats across three tasks, and the wide rows take three blocks."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.cat([torch.randint(25, (20,), generator=generator), torch.full((36,), 4)])
    batch = ids, torch.tensor([0, 9, 9, 30]), torch.rand(len(ids), generator=generator)
    batch = [part.to(device) for part in batch]
    results = []
    for backend in "triton", "torch":
        model = pr.ModelHelper(three_tables, seed=0).build(*batch)
        model.registry.cast(dtype)
        optimizer = pr.RegistryOptimizer(model, rule, max_grad_norm=20.0, backend=backend)
        model(*batch).backward()
        optimizer.step()
        results.append([optimizer.last_step.grad_norm, optimizer.state_dict()["state"]])
        results[-1] += [info.full_value() for info in model.registry]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("index", [-1, 4, 1 << 32])
def test_a_sparse_index_out_of_range_is_refused_before_any_write(device, index):
    model = model_of(torch.zeros(3, device=device), torch.zeros(4, 2, device=device))
    optimizer = pr.RegistryOptimizer(model, pr.SGD(), backend="triton")
    model[0].grad = torch.ones_like(model[0])
    model[1].grad = torch.sparse_coo_tensor(
        [[0, index]], torch.ones(2, 2), (4, 2), device=device, check_invariants=False
    )
    with pytest.raises(RegistryError, match=f"'1' has index {index}"):
        optimizer.step()
    assert not any(param.any() for param in model)


def test_a_step_is_one_launch_for_each_rule_and_dtype(device, monkeypatch):
    dtypes = [torch.float32] * 4 + [torch.float64] * 2
    model = model_of(*(torch.zeros(8, dtype=dtype, device=device) for dtype in dtypes))
    policies = [pr.Policy(name="0", set={"lr": 0.5}), pr.Policy(name="1", optimizer=pr.SGD())]
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(), policies, backend="triton")
    train(model, optimizer, 1)
    launches = []
    monkeypatch.setattr(launchers, "launch", lambda source, tasks, *_: launches.append(tasks))
    optimizer.step()
    assert sorted(launches) == [1, 2, 3]


def test_addresses_are_uploaded_only_when_they_change(device, monkeypatch):
    model = model_of(torch.zeros(3, device=device), torch.zeros(5, device=device))
    rule = pr.SGD(lr=1.0, capacity_ratio=pr.schedules.Linear(0.1, 1.0, steps=9), min_capacity=0)
    optimizer = pr.RegistryOptimizer(model, rule, backend="triton")
    train(model, optimizer, 1)
    sent, upload = [], uploads.upload
    monkeypatch.setattr(uploads, "upload", lambda a, to: sent.append(a.dtype) or upload(a, to))
    optimizer.step()
    assert sent == [np.float64]

    model[1].grad = model[1].grad.clone()
    optimizer.step()
    assert sent == [np.float64, np.float64, np.int64]


def test_an_upload_does_not_follow_its_array(device):
    array = np.arange(4)
    copy = uploads.upload(array, torch.device(device))
    array[:] = 0
    assert copy.tolist() == [0, 1, 2, 3]
