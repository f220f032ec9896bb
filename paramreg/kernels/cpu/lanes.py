"""How the vector path moves elements between memory and the lanes of its vectors."""

from collections.abc import Sequence

from llvmlite import ir

from paramreg.kernels.cpu.compiler import Target
from paramreg.kernels.cpu.emitter import INT16, INT32, Emitter, Value, llvm_type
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

    def __init__(self, emit: Emitter, kernel: Kernel, target: Target) -> None:
        self._emit, self.target = emit, target
        self.count, self.group = target.lanes, 2 * target.lanes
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
            pairs = emit.converted(pairs, INT32)
            above = pairs.type(32 - bits)
            return [emit.ashr(emit.shl(pairs, above), above), emit.ashr(pairs, pairs.type(bits))]
        group = emit.load_vector(pointer, llvm_type(buffer.dtype), self.group)
        return [emit.shuffled(group, self.positions(vector)) for vector in (0, 1)]

    def store(self, buffer: Buffer, pointer: Value, vectors: Sequence[Value]) -> None:
        emit, bits, (first, second) = self._emit, 8 * buffer.item_bytes, vectors
        if self._in_pairs and bits == 8 and self.target.uses_avx2:
            # AVX2 cannot narrow lanes, but its byte shuffles also absorb the shifts before them.
            size = 4 * self.count
            first, second = (emit.bitcast(x, ir.VectorType(ir.IntType(8), size)) for x in vectors)
            lowest = (at + vector for at in range(0, size, 4) for vector in (0, size))
            emit.store_vector(emit.shuffled(first, lowest, second), pointer)
            return
        if self._in_pairs and bits < 32:
            pairs = emit.or_(emit.and_(first, first.type(0xFFFF)), emit.shl(second, first.type(16)))
            group = emit.bitcast(pairs, ir.VectorType(INT16, self.group))
            emit.store_vector(emit.converted(group, llvm_type(buffer.dtype)), pointer)
            return
        order = [*self.positions(0), *self.positions(1)]
        group = emit.shuffled(first, map(order.index, range(self.group)), second)
        emit.store_vector(emit.converted(group, llvm_type(buffer.dtype)), pointer)
