"""Narrow state and masters: what is stored, how close it stays, and that every backend agrees."""

import copy
import io

import attrs
import numpy as np
import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg.errors import CheckpointError, ConfigError
from paramreg.optim.explain import describe
from tests.optim.cases import CASES, assert_identical, give_gradients, model_of, train

BF16, F16 = torch.bfloat16, torch.float16
FORMATS = {
    "extra16-16": (BF16, {"master": "extra16", "state_bits": 16}),
    "extra8-8": (BF16, {"master": "extra8", "state_bits": 8}),
    "none-8": (BF16, {"master": "none", "state_bits": 8}),
    "float16-extra8-16": (F16, {"master": "extra8", "state_bits": 16}),
    "float16-none-8": (F16, {"master": "none", "state_bits": 8}),
}
NARROW_MASTERS = [
    (BF16, "extra16"),
    (BF16, "extra8"),
    (F16, "extra8"),
    (BF16, "none"),
    (F16, "none"),
]
every_format = pytest.mark.parametrize(("dtype", "storage"), FORMATS.values(), ids=FORMATS)
every_master = pytest.mark.parametrize(("dtype", "master"), NARROW_MASTERS, ids=str)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    for name in ["cuda", "no_fall_back"] if request.param == "cuda" else []:
        request.getfixturevalue(name)
    return request.param


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def odd_model(dtype, device="cpu"):
    """Rows that end in a part of a block, rows shorter than one, and a tensor that stays wide."""
    return model_of(
        *(draw(*shape).to(device, dtype) for shape in [(15, 301), (130, 3, 11), (9, 5)])
    )


def stored(optimizer):
    """Every bit that the optimizer and its model hold."""
    state = optimizer.state_dict()["state"].values()
    tensors = [info.param.detach() for info in optimizer.registry]
    tensors += [value for each in state for _, value in sorted(each.items())]
    return [tensor.cpu().clone() for tensor in tensors if isinstance(tensor, torch.Tensor)]


class Remember(pr.Rule):
    """Stores the gradient, and moves the weight to what it had stored before."""

    def initial_state(self):
        return {"last": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        last, state.last = state.last, grad
        return last


class Become(pr.Rule):
    update = staticmethod(lambda param, grad, state, hyper: grad)


def through_state(values, bits, backend="numba", seed=0):
    """The values after a trip through narrow state, and that state."""
    model = model_of(torch.zeros_like(values))
    optimizer = pr.RegistryOptimizer(model, Remember(state_bits=bits), backend=backend, seed=seed)
    model[0].grad = values
    optimizer.step()
    state = copy.deepcopy(optimizer.state[model[0]])
    optimizer.step()
    return model[0].detach(), state


def decode_as_documented(codes, ends):
    codes = codes.numpy().view(np.uint8).astype(np.int64)
    ends = np.repeat(ends.numpy().astype(np.int64), 128, axis=1)[:, : codes.shape[1]]

    def real(bits):
        return bits.astype(np.int32).view(np.float32)

    signed, foot, top = (ends & 0x8000) > 0, (ends & 0x7FFF) << 16, ends & 0x7FFF0000
    offset = np.where(signed, real(foot), np.float32(0))
    span = ((real(top) + offset).view(np.int32) - foot).astype(np.float32)
    spacing = (span * np.where(signed, 1 / 125.999, 1 / 252.999).astype(np.float32)).astype(int) + 1
    level = np.where(signed, codes % 128, codes)
    size = real(foot + (level - ~signed) * spacing) - offset
    return torch.from_numpy(np.where(level == 0, 0, np.where(level < codes, -size, size)))


def test_the_8_bit_code_is_the_documented_one():
    values = draw(40, 300) * 10 ** draw(40, 1, seed=1)
    values[::2] = values[::2].square()
    values[:, ::7] = 0
    found, state = through_state(values, 8)
    assert (state["last"].dtype, state["last_ends"].shape) == (torch.int8, (40, 3))
    assert_identical([found], [decode_as_documented(state["last"], state["last_ends"])])


@pytest.mark.parametrize(("bits", "error"), [(16, 2**-7), (8, 0.14)])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_narrow_state_is_near_and_without_bias(bits, error, scale):
    row = draw(1, 256).sign() * 2 ** (4 * torch.rand(1, 256, generator=torch.Generator()))
    rows = torch.cat([row, row.abs()]).repeat_interleave(500, 0) * scale
    ratios = through_state(rows, bits)[0].double() / rows
    assert (ratios - 1).abs().max() < error
    assert (ratios.view(2, 500, -1).mean(1) - 1).abs().max() < error / 10


def test_a_tiny_second_moment_never_becomes_zero_and_a_tiny_first_moment_can():
    values = torch.full((64, 128), 1e-30)
    values[:, 0], values[32:, 1] = 1, -1
    found = through_state(values, 8)[0]
    assert (found[:32] > 0).all() and not found[32:, 2:].any()


@pytest.mark.parametrize("bits", [16, 8])
def test_zero_and_non_finite_values_stay_so_and_spare_their_neighbours(bits, fast_target):
    values = 1 + torch.rand(32, 130, generator=torch.Generator().manual_seed(0))
    values[0], values[1], values[2, :128] = 0, torch.inf, 1e-42
    values[3:7, 5] = torch.tensor([torch.inf, -torch.inf, torch.nan, 0])
    values[7, 5:7] = torch.tensor([-1, 0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    found = through_state(values.to(fast_target.device), bits, fast_target.backend)[0].cpu()
    assert torch.equal(found.isfinite(), values.isfinite())
    usual = ~values.isnan()
    torch.testing.assert_close(found[usual], values[usual], rtol=0.02, atol=1e-40)


@every_master
def test_a_master_rounds_without_bias_to_its_own_precision(dtype, master):
    spare = {"extra16": 16, "extra8": 8, "none": 0}[master]
    row = torch.cat([draw(200), draw(56) * 1e-5])  # float16's are subnormal
    model = model_of(torch.zeros(400, 256, dtype=dtype))
    model[0].grad_dtype = torch.float32
    optimizer = pr.RegistryOptimizer(model, Become(master=master))
    model[0].grad = row.repeat(400, 1)
    optimizer.step()
    limits = torch.finfo(dtype)
    unit = limits.eps * 2 ** row.abs().clamp(min=limits.tiny).log2().floor()
    errors = (optimizer.registry["0"].full_value().double() - row) / unit
    assert errors.abs().max() <= 2**-spare
    assert errors.mean(0).abs().max() <= 2**-spare / 8
    assert ((model[0].double() - row) / unit).abs().max() <= (0.51 if spare else 1)


@every_master
def test_every_half_value_stands_after_an_outside_write(dtype, master, fast_target):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(fast_target.device)
    model = model_of(draw(2**16).to(fast_target.device))
    pr.Registry.from_module(model).cast(dtype)
    rule = pr.SGD(lr=0, master=master)
    optimizer = pr.RegistryOptimizer(model, rule, backend=fast_target.backend)
    model[0].data.copy_(halves)
    special = (halves == 0) | ~halves.isfinite()
    value = optimizer.registry["0"].full_value()
    torch.testing.assert_close(value[special].to(dtype), halves[special], equal_nan=True)
    model[0].grad = torch.zeros_like(halves, dtype=torch.float32)
    optimizer.step()
    torch.testing.assert_close(model[0].detach(), halves, rtol=0, atol=0, equal_nan=True)


def test_extra16_gives_the_float32_masters_bit_for_bit(target):
    masters = []
    for master in "float32", "extra16":
        model = odd_model(torch.float32, target.device)
        pr.Registry.from_module(model).cast(BF16)
        optimizer = pr.RegistryOptimizer(model, pr.AdamW(master=master), backend=target.backend)
        train(model, optimizer, 3)
        masters.append([info.master for info in optimizer.registry])
    assert_identical(*masters)


@attrs.frozen(kw_only=True)
class Momenta(pr.Rule):
    """Exact on every backend, as torch's square root is not."""

    def initial_state(self):
        return {"mean": 0.0, "square": 0.5, "third": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        state.mean, state.square = 0.9 * state.mean + grad, 0.99 * state.square + grad * grad
        state.third -= grad
        return param - hyper.lr * (state.mean * state.square + state.third)


def run(rule, dtype, backend, device="cpu", steps=3, sparse=False):
    model = odd_model(dtype, device)
    optimizer = pr.RegistryOptimizer(model, rule, backend=backend, seed=5)
    for step in range(steps):
        give_gradients(step, model)
        for param in model if sparse else ():
            param.grad[step::3] = 0
            param.grad = param.grad.to_sparse(1)
        optimizer.step()
    return stored(optimizer)


@every_format
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "rows"])
def test_kernels_store_the_bits_of_the_torch_backend(dtype, storage, sparse, device):
    rule = Momenta(capacity_ratio=0.7 if sparse else 1, min_capacity=0, **storage)
    ours = run(rule, dtype, "auto", device, 2, sparse)
    assert_identical(ours, run(rule, dtype, "torch", steps=2, sparse=sparse))


@every_format
def test_touched_rows_get_the_bits_of_a_dense_step_and_the_others_keep_theirs(dtype, storage):
    start, dense, rows = (
        run(Momenta(**storage), dtype, "numba", steps=steps, sparse=sparse)
        for steps, sparse in [(0, False), (1, False), (1, True)]
    )
    for before, whole, touched in zip(start, dense, rows, strict=True):
        if before.ndim:
            whole[::3] = before[::3]
            assert_identical([touched], [whole])


class Reducing(Momenta):
    """Only the weights depend on the reductions, whose order differs between backends."""

    @staticmethod
    def update(param, grad, state, hyper):
        sizes = [reduce(abs(state.mean)) for reduce in (pr.ops.row_mean, pr.ops.column_mean)]
        change = sum(sizes) + pr.ops.norm(state.square) / 100 + pr.ops.max(state.third)
        return Momenta.update(param, grad, state, hyper) + change


@pytest.mark.parametrize(("rule", "sparse"), [(Momenta, False), (Momenta, True), (Reducing, False)])
def test_long_rows_beside_short_ones_store_the_bits_of_the_torch_backend(rule, sparse, device):
    results = []
    for backend, where in ("auto", device), ("torch", "cpu"):
        model = model_of(*(draw(70, width).to(where) for width in (511, 512, 513, 768, 1413)))
        optimizer = pr.RegistryOptimizer(model, rule(state_bits=8), backend=backend)
        for step in range(3):
            give_gradients(step, model)
            for param in model:
                # Each block gets a grid of its own, and every other one has no sign.
                blocks = torch.arange(param.shape[1], device=where) // 128
                grad = torch.where(blocks % 2 == 0, param.grad, param.grad.abs()) / 2.0**blocks
                param.grad = grad.to_sparse(1) if sparse else grad
            optimizer.step()
        results.append(stored(optimizer))
    ours, theirs = results
    torch.testing.assert_close(ours[:5], theirs[:5])
    assert_identical(ours[5:], theirs[5:])


NARROWABLE = {name: case.rule for name, case in CASES.items() if name != "torch_rule"}


@pytest.mark.usefixtures("precise_muon")
@pytest.mark.parametrize("number", range(len(NARROWABLE)), ids=NARROWABLE)
def test_every_rule_resumes_exactly_in_narrow_formats_on_any_number_of_threads(number, set_threads):
    dtype, storage = list(FORMATS.values())[number % len(FORMATS)]
    rule = list(NARROWABLE.values())[number].replace(**storage)

    def start(rule):
        model = model_of(draw(300, 261).to(dtype), draw(7, 5).to(dtype))
        return model, pr.RegistryOptimizer(model, rule, seed=3)

    set_threads(1)
    model, optimizer = start(rule)
    train(model, optimizer, 2)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    train(model, optimizer, 2, first=2)

    resumed, second = start(rule)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(state)
    resumed.load_state_dict(weights)
    # torch's own products may depend on the number of threads.
    set_threads(1 if isinstance(rule, pr.Muon) or type(rule).__name__ == "SOAP" else 2)
    train(resumed, second, 2, first=2)
    assert_identical(stored(second), stored(optimizer))


def gradients_of(kind, generator):
    grad = torch.randn(64, 128, generator=generator)
    if kind == "outliers":
        grad *= 1 + 3000 * (torch.rand(64, 128, generator=generator) < 1e-3)
    return grad * {"tiny": 1e-7, "columns": torch.logspace(-2, 1, 128)}.get(kind, 1)


@pytest.mark.parametrize("kind", ["gaussian", "outliers", "tiny", "columns"])
def test_narrow_adam_stays_near_float32_adam(kind):
    models = [model_of(torch.zeros(64, 128)) for _ in range(3)]
    optimizers = [torch.optim.Adam(models[0].parameters())]
    optimizers += [pr.RegistryOptimizer(models[i], pr.Adam(state_bits=32 >> i)) for i in (1, 2)]
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        grad = gradients_of(kind, generator)
        for model, optimizer in zip(models, optimizers, strict=True):
            model[0].grad = grad
            optimizer.step()
    exact, half, eighth = (model[0].detach() for model in models)
    assert (half - exact).norm() <= 0.015 * exact.norm()
    assert (eighth - exact).norm() <= 0.1 * exact.norm()


@pytest.mark.parametrize(
    ("master", "bits", "size"),
    [
        ("float32", 32, 14),
        ("extra16", 32, 12),
        ("extra16", 16, 8),
        ("extra8", 8, 5.0625),
        ("none", 8, 4.0625),
    ],
)
def test_explain_counts_the_bytes_that_are_held(master, bits, size):
    model = model_of(draw(64, 256).to(BF16))
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(master=master, state_bits=bits))
    (row,) = describe(optimizer.registry)
    held = sum(tensor.nbytes for tensor in stored(optimizer) if tensor.ndim)
    assert row["weight_bytes"] + row["master_bytes"] + row["state_bytes"] == held == size * 64 * 256


def test_small_tensors_vectors_and_exact_state_stay_float32():
    model = model_of(draw(63, 65), draw(5000), draw(5000, 1), draw(2000, 3), draw(64, 64))
    ftrl = pr.Policy(name="4", optimizer=pr.FTRL(state_bits=8))
    state = pr.RegistryOptimizer(model, pr.Adagrad(state_bits=8), [ftrl]).state
    found = [state[param].get("sum", state[param].get("z")).dtype for param in model]
    assert found == [torch.float32] * 3 + [BF16, torch.float32]


STORAGES = [{}, *(storage for dtype, storage in FORMATS.values() if dtype == BF16)]


@pytest.mark.parametrize("old", STORAGES, ids=str)
@pytest.mark.parametrize("new", STORAGES, ids=str)
def test_state_is_converted_by_apply_and_by_loading(old, new):
    def values(optimizer):
        wide = copy.deepcopy(optimizer)
        wide.update_hyper_parameters({"state_bits": 32})
        info = wide.registry["0"]
        return [
            info.full_value().float(),
            *map(wide.state[info.param].get, ("exp_avg", "exp_avg_sq")),
        ]

    model = odd_model(BF16)
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(lr=0.01, **old), backend="torch")
    train(model, optimizer, 3)
    before = values(optimizer)
    twin = odd_model(BF16)
    loaded = pr.RegistryOptimizer(twin, pr.AdamW(**new), backend="torch")
    twin.load_state_dict(model.state_dict())
    loaded.load_state_dict(optimizer.state_dict())
    optimizer.update_hyper_parameters({"master": "float32", "state_bits": 32} | new)

    assert loaded.registry["0"].optimizer == pr.AdamW(lr=0.01, **new)
    assert_identical(stored(loaded), stored(optimizer))
    of_master = {"extra8": 2**-15, "none": 2**-7}.get(new.get("master"), 0)
    of_state = {16: 2**-8, 8: 0.03}.get(new.get("state_bits"), 0)
    for found, expected, error in zip(
        values(loaded), before, [of_master, of_state, of_state], strict=True
    ):
        assert (found - expected).norm() <= error * expected.norm()


def test_a_format_that_was_changed_mid_run_is_resumed():
    optimizer, resumed = (
        pr.RegistryOptimizer(odd_model(BF16), pr.AdamW(state_bits=16)) for _ in "ab"
    )
    optimizer.update_hyper_parameters({"state_bits": 8, "master": "extra8"}, name="0")
    resumed.load_state_dict(optimizer.state_dict())
    assert [info.optimizer.state_bits for info in resumed.registry] == [8, 16, 16]


def test_codes_without_their_ends_are_refused():
    optimizer = pr.RegistryOptimizer(odd_model(BF16), pr.AdamW(state_bits=8))
    saved = optimizer.state_dict()
    del saved["state"][0]["exp_avg_ends"]
    with pytest.raises(CheckpointError, match="'0' has 8-bit exp_avg without"):
        optimizer.load_state_dict(saved)


@every_format
def test_masked_elements_keep_their_value_and_an_overflow_changes_nothing(dtype, storage):
    model = odd_model(torch.float32)
    pr.Registry.from_module(model).cast(dtype, master=storage["master"])
    rule = pr.AdamW(lr=0.1, capacity_ratio=0.5, min_capacity=0, **storage)
    optimizer = pr.RegistryOptimizer(model, rule, loss_scale=8, backend="torch")
    info, mask = optimizer.registry["0"], optimizer.capacity_mask("0")
    start = info.full_value().clone()
    train(model, optimizer, 2)
    assert_identical([info.full_value()[~mask]], [start[~mask]])
    assert (info.full_value() != start)[mask].float().mean() > 0.9
    before, model[1].grad[0, 0, 0] = stored(optimizer), torch.inf
    optimizer.step()
    assert_identical(stored(optimizer), before)


@pytest.mark.parametrize(
    ("dtype", "rule", "message"),
    [
        (F16, pr.SGD(master="extra16"), "'0': master='extra16' needs bfloat16"),
        (torch.float64, pr.Adam(state_bits=8), "'0': state_bits=8 needs a float32 or half"),
        (torch.complex64, pr.Adam(state_bits=16), "'0': state_bits=16 needs a float32 or half"),
        (BF16, pr.TorchRule(torch.optim.NAdam, state_bits=8), "'0': state_bits=8 cannot narrow"),
    ],
)
def test_what_cannot_work_is_refused_by_name(dtype, rule, message):
    with pytest.raises(ConfigError, match=message):
        pr.RegistryOptimizer(odd_model(dtype), rule)


@pytest.mark.parametrize("settings", [{"state_bits": 4}, {"master": None}, {"modifiers": ["l1"]}])
def test_a_wrong_setting_is_refused_with_its_key(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))) as refusal:
        pr.AdamW(**settings)
    assert refusal.value.key.startswith(next(iter(settings)))


def test_a_subclass_keeps_the_meaning_of_its_own_fields():
    @attrs.frozen(kw_only=True)
    class Own(pr.Rule):
        master: float = 2.0
        state_bits: int = 3

        def scalars(self, step):
            return {"modifiers": 4.0}

        @staticmethod
        def update(param, grad, state, hyper):
            return param + hyper.master * hyper.state_bits * hyper.modifiers

    model = model_of(torch.zeros(3, dtype=BF16))
    optimizer = pr.RegistryOptimizer(model, Own(master=0.5), backend="torch")
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, 1)
    assert optimizer.registry["0"].master.tolist() == [6, 6, 6]


def test_weights_that_were_half_already_get_a_master_only_if_they_train():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16()
    pr.Registry.from_module(model).cast(BF16)
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(), [pr.Policy(name="0.*", frozen=True)])
    assert [info.master is None for info in optimizer.registry] == [True, True, False, False]


def test_a_half_table_without_a_master_adds_up_steps_too_small_for_it():
    table = nn.Embedding(50, 256, sparse=True, dtype=F16)
    nn.init.ones_(table.weight)
    optimizer = pr.RegistryOptimizer(table, pr.SGD(lr=1e-4, master="none"))
    for _ in range(100):
        table(torch.tensor([3])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert list(optimizer.state[table.weight]) == ["step"]
    assert table.weight[3].float().mean().item() == pytest.approx(0.99, abs=5e-4)
    assert table.weight[4:].eq(1).all()
