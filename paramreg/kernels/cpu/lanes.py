"""How the vector path moves elements between memory and the lanes of its vectors."""

from collections.abc import Sequence

from llvmlite import ir

from paramreg.kernels.cpu.emitter import INT32, Emitter, Value, llvm_type
from paramreg.kernels.kernel import Buffer, Kernel
from paramreg.rules.expression import Per


class Lanes:
    """Divides a *group* of consecutive elements between two vectors of ``count`` lanes.

    Usually, the vectors are the group's first and second half. If the buffers are mostly narrow,
    they are its even and its odd elements instead. Two neighbouring narrow values then share one
    32-bit lane in memory, so shifts and masks can unpack them, and no shuffles are needed.

    Attributes:
        count: The number of lanes in each vector.
        group: The number of elements in a group.
    """

    def __init__(self, emit: Emitter, kernel: Kernel, count: int) -> None:
        self._emit, self.count, self.group = emit, count, 2 * count
        accessed = [buffer for buffer in (*kernel.buffers, *kernel.stores) if buffer.per != Per.ROW]
        sizes = [b.item_bytes for b in accessed if b.per in (Per.ELEMENT, Per.COLUMN)]
        self._in_pairs = 2 * sum(size < 4 for size in sizes) > len(sizes) and not any(
            node.op in ("from_float16", "to_float16") for node in kernel.nodes
        )

    def positions(self, vector: int) -> range:
        """Return the position in the group of each lane of vector 0 or 1."""
        if self._in_pairs:
            return range(vector, self.group, 2)
        return range(vector * self.count, (vector + 1) * self.count)

    def load(self, buffer: Buffer, pointer: Value) -> list[Value]:
        """Load a group as two vectors. Narrow integers may already be sign-extended."""
        emit, bits = self._emit, 8 * buffer.item_bytes
        if self._in_pairs and bits < 32:
            pairs = emit.load_vector(pointer, ir.IntType(2 * bits), self.count)
            pairs = emit.zext(pairs, ir.VectorType(INT32, self.count))
            at_top = (emit.shl(pairs, pairs.type(32 - bits * n)) for n in (1, 2))
            return [emit.ashr(each, pairs.type(32 - bits)) for each in at_top]
        group = emit.load_vector(pointer, llvm_type(buffer.dtype), self.group)
        return [emit.shuffled(group, self.positions(vector)) for vector in (0, 1)]

    def store(self, buffer: Buffer, pointer: Value, vectors: Sequence[Value]) -> None:
        emit, bits, (first, second) = self._emit, 8 * buffer.item_bytes, vectors
        if self._in_pairs and bits < 32:
            low = emit.and_(first, first.type(2**bits - 1))
            pairs = emit.or_(low, emit.shl(second, second.type(bits)))
            emit.store_vector(emit.converted(pairs, ir.IntType(2 * bits)), pointer)
            return
        order = [*self.positions(0), *self.positions(1)]
        group = emit.shuffled(first, map(order.index, range(self.group)), second)
        emit.store_vector(emit.converted(group, llvm_type(buffer.dtype)), pointer)
