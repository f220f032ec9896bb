"""The vector path is portable, is really taken, and agrees with the general path."""

import platform

import attrs
import pytest
import torch
from llvmlite import binding

import paramreg as pr
from paramreg.kernels.cpu import compiler, launchers
from paramreg.kernels.cpu.dense import DenseWriter
from paramreg.kernels.cpu.writer import ANY_WIDTH
from paramreg.kernels.layout import layout_of
from paramreg.kernels.program import program_for
from paramreg.rules.expression import as_number
from tests.formats.cases import BF16, cases, draw, stored
from tests.formats.random_steps import check_random_step
from tests.optim.cases import model_of

OLDER_PROCESSORS = {"x86-64": "", "haswell": "+avx,+avx2,+fma,+f16c,+bmi2"}
slow = pytest.mark.slow


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
@pytest.mark.parametrize("cpu", OLDER_PROCESSORS)
@pytest.mark.parametrize("case", cases(by_default=1), ids=str)
def test_narrower_vectors_store_the_same_bits(cpu, case, monkeypatch):
    host = compiler.host_target()
    if cpu == "haswell" and not host.has("avx2"):
        pytest.skip("needs AVX2")
    target = host._replace(cpu=cpu, features=OLDER_PROCESSORS[cpu])
    monkeypatch.setattr(launchers, "host_target", lambda: target)
    for seed in range(3):
        check_random_step(case, seed, "numba")


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (pr.AdamW(master="extra8", state_bits=8), BF16),
        pytest.param(pr.LAMB(master="float32", state_bits=16), torch.float16, marks=slow),
    ],
    ids=["adamw", "lamb"],
)
def test_kernels_compile_to_vector_code_for_aarch64(rule, dtype):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = compiler.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+fp-armv8")
    for kernel in program_for(rule, layout_of(rule, (64, 128), dtype)).stages(True).kernels:
        source = DenseWriter(kernel, dtype, ANY_WIDTH, target).source()
        module, machine = compiler.optimized(source, target)
        lines = machine.emit_assembly(module).splitlines()
        assert any("fmul" in line and ".4s" in line for line in lines)
        assert not any(line.split()[:1] == ["bl"] and "work" not in line for line in lines)


@slow
@pytest.mark.parametrize("state_bits", [16, 8])
def test_kernels_compile_to_full_width_vectors_for_avx512(state_bits):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl"
    target = compiler.Target("x86_64-unknown-linux-gnu", "skylake-avx512", features)
    rule = pr.AdamW(master="extra8", state_bits=state_bits)
    (kernel,) = program_for(rule, layout_of(rule, (64, 128), BF16)).stages(True).kernels
    source = DenseWriter(kernel, BF16, ANY_WIDTH, target).source()
    module, machine = compiler.optimized(source, target)
    assert "llvm.x86" not in source
    lines = machine.emit_assembly(module).splitlines()
    assert any("vsqrtps" in line and "zmm" in line for line in lines)


@slow
@pytest.mark.parametrize("case", cases(by_default=3)[:3], ids=str)
def test_the_layout_of_avx512_stores_the_same_bits(case, monkeypatch):
    """LLVM splits the 16 lanes into whatever vectors this processor has."""
    monkeypatch.setattr(compiler.Target, "lanes", 16)
    monkeypatch.setattr(launchers, "_address", launchers._address.__wrapped__)
    check_random_step(case, 0, "numba", widths=[288, 1152])


@pytest.mark.parametrize("state_bits", [16, 8])
def test_only_blocks_that_are_not_ordinary_take_the_general_path(state_bits, monkeypatch):
    """The general path is made to store a marker, which shows where it ran."""

    def marked(kernel):
        param = next(iter(kernel.stores))
        return attrs.evolve(kernel, stores={**kernel.stores, param: as_number(77)})

    compile_kernel = launchers._address
    monkeypatch.setattr(
        launchers, "_address", lambda w, k, *more: compile_kernel(w, marked(k), *more)
    )
    model = model_of(draw(32, 1152))
    optimizer = pr.RegistryOptimizer(model, pr.AdamW(state_bits=state_bits), backend="numba")
    model[0].grad = grad = draw(32, 1152, seed=1)
    grad[0], grad[1], grad[2, ::2], grad[3] = 0, grad[1].abs(), 0, -grad[3].abs()
    grad[20, 384] = torch.nan
    for _ in range(2):
        optimizer.step()
    expected = torch.zeros(32, 1152, dtype=torch.bool)
    expected[20, 384:512] = True
    assert torch.equal(model[0] == 77, expected)


@attrs.frozen(kw_only=True)
class Reductions(pr.Rule):
    """Reduces over rows, columns and the tensor, all before it stores its state."""

    def initial_state(self):
        return {"mean": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        ops, state.mean = pr.ops, state.mean + grad
        finite = ops.where(abs(state.mean) < 1e30, state.mean, 1)
        reductions = ops.norm, ops.sum, ops.max, ops.column_mean, ops.row_mean
        return param + ops.tanh(finite) + sum(reduce(finite) for reduce in reductions)


@pytest.mark.parametrize("state_bits", [pytest.param(16, marks=slow), 8])
def test_reductions_count_each_element_once_where_the_two_paths_meet(state_bits):
    results = []
    for backend in "numba", "torch":
        model = model_of(*(torch.zeros(20, width) for width in (288, 301)))
        optimizer = pr.RegistryOptimizer(model, Reductions(state_bits=state_bits), backend=backend)
        for step in range(2):
            for param in model:
                param.grad = draw(*param.shape, seed=step)
                param.grad[::3, 200], param.grad[1, 70] = torch.inf, torch.nan
            optimizer.step()
        results.append(stored(optimizer)[:2])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


@attrs.frozen(kw_only=True)
class RowMaximum(pr.Rule):
    def initial_state(self):
        return {"largest": pr.State(per="row")}

    @staticmethod
    def update(param, grad, state, hyper):
        state.largest = pr.ops.row_max(grad)
        return param + state.largest


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_row_max_is_torchs_amax_with_negative_rows_infinities_and_nan(backend):
    model = model_of(*(torch.zeros(6, width) for width in (1, 37, 300)), torch.zeros(6, 0))
    optimizer = pr.RegistryOptimizer(model, RowMaximum(), backend=backend)
    for param in model:
        param.grad = grad = draw(*param.shape)
        grad[0], grad[1] = -grad[0].abs(), -torch.inf
        grad[2, -1:], grad[3, :1], grad[4, -1:] = torch.inf, torch.nan, -torch.nan
    optimizer.step()
    for param in model[:3]:
        expected, exactly = param.grad.amax(1), {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(optimizer.state[param]["largest"], expected, **exactly)
        torch.testing.assert_close(param.detach(), expected[:, None].expand_as(param), **exactly)
