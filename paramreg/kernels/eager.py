"""The ``torch`` backend: runs a kernel as torch operations, on any device and memory layout."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramreg.kernels.kernel import BLOCK, BLOCK_REDUCTIONS, GRAD, Buffer, Kernel, Total
from paramreg.kernels.launcher import Launcher, Operands, SparseGradient, StepInputs
from paramreg.rules.expression import Expr, Per

_BY_NAME = "add sub mul div neg abs sqrt exp log log1p tanh atan2 lt le eq ne where"
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in _BY_NAME.split()},
    **{f"int_{op}": getattr(torch, op) for op in ("add", "sub", "mul")},
    **dict.fromkeys(("and", "int_and"), operator.and_),
    **dict.fromkeys(("or", "int_or"), operator.or_),
    "not": operator.invert,
    "int_xor": operator.xor,
    "int_shl": operator.lshift,
    "int_shr": lambda x, by: (x >> by) & ((1 << (32 - int(by))) - 1) if int(by) else x,
    "int_min": lambda a, b: torch.where(a < b, a, b),
    "int_max": lambda a, b: torch.where(a > b, a, b),
    "bits": lambda x: x.view(torch.int32),
    "from_bits": lambda x: x.view(torch.float32),
    "to_int": lambda x: x.to(torch.int32),
}


class EagerLauncher(Launcher):
    """Updates parameters with dense gradients, one tensor at a time."""

    def run(self, kernel: Kernel, inputs: StepInputs) -> None:
        for index in np.flatnonzero(self.working_on(inputs)).tolist():
            evaluate(kernel, self._memory(kernel, index, inputs), inputs, index)

    def _memory(self, kernel: Kernel, index: int, inputs: StepInputs) -> "Memory":
        temporaries = {place: each[index] for place, each in inputs.temporaries.items()}
        return Memory(kernel, self.operands[index], temporaries | {GRAD.place: self.grads[index]})


class EagerRowLauncher(EagerLauncher):
    """Gathers the rows that a sparse gradient touches, updates them, and scatters them back."""

    def take_gradients(self, grads: Sequence[SparseGradient | None]) -> None:
        pairs = zip(self.operands, grads, strict=True)
        super().take_gradients([rows and summed_rows(each, rows) for each, rows in pairs])

    def _memory(self, kernel: Kernel, index: int, inputs: StepInputs) -> "Memory":
        return _TouchedRows(kernel, self.operands[index], self.grads[index])


def summed_rows(operands: Operands, rows: SparseGradient) -> SparseGradient:
    """Return the same gradient with the entries of each row summed into one."""
    operands.check_rows(rows)
    touched, positions = rows.indices.unique(return_inverse=True)
    sums = rows.values.new_zeros(len(touched), rows.values.shape[1])
    # Each call adds repeated rows in a fixed order on its own kind of device only.
    if sums.is_cpu:
        sums.index_add_(0, positions, rows.expanded())
    else:
        sums.index_put_((positions,), rows.expanded(), accumulate=True)
    return SparseGradient(touched, sums)


class Memory:
    """One parameter's buffers, in shapes that broadcast against each other.

    Attributes:
        shape: The shape of per-element values. It is ``(matrices, rows, columns)`` if rows matter.
    """

    def __init__(self, kernel: Kernel, operands: Operands, more: dict[int, Any]) -> None:
        self.operands, self.tensors = operands, {**operands.buffers, **more}
        self.shape: tuple[int, ...] = operands.view if kernel.by_rows else operands.param.shape
        if kernel.over != Per.ELEMENT:
            self.shape = self.tensors[next(iter(kernel.stores)).place].shape

    def shape_at(self, per: Per) -> tuple[int, ...]:
        if per in (Per.ELEMENT, Per.TENSOR, Per.RULE):
            return self.shape if per == Per.ELEMENT else ()
        matrices, rows, columns = self.shape
        width = {Per.ROW: 1, Per.BLOCK: -(-columns // BLOCK)}.get(per, columns)
        return matrices, 1 if per == Per.COLUMN else rows, width

    def load(self, buffer: Buffer) -> Tensor:
        return self.tensors[buffer.place].reshape(self.shape_at(buffer.per))

    def store(self, buffer: Buffer, value: Tensor) -> None:
        target = self.tensors[buffer.place]
        target.copy_(value.expand(self.shape_at(buffer.per)).reshape(target.shape))

    def indices(self) -> Tensor:
        """Return the index of each element within the local shard."""
        count, device = math.prod(self.shape), self.operands.param.device
        return torch.arange(count, device=device).view(self.shape)


class _TouchedRows(Memory):
    """The touched rows of a parameter, seen as one matrix."""

    def __init__(self, kernel: Kernel, operands: Operands, grad: SparseGradient) -> None:
        super().__init__(kernel, operands, {})
        self.shape, self._grad = (1, *grad.values.shape), grad

    def load(self, buffer: Buffer) -> Tensor:
        if buffer == GRAD:
            return self._grad.values[None]
        rows = torch.atleast_1d(self.tensors[buffer.place])[self._grad.indices]
        return rows.reshape(self.shape_at(buffer.per))

    def store(self, buffer: Buffer, value: Tensor) -> None:
        table = torch.atleast_1d(self.tensors[buffer.place])
        value = value.to(table).expand(self.shape_at(buffer.per))
        table[self._grad.indices] = value.reshape(self.shape[1], *table.shape[1:])

    def indices(self) -> Tensor:
        rows, width = self._grad.indices, self.shape[2]
        return (rows[:, None] * width + torch.arange(width, device=rows.device))[None]


def evaluate(kernel: Kernel, memory: Memory, inputs: StepInputs, index: int) -> None:
    """Run a kernel on one tensor, whose position in ``inputs`` is ``index``."""
    if not math.prod(memory.shape):  # torch has no maximum of an empty tensor or row
        for total in kernel.totals:
            inputs.totals[index, total.position] = -math.inf if total.op == "max" else 0
        return
    value_of, wide = _Evaluation(kernel, memory, inputs, index), inputs.totals.dtype
    for total, node in kernel.totals.items():
        inputs.totals[index, total.position] = _total(total, value_of.elements(node), wide)
    for buffer, node in kernel.column_sums.items():
        memory.store(buffer, value_of.elements(node).sum(1, keepdim=True, dtype=wide))
    results = {buffer: value_of(node) for buffer, node in kernel.stores.items()}
    # A result may be a buffer's own memory, which another store overwrites.
    loaded = {tensor.data_ptr() for tensor in memory.tensors.values() if tensor is not None}
    results = {b: r.clone() if r.data_ptr() in loaded else r for b, r in results.items()}
    for buffer, result in results.items():
        if isinstance(inputs.factor, Tensor):
            result = torch.where(
                inputs.factor.isnan(), memory.load(buffer), result.to(buffer.dtype)
            )
        memory.store(buffer, result)


def _total(total: Total, elements: Tensor, wide: torch.dtype) -> Tensor:
    if total.op == "max":
        return elements.amax()
    if total.op == "norm":
        return torch.linalg.vector_norm(elements, dtype=wide).square()
    return elements.sum(dtype=wide)


class _Evaluation:
    """Evaluates nodes on demand, and frees each temporary after its last use.

    The host's numbers are 0-d CPU tensors, which torch can combine with tensors on any device. A
    ``where`` whose condition is such a number computes only the branch that it takes.
    """

    def __init__(self, kernel: Kernel, memory: Memory, inputs: StepInputs, index: int) -> None:
        self._dtype, self._memory, self._inputs, self._index = (
            kernel.compute_dtype,
            memory,
            inputs,
            index,
        )
        self._uses = Counter(argument for node in kernel.nodes for argument in node.args)
        self._uses.update(kernel.results)
        self._values: dict[Expr, Tensor] = {}

    def __call__(self, node: Expr) -> Tensor:
        if node not in self._values:
            self._values[node] = self._compute(node) if node.args else self._leaf(node)
        self._uses[node] -= 1
        return self._values[node] if self._uses[node] else self._values.pop(node)

    def elements(self, node: Expr) -> Tensor:
        """Return the node's value, broadcast to every element."""
        value = self._argument(node, Per.ELEMENT).to(self._memory.operands.param.device)
        return value.expand(self._memory.shape)

    def _argument(self, node: Expr, per: Per) -> Tensor:
        value = self(node)
        if node.per == Per.BLOCK and per == Per.ELEMENT and value.ndim:
            return value.repeat_interleave(BLOCK, -1)[..., : self._memory.shape[-1]]
        return value

    def _compute(self, node: Expr) -> Tensor:
        first, *others = node.args
        if node.op == "row_max":
            return self.elements(first).amax(-1, keepdim=True)
        if node.op == "row_mean":
            return self.elements(first).mean(-1, keepdim=True)
        if node.op in BLOCK_REDUCTIONS:
            elements = self.elements(first)
            repeats = elements[..., -1:].expand(-1, -1, -elements.shape[-1] % BLOCK)
            blocks = torch.cat([elements, repeats], -1).unflatten(-1, (-1, BLOCK))
            return blocks.amin(-1) if node.op == "block_min" else blocks.amax(-1)
        value = self._argument(first, node.per)
        if node.op == "to_float":
            return value.to(self._dtype)
        if node.op == "rounded":
            return value.to(node.label).to(self._dtype)
        if node.op == "where" and value.ndim == 0 and value.is_cpu:
            return self._argument(others[0] if value else others[1], node.per)
        return _OPERATIONS[node.op](value, *(self._argument(x, node.per) for x in others))

    def _leaf(self, node: Expr) -> Tensor:
        inputs, index, label = self._inputs, self._index, node.label
        value: Any = label
        match node.op:
            case "load":
                value = self._memory.load(label)
            case "index":
                value = self._memory.indices() + self._memory.operands.first_index
            case "tensor_int":
                value = torch.tensor(int(inputs.tensor_ints[label][index]), device="cpu")
            case "reduced":
                value = inputs.totals[index, label.position]
                value = value.sqrt() if label.op == "norm" else value.clone()
                value /= self._memory.operands.full_size if label.op == "mean" else 1
            case "scalar":
                value = float(inputs.scalars[inputs.scalar_rows[index], label])
            case "factor":
                value = inputs.factor
        is_int = node.op in ("index", "tensor_int", "int_constant")
        is_int = is_int or (node.op == "load" and label.holds_ints)
        dtype = torch.int32 if is_int else self._dtype
        if isinstance(value, Tensor):
            return value.to(dtype)
        return torch.tensor(value, dtype=dtype, device="cpu")
