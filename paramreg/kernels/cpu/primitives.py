"""Intrinsics that the compiled helpers need and numba lacks: pointers, calls and prefetching."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTES = ir.IntType(8).as_pointer()
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


@intrinsic
def int64_at(typing_context: Any, address: Any) -> Any:
    """Return a pointer to the int64 at ``address``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _INT64.as_pointer())

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Ask for a cache line that will soon be needed. This is safe for any address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTES), _INT32(0), _INT32(3), _INT32(1)])
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def fetch_and_add(typing_context: Any, address: Any, amount: Any) -> Any:
    """Atomically add to the int64 at ``address``, and return what was there."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], _INT64.as_pointer())
        return builder.atomic_rmw("add", counter, args[1], "monotonic")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def call_kernel(typing_context: Any, address: Any, arguments: Any, task: Any) -> Any:
    """Call the C function ``void(int64, int64)`` at ``address``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_INT64, _INT64])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), generate


@intrinsic
def call_c(typing_context: Any, address: Any, first: Any, second: Any) -> Any:
    """Call a C function of two 64-bit arguments. If it returns an int, use the low 32 bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_INT64, [_INT64, _INT64])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.int64(types.int64, types.int64, types.int64), generate
