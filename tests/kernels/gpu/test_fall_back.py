"""When Triton cannot be trusted, there is one warning, and the torch backend's exact result."""

import sys
import warnings

import pytest
import torch

import paramreg as pr
from paramreg.errors import ConfigError
from paramreg.kernels import backends
from paramreg.kernels.gpu import choice
from tests.optim.cases import assert_identical, give_gradients, model_of, train


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(choice, "_trusted", {})
    monkeypatch.setattr(choice, "_failures", [])
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def start(backend):
    """The first parameter's kernels work unless all are broken; only LAMB's takes a square root."""
    model = model_of(torch.ones(2, 3), torch.ones(5), torch.ones(4, dtype=torch.float64))
    policies = [pr.Policy(name="0", optimizer=pr.SGD(lr=0.1))]
    return model, pr.RegistryOptimizer(model, pr.LAMB(lr=0.1), policies, backend=backend)


def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in "self_test", "launchers", "compiler", "primitives":
        monkeypatch.delitem(sys.modules, f"paramreg.kernels.gpu.{name}", raising=False)


def writing_sqrt_as(template):
    def patch(monkeypatch):
        from paramreg.kernels.gpu import arithmetic

        monkeypatch.setitem(arithmetic._FLOAT32_OPERATIONS, "sqrt", template)

    return patch


FAULTS = {
    "missing": (without_triton, "ModuleNotFoundError: .*triton"),
    "does_not_build": (writing_sqrt_as("tl.no_such_function({})"), "no_such_function"),
    "disagrees": (writing_sqrt_as("tl.abs({})"), "differs from the torch backend's"),
}
every_fault = pytest.mark.parametrize(("fault", "cause"), FAULTS.values(), ids=FAULTS)


@every_fault
def test_a_fault_warns_once_and_training_goes_on(fault, cause, monkeypatch):
    fault(monkeypatch)
    expected, reference = start("torch")
    train(expected, reference, 2)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for _ in range(2):
            model, optimizer = start("triton")
            train(model, optimizer, 2)
            assert_identical(model, expected)
    assert sum("triton" in str(warning.message) for warning in caught) == 1


@every_fault
def test_the_warning_precedes_every_write(fault, cause, monkeypatch):
    fault(monkeypatch)
    model, optimizer = start("triton")
    give_gradients(0, model)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match=cause):
        optimizer.step()
    assert all((param == 1).all() for param in model)
    assert not any(value.any() for state in optimizer.state.values() for value in state.values())


def test_a_fault_in_storing_narrow_values_is_found(monkeypatch):
    from paramreg.kernels.gpu import arithmetic

    monkeypatch.setitem(arithmetic._FLOAT32_OPERATIONS, "to_int", "{}.to(tl.int32) + 65536")
    model = model_of(torch.ones(64, 64))
    optimizer = pr.RegistryOptimizer(model, pr.SGD(momentum=0.9, state_bits=8), backend="triton")
    with pytest.warns(RuntimeWarning, match="differs from the torch backend's"):
        train(model, optimizer, 1)


def test_running_out_of_memory_is_not_held_against_triton(monkeypatch):
    from paramreg.kernels.gpu import uploads

    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(uploads, "upload", full)
    with pytest.raises(torch.OutOfMemoryError):
        train(*start("triton"), 1)
    assert not choice._failures


def test_the_self_test_runs_once_and_draws_no_random_numbers(monkeypatch):
    before = torch.get_rng_state()
    train(*start("triton"), 1)
    assert torch.equal(torch.get_rng_state(), before)
    monkeypatch.setattr("paramreg.kernels.gpu.self_test.tested_launcher_class", None)
    train(*start("triton"), 1)
    assert len(choice._trusted) == 3 and not choice._failures


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    model, optimizer = start("triton")
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ConfigError, match=r"is on cpu.*TRITON_INTERPRET=1"):
        start("triton")
    with pytest.raises(ConfigError, match="is on cpu"):
        train(model, optimizer, 1)


@pytest.mark.parametrize(
    ("device", "name"), [("cuda:1", "triton"), ("cpu", "numba"), ("mps", "torch")]
)
def test_auto_picks_by_device(device, name):
    assert backends.backend_for("auto", torch.device(device)).name == name
