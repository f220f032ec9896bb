"""The kernels build for real GPUs, through the same call and arguments that launch them.

Building is slow, so a few steps stand for all: together they have every operation, format and
kind of tile. They take the architectures in turn. Without ``PARAMREG_EVERY_KERNEL=1``, only AdamW's
are built.
"""

import itertools
import os
import re
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import bfloat16, float16, float32, float64

import paramreg as pr
from paramreg.kernels import eager
from paramreg.kernels.layout import layout_of
from paramreg.kernels.program import Norm, program_for
from paramreg.shards import Split
from tests.kernels.gpu.rules import EveryOperation, EveryReduction, Standardised

triton = pytest.importorskip("triton")
compiler = pytest.importorskip("paramreg.kernels.gpu.compiler")
tiles = pytest.importorskip("paramreg.kernels.gpu.tiles")
self_test = pytest.importorskip("paramreg.kernels.gpu.self_test")


class Step(NamedTuple):
    rule: pr.Rule
    dtype: torch.dtype
    grad_dtype: torch.dtype
    masked: bool = False
    rows: bool = False
    norms: tuple[Norm, ...] = ()
    splits: tuple[Split, ...] = ()

    @property
    def stages(self):
        layout = layout_of(self.rule, (64, 256), self.dtype, self.splits)
        return program_for(self.rule, layout).stages(self.masked, self.norms)

    def writers(self):
        make = tiles.TouchedRows if self.rows else tiles.dense_writer
        return [make(kernel, self.grad_dtype) for kernel in self.stages.kernels]


NOISY_SGD = pr.SGD(momentum=0.9, state_bits=16, master="extra16", modifiers=[pr.modifiers.Noise(1)])
STEPS = {
    "adamw": Step(pr.AdamW(), float32, float32),
    "8_bits": Step(pr.AdamW(state_bits=8, master="extra8"), bfloat16, bfloat16),
    "operations": Step(EveryOperation(), float16, float32),
    "operations_float64": Step(EveryOperation(), float64, float64),
    "16_bits": Step(NOISY_SGD, bfloat16, float32, True),
    "reductions": Step(EveryReduction(), bfloat16, float16),
    "sparse": Step(Standardised(state_bits=8, master="none"), float16, float32, rows=True),
    "8_bits_with_norms_on_shards": Step(
        pr.AdamW(state_bits=8), float32, float32, norms=tuple(Norm), splits=(Split(1, 2),)
    ),
}
BUILDS = list(zip(STEPS, itertools.cycle((90, 80))))
if os.environ.get("PARAMREG_EVERY_KERNEL") != "1":
    BUILDS = BUILDS[:2]


@pytest.fixture
def build(monkeypatch):
    """Gives the kernel of each launch that a step would make on that architecture."""

    def kernels_of(step, architecture):
        gpu = SimpleNamespace(
            get_current_device=lambda: f"sm_{architecture}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=gpu))
        kernels = []

        def launch(source, programs, arguments, device):
            built = compiler.compiled(source.text).warmup(
                *arguments, grid=(programs,), num_warps=source.warps, **compiler.OPTIONS
            )
            assert built.asm["cubin"] and f".target sm_{architecture}" in built.asm["ptx"]
            kernels.append(built)

        monkeypatch.setattr("paramreg.kernels.gpu.launchers.launch", launch)
        kind = self_test.TritonRowLauncher if step.rows else self_test.TritonLauncher
        self_test.SelfTest(step.stages, torch.device("cpu"), step.grad_dtype, step.rows).run(kind)
        return kernels

    return kernels_of


def test_the_steps_cover_every_operation_and_kind_of_tile():
    writers = [writer for step in STEPS.values() for writer in step.writers()]
    used = {node.op for writer in writers for node in writer.kernel.nodes}
    others = "to_float", "rounded", "row_mean", "block_min", "block_max", "reduced"
    assert used >= {*eager._OPERATIONS, *others}
    kinds = {tiles.Elements, tiles.Blocks, tiles.Bands, tiles.TouchedRows}
    assert set(map(type, writers)) == kinds


@pytest.mark.parametrize(("name", "architecture"), BUILDS)
def test_kernels_compile_to_exact_and_ordered_arithmetic(build, name, architecture):
    kernels = build(STEPS[name], architecture)
    assert len(kernels) >= 5  # the norm and its totals, and the update, for both alignments
    # The library's exp and log are built from such parts, and are exact enough all the same.
    inexact = r"|(?:div|sqrt)\.approx|fma\.|\.approx|\.ftz" * (not name.startswith("operations"))
    for kernel in kernels:
        assert not re.findall(rf"\batom\.|\bred\.|div\.full{inexact}", kernel.asm["ptx"])


def accesses(kernel, kind, shape):
    return len(re.findall(rf"\b{kind}\.global\.{shape}\b", kernel.asm["ptx"]))


def test_aligned_tensors_move_16_bytes_at_a_time(build):
    update = build(STEPS["adamw"], 90)[-2]
    assert (accesses(update, "ld", "v4.b32"), accesses(update, "st", "v4.b32")) == (8, 6)
    assert "div.rn.f32" in update.asm["ptx"] and "sqrt.rn.f32" in update.asm["ptx"]


def test_8_bit_adamw_is_one_pass_that_moves_8_elements_at_a_time(build):
    update, _ = build(STEPS["8_bits"], 80)[3:]
    # The gradient and the weights have 16 bits. The extra bits and both moments have 8.
    assert (accesses(update, "ld", "v4.b32"), accesses(update, "st", "v4.b32")) == (2, 1)
    # The general path moves 4 elements at a time, so its gradient and weights count here too.
    assert (accesses(update, "ld", "v2.b32"), accesses(update, "st", "v2.b32")) == (3 + 2, 3 + 1)
    assert update.metadata.shared < 256  # the block scales may pass through it, but no tile
