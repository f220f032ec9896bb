"""Ways in which numba goes wrong, most of which show only in a fresh process."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import paramreg as pr
from paramreg.kernels.cpu import compiler
from tests.kernels.cpu.half_conversions import check_half_conversions
from tests.optim.cases import model_of, train

PRELUDE = """
import torch, paramreg as pr

def optimizer_for(amount, size=200_000):
    class Shift(pr.Rule):  # one name and one bytecode, whatever the amount
        update = staticmethod(lambda param, grad, state, hyper: param + amount * grad)
    model = torch.nn.ParameterList([torch.zeros(size)])
    model[0].grad = torch.ones(size)
    return model[0], pr.RegistryOptimizer(model, Shift(), backend="numba")

def check(amount, size=200_000):
    param, optimizer = optimizer_for(amount, size)
    optimizer.step()
    assert (param.detach().numpy() == amount).all()
"""


def run(script, cache, **env):
    env = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | env
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_rules_are_never_confused_and_cached_helpers_are_mended_when_damaged(tmp_path):
    run("check(1, 9)", tmp_path)
    both = "check(1, 9); check(2, 9)"
    log = run(both, tmp_path, NUMBA_DEBUG_CACHE="1")
    assert log.count("data loaded") == 2  # the loop over tasks, and the header reader
    assert "data saved" not in log

    for i, path in enumerate(sorted(tmp_path.rglob("*.nbi"))):
        damaged = path if i % 2 else next(path.parent.glob(f"{path.stem}.*.nbc"))
        damaged.write_bytes(damaged.read_bytes()[:20])
    run(both, tmp_path)
    assert run(both, tmp_path, NUMBA_DEBUG_CACHE="1").count("data saved") == 2


@pytest.mark.slow
def test_without_a_cache_or_f16c_and_from_two_threads_at_once(tmp_path):
    """The cache's place is a file, and float16 is converted in software."""
    (tmp_path / "file").touch()
    script = """
        import threading
        from tests.kernels.cpu.half_conversions import check_half_conversions
        check_half_conversions(torch.float16)

        torch.set_num_threads(2)
        pairs = [optimizer_for(1) for _ in range(2)]
        jobs = [lambda o=o: [o.step() for _ in range(200)] for _, o in pairs]
        threads = [threading.Thread(target=job) for job in jobs]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert all(param.eq(200).all() for param, _ in pairs)
    """
    run(script, tmp_path / "file", NUMBA_CPU_NAME="generic")


@pytest.mark.slow
def test_process_settings_survive_and_a_forked_child_can_step(tmp_path):
    script = """
        import multiprocessing, os
        from paramreg.kernels.cpu import threads
        parallel_for, counts = threads._parallel_for(), []
        threads._parallel_for = lambda: lambda *args: counts.append(args[1]) or parallel_for(*args)

        param, optimizer = optimizer_for(1)
        for count in 1, 3:
            torch.set_num_threads(count)
            optimizer.step()
            assert torch.get_num_threads() == count
        assert counts == [1, 3]
        assert multiprocessing.get_start_method(allow_none=True) is None

        if (child := os.fork()) == 0:
            optimizer.step()
            os._exit(0 if (param.detach().numpy() == 3).all() else 1)
        assert os.waitpid(child, 0)[1] == 0
    """
    run(script, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_conversions_equal_torchs(dtype):
    check_half_conversions(dtype)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_moments_are_flushed_before_they_turn_denormal(backend):
    model = model_of(torch.ones(40))
    optimizer = pr.RegistryOptimizer(model, pr.Adam(betas=(0.25, 0.25)), backend=backend)
    train(model, optimizer, 1)
    model[0].grad.zero_()
    tiny = torch.finfo(torch.float32).tiny
    for _ in range(80):
        optimizer.step()
        moments = torch.cat([optimizer.state[model[0]][k] for k in ("exp_avg", "exp_avg_sq")])
        assert ((moments == 0) | (moments.abs() >= tiny)).all()
    assert not moments.any()


def test_new_values_compile_nothing():
    model = model_of(torch.ones(40))
    switched_on = {"upper_bound": 9, "clip_value": 9, "capacity_ratio": 0.3, "masked_out_value": 1}
    switched_on["min_capacity"] = 1
    optimizer = pr.RegistryOptimizer(model, pr.LAMB(lr=lambda step: 0.5**step, **switched_on))
    train(model, optimizer, 1)
    compiled = compiler.compile_module.cache_info().misses
    for values in [
        {"betas": (0.1, 0.2), "eps": 1, "weight_decay": 0.5, "upper_bound": 2},
        {"clip_value": 1, "capacity_ratio": 0.5, "min_capacity": 0, "masked_out_value": 0},
    ]:
        optimizer.update_hyper_parameters(values)
        train(model, optimizer, 2)
    assert compiler.compile_module.cache_info().misses == compiled


@pytest.mark.huge
@pytest.mark.skipif(not os.environ.get("PARAMREG_HUGE_TESTS"), reason="set PARAMREG_HUGE_TESTS=1")
def test_a_tensor_of_more_than_two_billion_elements_is_updated_to_its_end():
    model = model_of(torch.zeros(2**31 + 5))
    model[0].grad = torch.ones(2**31 + 5)
    pr.RegistryOptimizer(model, pr.SGD(lr=1), backend="numba").step()
    assert torch.aminmax(model[0].detach()) == (-1, -1)
