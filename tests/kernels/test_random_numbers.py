"""Random numbers have their distribution, are independent, and agree wherever they are drawn."""

import itertools
import random

import attrs
import pytest
import torch

import paramreg as pr
from paramreg import modifiers, ops
from paramreg.errors import ConfigError
from paramreg.kernels import capacity
from paramreg.kernels.random_numbers import threefry
from tests import meshes
from tests.optim import test_meshes
from tests.optim.cases import assert_identical, give_gradients, model_of, train
from tests.rules.published_rules import AdamMini, Apollo
from tests.rules.test_block_views import ByBlocks, ColumnSums

ONES = 0xFFFFFFFF


class Draws(pr.Rule):
    def initial_state(self):
        return {"uniform": 0.0, "normal": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        state.uniform, state.normal = ops.uniform(), ops.normal()
        return ops.normal()


def draws(shapes, steps=1, backend="numba", device="cpu", dtype=torch.float32, seed=0):
    """Return, for each step and tensor, the three draws of all its elements."""
    model = model_of(*(torch.zeros(shape, dtype=dtype, device=device) for shape in shapes))
    optimizer, found = pr.RegistryOptimizer(model, Draws(), backend=backend, seed=seed), []
    for step in range(steps):
        train(model, optimizer, 1, step)
        for param in model:
            state = optimizer.state[param]
            found.append(torch.stack([state["uniform"], state["normal"], param.detach()]).cpu())
    return found


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known answers that Random123 publishes for Threefry-2x32 with 20 rounds
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((ONES, ONES), (ONES, ONES), (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_generator_is_threefry(key, counter, expected):
    assert threefry(key, counter) == expected


def test_a_draw_is_the_quantile_of_the_generators_bits():
    ((uniform, normal, _),) = draws([(2**18,)], seed=3)
    key, index = threefry(capacity.mask_key(3, "0"), (0, 0)), torch.arange(2**18)
    assert torch.equal(uniform, (threefry(key, (index, 0))[0] >> 8) / 2**24)
    word, sign = threefry(key, (index, 1))
    magnitude = -torch.special.ndtri(((word >> 1).double() + 0.5) / 2**32)
    expected = torch.where(sign < 2**31, magnitude, -magnitude)
    assert magnitude.max() > 4.2
    torch.testing.assert_close(normal.double(), expected, rtol=1e-6, atol=2e-7)


@pytest.fixture(scope="module")
def sample():
    """Streams that should all be uniform: 3 calls on 2 tensors in 2 steps, under 2 seeds."""
    found = [each for seed in (0, 1) for each in draws([(256, 256)] * 2, steps=2, seed=seed)]
    streams = torch.stack(found).flatten(2).double()
    streams[:, 1:] = torch.special.ndtr(streams[:, 1:])
    return streams.flatten(0, 1)


def test_the_distributions_pass_the_kolmogorov_smirnov_test(sample):
    assert sample[::3].min() >= 0 and sample[::3].max() < 1
    for values in (*sample, sample[::3].flatten(), sample[1::3].flatten()):
        quantiles = (torch.arange(len(values)) + 0.5) / len(values)
        assert (values.sort().values - quantiles).abs().max() * len(values) ** 0.5 < 2.3  # p = 5e-5


def chi_squared_score(first, second, bins=16):
    """Return how many standard deviations the pairs' histogram is from an independent one's."""
    cells = (first * bins).long() * bins + (second * bins).long()
    expected, freedom = len(cells) / bins**2, bins**2 - 1
    statistic = ((cells.bincount(minlength=bins**2) - expected) ** 2 / expected).sum()
    return abs(statistic - freedom) / (2 * freedom) ** 0.5


def test_calls_tensors_steps_and_seeds_are_independent(sample):
    assert max(itertools.starmap(chi_squared_score, itertools.combinations(sample, 2))) < 4.5
    assert (sample.corrcoef() - torch.eye(len(sample))).abs().max() * 256 < 4.5


@pytest.mark.parametrize("lag", [1, 2, 3, 8, 256, 2**15])
def test_elements_are_independent(sample, lag):
    pairs = sample[:, : 2**16 // (2 * lag) * 2 * lag].unflatten(1, (-1, 2, lag))
    assert max(chi_squared_score(x[:, 0].flatten(), x[:, 1].flatten()) for x in pairs) < 4.5


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)], ids=str
)
def test_backends_draw_the_same_bits(target, dtype):
    shapes = [(3, 40), (7,)]
    assert_identical(draws(shapes, 1, *target, dtype), draws(shapes, 1, "torch", dtype=dtype))


def test_a_draw_is_the_same_in_every_pass_and_memory_layout():
    class Centered(pr.Rule):
        @staticmethod
        def update(param, grad, state, hyper):
            noise = ops.normal()
            return noise - ops.mean(noise)

    plain, transposed = model_of(torch.zeros(5, 4)), model_of(torch.zeros(4, 5).T)
    for model in plain, transposed:
        train(model, pr.RegistryOptimizer(model, Centered(), backend="torch"), 1)
    assert abs(plain[0].mean()) < 1e-6 and plain[0].std() > 0.5
    torch.testing.assert_close(plain[0], transposed[0])


def test_noise_is_added_to_the_gradient_and_reaches_only_the_touched_rows_of_a_table():
    dense, table = model_of(torch.zeros(200, 50)), model_of(torch.zeros(200, 50))
    give_gradients(0, dense)
    dense[0].grad[::2] = 0
    table[0].grad = dense[0].grad.to_sparse(1)
    for model in dense, table:
        pr.RegistryOptimizer(model, pr.SGD(lr=1, modifiers=[modifiers.Noise(0.25)])).step()
    noise = (dense[0] + dense[0].grad).detach()
    assert abs(noise.mean()) < 0.01 and abs(noise.std() - 0.25) < 0.01
    assert torch.equal(table[0][1::2], dense[0][1::2]) and not table[0][::2].any()


NOISY = pr.AdamW(lr=0.1, master="extra8", state_bits=8, modifiers=[modifiers.Noise(0.5)])


def with_noise(hyper, state, stack):
    stack *= 2  # in place, and before the first draw
    return stack + torch.randn(stack.shape, generator=state.generator, dtype=stack.dtype)


class NoisyStage(pr.Rule):
    def matrix_view(self, shape):
        return (1, *shape) if len(shape) == 2 else shape

    @staticmethod
    def update(param, grad, state, hyper):
        return ops.on_matrices(with_noise, grad) - ops.on_matrices(with_noise, grad)


@pytest.mark.parametrize(
    "rule", [NOISY, NoisyStage(), Apollo(gap=2)], ids=lambda x: type(x).__name__
)
def test_a_resumed_run_draws_what_an_uninterrupted_one_does(rule):
    whole, resumed = (model_of(torch.ones(64, 64, dtype=torch.bfloat16)) for _ in range(2))
    train(whole, pr.RegistryOptimizer(whole, rule, seed=4, backend="torch"), 3)
    train(resumed, first := pr.RegistryOptimizer(resumed, rule, seed=4, backend="torch"), 2)
    second = pr.RegistryOptimizer(resumed, rule, backend="torch")
    second.load_state_dict(first.state_dict())
    train(resumed, second, 1, first=2)
    assert_identical(resumed, whole)


def test_each_matrix_stage_and_step_has_its_own_generator(monkeypatch):
    def run(shapes, seed=0):
        monkeypatch.setattr("paramreg.optim.matrix_stage._drawing_stages", set())
        model, found = model_of(*map(torch.zeros, shapes)), []
        optimizer = pr.RegistryOptimizer(model, NoisyStage(), seed=seed, backend="torch")
        for step in range(2):
            train(model, optimizer, 1, step)
            found.append(torch.cat([param.detach().reshape(-1, 1024) for param in model]))
        return torch.stack(found)

    shapes, before = [(32, 32), (32, 32), (2, 32, 32)], torch.get_rng_state()
    noise = torch.cat([run(shapes), run(shapes, seed=1)]).flatten(0, 1)
    assert (noise.var(1) - 2).abs().max() < 0.4  # two draws, and nothing of the gradient
    assert (noise.corrcoef() - torch.eye(len(noise))).abs().max() < 4.5 / 32
    assert torch.equal(run(shapes)[:, :1], run(shapes[:1]))
    assert torch.equal(before, torch.get_rng_state())


def check_meshes(mesh_shape, names):
    for place in test_meshes.distributors(mesh_shape, names):
        test_meshes.compare(NOISY, place, test_meshes.LARGE[::2], 0, torch.bfloat16)
        test_meshes.compare(Draws(), place, test_meshes.SMALL, 0)
        test_meshes.compare(NoisyStage(), place, [(5, 3, 4), (7, 5), (7, 5)], 0)
        for rule in ByBlocks(size=6), AdamMini(heads=3), ColumnSums():
            test_meshes.compare(rule, place, [(6, 3), (18,), (3, 12)], 1e-12, torch.float64)
        found = []
        for where in place, torch.clone:
            optimizer, model = test_meshes.make(Apollo(lr=0.1), where, [(7, 5), (5, 7)])
            test_meshes.train(optimizer, model, where, [1, 2])
            found.append([test_meshes.full_tensor(param.detach()) for param in model])
        torch.testing.assert_close(*found)


@pytest.mark.slow
def test_draws_and_blocks_agree_on_meshes():
    names = ["fsdp_over_column_wise", "fsdp_over_row_wise", "hybrid"]
    meshes.run_ranks((4, check_meshes, (2, 2), names))


@attrs.frozen
class Jitter(modifiers.Modifier):
    @staticmethod
    def on_value(value, state, hyper):
        return value + random.gauss(0, 1)


class NoisyState(Draws):
    @staticmethod
    def update(param, grad, state, hyper):
        state.normal = random.gauss(0, 1)
        return param


class NoisyAverage(Draws):
    @staticmethod
    def averaged_value(param, state, hyper):
        return ops.normal()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (NoisyState(), r"'0': NoisyState\.update gave different .* ops\.normal\(\)"),
        (pr.SGD(modifiers=[Jitter()]), r"Jitter\.on_value gave different"),
        (NoisyAverage(), "averaged_value cannot draw"),
    ],
    ids=["rule", "modifier", "average"],
)
def test_numbers_that_would_not_be_random_are_refused(rule, message):
    with pytest.raises(ConfigError, match=message):
        pr.RegistryOptimizer(model_of(torch.zeros(3)), rule)
