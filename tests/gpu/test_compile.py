"""The kernels build for real GPUs, through the same call and arguments that launch them."""

import itertools
import os
import re
from types import SimpleNamespace

import pytest
import torch

from paramreg.kernels.batch import HALF_DTYPES, compute_dtype
from paramreg.kernels.program import program_for
from tests.gpu.rules import EveryOperation, Standardised
from tests.optim.cases import CASES, VARIANTS

triton = pytest.importorskip("triton")
compiler = pytest.importorskip("paramreg.kernels.gpu.compiler")
trial = pytest.importorskip("paramreg.kernels.gpu.trial")

RULES = {name: case.rule for name, case in (CASES | VARIANTS).items()}
RULES |= {"every_operation": EveryOperation(), "standardised": Standardised()}
# Of a parameter and its gradient.
DTYPES = [
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float32),
    (torch.float16, torch.float16),
    (torch.float64, torch.float64),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float32),
]
# A kernel takes half a second to build, so by default the rules take the dtypes in turn.
if os.environ.get("PARAMREG_EVERY_KERNEL") == "1":
    BUILDS = list(itertools.product(RULES, DTYPES))
else:
    BUILDS = list(zip(RULES, itertools.cycle(DTYPES)))
    BUILDS += [("every_operation", DTYPES[1]), ("every_operation", DTYPES[3])]


@pytest.fixture
def build(monkeypatch):
    """Gives the PTX of each launch that a step of a rule would make on that architecture."""

    def ptx_of(rule, dtype, grad_dtype, architecture):
        gpu = SimpleNamespace(
            get_current_device=lambda: f"sm_{architecture}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=gpu))
        texts = []

        def launch(source, programs, arguments, device):
            kernel = compiler.compiled(source)
            built = kernel.warmup(*arguments, grid=(programs,), **compiler.OPTIONS)
            assert built.asm["cubin"] and f".target sm_{architecture}" in built.asm["ptx"]
            texts.append(built.asm["ptx"])

        monkeypatch.setattr("paramreg.kernels.gpu.batches.launch", launch)
        program, cpu = program_for(rule, dtype in HALF_DTYPES), torch.device("cpu")
        if program.first is None:
            trial._Trial(program, cpu, dtype, compute_dtype(dtype)).run(trial.TritonRowBatch, True)
        if not program.row_wise:
            trial._Trial(program, cpu, dtype, grad_dtype).run(trial.TritonBatch, False)
        return texts

    return ptx_of


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(("name", "dtypes"), BUILDS, ids=str)
def test_kernels_compile_to_exact_and_ordered_arithmetic(build, name, dtypes, architecture):
    texts = build(RULES[name], *dtypes, architecture)
    assert len(texts) >= 3  # the norm, its totals and the update
    # The library's exp and log are built from such parts, and are exact enough all the same.
    inexact = "" if name == "every_operation" else r"|fma\.|\.approx|\.ftz"
    for text in texts:
        assert not re.findall(rf"\batom\.|\bred\.|div\.full|(?:div|sqrt)\.approx{inexact}", text)


def test_aligned_tensors_move_16_bytes_at_a_time(build):
    update = build(RULES["adamw"], torch.float32, torch.float32, 90)[-1]
    assert update.count("ld.global.v4.b32") == 4 and update.count("st.global.v4.b32") == 3
    assert "div.rn.f32" in update and "sqrt.rn.f32" in update
