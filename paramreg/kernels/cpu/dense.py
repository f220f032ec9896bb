"""Kernels for dense gradients, which visit memory in order."""

from paramreg.kernels.cpu.emitter import INT64, ZERO, Value
from paramreg.kernels.cpu.vector_path import VectorPath
from paramreg.kernels.cpu.writer import KernelWriter
from paramreg.rules.expression import Per


class DenseWriter(KernelWriter):
    """A task is a range of one tensor's rows, or of its elements if the kernel needs no rows."""

    def visit_rows(self, start: Value, stop: Value) -> None:
        task, kernel, emit = self.task, self.kernel, self.task.emit
        path, count = VectorPath(task, self.target, prefetch=True), emit.sub(stop, start)
        levels = {node.per for node in kernel.nodes} | {buffer.per for buffer in self.buffers}
        if not kernel.by_rows:
            task.move_to(ZERO, start)
            path.update(width=count, rows=INT64(1))
        elif levels.isdisjoint((Per.ROW, Per.COLUMN)):  # so a span of blocks may cross rows
            self.begin_row(start)
            path.update(task.width, rows=count)
        else:
            with emit.for_(start, stop) as row:
                self.begin_row(row)
                self.update_row_values()
                path.update(task.width, rows=INT64(1))
