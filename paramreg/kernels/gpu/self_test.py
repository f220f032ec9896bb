"""Compares a step's Triton kernels with the torch backend on synthetic data, before first use."""

import math

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels import capacity
from paramreg.kernels.eager import EagerLauncher, EagerRowLauncher, Memory, evaluate
from paramreg.kernels.gpu.launchers import TritonLauncher, TritonRowLauncher
from paramreg.kernels.kernel import BLOCK, GRAD, Buffer, Kernel, gradient_norm
from paramreg.kernels.launcher import Launcher, Operands, SparseGradient, StepInputs
from paramreg.kernels.layout import HALF_DTYPES
from paramreg.kernels.noise import noise_inputs
from paramreg.kernels.random_numbers import random_inputs
from paramreg.kernels.stages import Stages
from paramreg.rules.expression import Expr, Per, in_order

# The first tensor is aligned, has a capacity mask, and has two blocks in each row. The second has
# none of these properties, so it takes the unaligned kernel. The third is aligned, and has a NaN in
# its gradient, so it takes the aligned kernel's general path.
_VIEWS = ((2, 3, BLOCK + 8), (1, 6, 7), (1, 2, 16))
_THRESHOLDS = (capacity.EVERY_HASH // 2, capacity.EVERY_HASH, capacity.EVERY_HASH)

# In this range, a variance such as `square - mean**2` that a rule computes from state is positive.
_LOW, _HIGH = 0.5, 0.7
_INT_RANGES = {
    torch.int8: (1, 200),  # 8-bit codes of an unsigned block, or a master's extra bits
    torch.int16: (0x3F00, 0x3F33),  # that range in bfloat16, a float16 below 2, or extra bits
    torch.int32: (0x3F403F00, 0x3F403F01),  # the block scales for values from 0.5 to 0.75
}
# If the backends differ in a float's last bit, its quantized value can differ by a whole level.
_MIN_EQUAL_FRACTION = 0.75


class SelfTestError(Exception):
    """A kernel gave different values from the torch backend."""


def tested_launcher_class(
    stages: Stages, device: torch.device, grad_dtype: torch.dtype, rows: bool
) -> type[Launcher]:
    """Return the Triton launcher class for these stages, or raise if a kernel fails its test."""
    classes = (TritonRowLauncher, EagerRowLauncher) if rows else (TritonLauncher, EagerLauncher)
    ours = SelfTest(stages, device, grad_dtype, rows).run(classes[0])
    theirs = SelfTest(stages, torch.device("cpu"), grad_dtype, rows).run(classes[1])
    for name, expected in theirs.items():
        # The tolerance is loose because a rule may magnify rounding errors.
        tolerance = 2e-2 if expected.dtype in HALF_DTYPES else 1e-3
        close = torch.isclose(ours[name], expected, tolerance, tolerance / 10, equal_nan=True)
        fraction = _MIN_EQUAL_FRACTION if name.startswith("narrow") else 1
        if close.sum() < fraction * close.numel():
            raise SelfTestError(f"a kernel's {name} differs from the torch backend's")
    return classes[0]


class SelfTest:
    """Synthetic tensors for the kernels of ``stages``.

    Every instance draws the same numbers, from its own generator.
    """

    def __init__(self, stages: Stages, device: torch.device, grad_dtype: torch.dtype, rows: bool):
        self._stages, self._device, self._grad_dtype, self._rows = stages, device, grad_dtype, rows
        self._dtype, self._random = stages.kernels[0].compute_dtype, np.random.default_rng(0)
        self._nodes = in_order(result for kernel in stages.kernels for result in kernel.results)
        self._buffers = {
            buffer.place: buffer._replace(per=kernel.over) if buffer.per == Per.ELEMENT else buffer
            for kernel in stages.kernels
            for buffer in (*kernel.buffers, *kernel.column_sums)
            if buffer != GRAD
        }
        self._column_sums = {b.place for kernel in stages.kernels for b in kernel.column_sums}

    def run(self, launcher_class: type[Launcher]) -> dict[str, Tensor]:
        """Run the kernels, and return all their results by name, on the CPU."""
        views = [(1, m * r, c) if self._rows else (m, r, c) for m, r, c in _VIEWS]
        operands = [self._operands(view) for view in views]
        launcher = launcher_class(self._stages, operands, self._grad_dtype)
        dense = [self._draw(each.param.shape, self._grad_dtype, -1, 1) for each in operands]
        dense[2][0, 0] = math.nan
        launcher.take_gradients(self._sparse(*dense) if self._rows else dense)

        norms, inputs = self._inputs(1), self._inputs(self._stages.totals)
        launcher.run(gradient_norm(self._dtype), norms)
        launcher.run_in_turn(self._stages.kernels, inputs)
        results = {"gradient norm": norms.totals.cpu(), "total": inputs.totals.cpu()}
        for number, each in enumerate(operands):
            found = self._decoded(each, inputs)
            results |= {f"{name} of tensor {number}": value for name, value in found.items()}
        return results

    def _draw(self, shape: tuple[int, ...], dtype: torch.dtype, low: float, high: float) -> Tensor:
        return torch.from_numpy(self._random.uniform(low, high, shape)).to(self._device, dtype)

    def _operands(self, view: tuple[int, int, int]) -> Operands:
        matrices, rows, width = view
        shapes = {
            Per.ELEMENT: (matrices * rows, width),
            Per.BLOCK: (matrices * rows, -(-width // BLOCK)),
            Per.ROW: (matrices * rows,),
            Per.COLUMN: (matrices, width),
        }
        param, buffers = self._draw(shapes[Per.ELEMENT], self._dtype, _LOW, _HIGH), {}
        for place, (_, per, dtype) in self._buffers.items():
            assert dtype is not None
            shape = shapes.get(per, ())
            if dtype in _INT_RANGES:
                ints = self._random.integers(*_INT_RANGES[dtype], shape)
                buffers[place] = torch.from_numpy(ints).to(dtype).to(self._device)
            elif place in self._column_sums:
                buffers[place] = param.new_zeros(shape, dtype=dtype)
            else:
                buffers[place] = self._draw(shape, dtype, _LOW, _HIGH)
                if per == Per.ELEMENT:  # elsewhere a master differs from its parameter
                    buffers[place][::2] = param[::2]
        return Operands("self-test", param, buffers, view, capacity.EVERY_HASH - 7, math.prod(view))

    def _sparse(self, first: Tensor, second: Tensor, third: Tensor) -> list[SparseGradient]:
        """Return gradients with repeated and untouched rows. Only one has sources and weights."""
        indices = torch.tensor([2, 0, 2, 5, 1, 3, 2], device=self._device)
        weights = self._draw((len(indices),), self._dtype, 0.5, 1)
        return [
            SparseGradient(indices, first, indices.roll(1), weights),
            SparseGradient(indices[:6], second),
            SparseGradient(torch.arange(2, device=self._device), third),
        ]

    def _inputs(self, totals: int) -> StepInputs:
        count = len(_VIEWS)
        scalars = max((node.label + 1 for node in self._nodes if node.op == "scalar"), default=0)
        keys = self._random.integers(capacity.EVERY_HASH, size=(count, 2))
        ints = capacity.mask_inputs(keys, np.array(_THRESHOLDS))
        ints |= noise_inputs(keys, np.arange(count)) | random_inputs(keys, np.arange(count))
        _, heights, widths = np.array(_VIEWS).T
        return StepInputs(
            self._random.uniform(0.2, 0.8, (count, scalars)),
            np.arange(count),
            ints | {"full_height": heights, "width": widths, "rows_per_block": heights},
            torch.zeros(count, totals, dtype=torch.float64, device=self._device),
            factor=0.75,
        )

    def _decoded(self, operands: Operands, inputs: StepInputs) -> dict[str, Tensor]:
        """Return a tensor's float buffers and its decoded narrow values, on the CPU."""
        buffers = {place: tensor.cpu() for place, tensor in operands.buffers.items()}
        floats = {
            f"buffer {k}": tensor for k, tensor in buffers.items() if tensor.is_floating_point()
        }
        value = torch.empty_like(operands.param, device="cpu")
        target = Buffer(GRAD.place, Per.ELEMENT, self._dtype)
        on_cpu = Operands("", value, buffers | {target.place: value}, operands.view, 0, 0)
        for number, node in enumerate(filter(_is_narrow_value, self._nodes)):
            kernel = Kernel(self._dtype, {target: node})
            evaluate(kernel, Memory(kernel, on_cpu, {}), inputs, 0)
            floats[f"narrow value {number}"] = value.clone()
        return floats


def _is_narrow_value(node: Expr) -> bool:
    """Return whether this node decodes an element's value from stored integers alone."""
    return (node.op, node.per) == ("from_bits", Per.ELEMENT) and all(
        leaf.op.endswith("constant") or (leaf.op == "load" and leaf.label.holds_ints)
        for leaf in in_order([node])
        if not leaf.args
    )
