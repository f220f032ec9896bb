"""Writing a kernel as an LLVM module. Subclasses decide which rows a task visits."""

from abc import ABC, abstractmethod

import torch
from llvmlite import ir

from paramreg.kernels.cpu.compiler import Target
from paramreg.kernels.cpu.emitter import INT64, Value, llvm_type
from paramreg.kernels.cpu.general_path import reduce_row
from paramreg.kernels.cpu.halves import without_halves
from paramreg.kernels.cpu.task import Arguments, Task
from paramreg.kernels.kernel import Kernel
from paramreg.rules.expression import ROW_REDUCTIONS, Per

ANY_WIDTH = 0


class KernelWriter(ABC):
    """Writes the function ``kernel(arguments, task)``, which ``cpu.task`` describes.

    Args:
        width: The length of every row, which lets LLVM unroll the loops over it, or ``ANY_WIDTH``.
    """

    task: Task

    def __init__(self, kernel: Kernel, grad_dtype: torch.dtype, width: int, target: Target) -> None:
        self.kernel, self.fixed_width = without_halves(kernel, grad_dtype, target), width
        self.buffers, self.target = [*self.kernel.buffers, *self.kernel.column_sums], target

    @abstractmethod
    def visit_rows(self, start: Value, stop: Value) -> None:
        """Write the loops of a task that has this range."""

    def source(self) -> str:
        """Return the module's text."""
        module, void = ir.Module(), ir.VoidType()
        # The work is in an inner function, whose arguments tell LLVM that no two buffers overlap.
        pointers = [llvm_type(buffer.dtype).as_pointer() for buffer in self.buffers]
        work = ir.Function(module, ir.FunctionType(void, [INT64, INT64, *pointers]), "work")
        work.linkage = "internal"
        work.attributes.add("noinline")
        for argument in work.args[2:]:
            argument.add_attribute("noalias")

        entry = ir.Function(module, ir.FunctionType(void, [INT64, INT64]), "kernel")
        outer = Arguments(entry)
        addresses = [outer.field(buffer) for buffer in self.buffers]
        outer.emit.call(work, [*entry.args, *map(outer.emit.inttoptr, addresses, pointers)])
        outer.emit.ret_void()

        lanes = self.target.lanes
        self.task = task = Task(work, self.kernel, self.buffers, self.fixed_width, lanes)
        self.visit_rows(task.start, task.stop)
        task.store_totals()
        task.emit.ret_void()
        return str(module)

    def begin_row(self, row: Value) -> None:
        """Move the task to a row."""
        self.task.move_to(row, self.task.emit.mul(row, self.task.width))

    def update_row_values(self) -> None:
        """Compute the current row's reductions and other row-level values, and store its state."""
        task = self.task
        for node in task.nodes_at(Per.ROW):
            if node.op in ROW_REDUCTIONS:
                task.known[node] = reduce_row(task, node)
            else:
                task.learn([node])
        for buffer, node in self.kernel.stores.items():
            if buffer.per == Per.ROW:
                task.store(buffer, task.known[node])
