"""Compiling to machine code: fixed helpers with numba, and generated kernels with its LLVM."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features

# Code is freed with its engine. The cache alone is not enough to keep an engine alive, because two
# threads may compile the same source.
_engines: list[Any] = []


class Target(NamedTuple):
    """A processor to compile for, as LLVM names it."""

    triple: str
    cpu: str
    features: str

    def has(self, *features: str) -> bool:
        """Return whether the processor has any of these features."""
        return any(f"+{feature}" in self.features.split(",") for feature in features)

    @property
    def lanes(self) -> int:
        """The number of float32 values in one vector register."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @property
    def uses_avx2(self) -> bool:
        """Whether AVX2 is its widest kind of vector. It has no mask registers, so choices cost."""
        return self.lanes == 8

    @property
    def converts_float16(self) -> bool:
        """If it does not, LLVM's own conversions would call a library that is not linked."""
        return self.has("f16c", "fp-armv8")


@functools.cache
def host_target() -> Target:
    """Return this processor, or the one that ``NUMBA_CPU_NAME`` and ``NUMBA_CPU_FEATURES`` name."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = numba.config.CPU_FEATURES
    return Target(
        binding.get_process_triple(),
        numba.config.CPU_NAME or binding.get_host_cpu_name(),
        get_host_cpu_features() if features is None else features,
    )


def compile_function(function: Callable[..., None]) -> Any:
    """Compile a function of int64 arguments to a C function, using the disk cache if it works.

    Keep the result for as long as its ``address`` is in use.
    """
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    # Python's checks for division by zero would stop loops from vectorising.
    compiler = functools.partial(numba.cfunc, signature, error_model="numpy")
    try:
        return compiler(cache=True)(function)
    except Exception:  # the cache is unwritable or damaged, which can raise almost anything
        with contextlib.suppress(Exception):
            numba.core.caching.FunctionCache(function).flush()  # the next process rebuilds it
        return compiler()(function)


def optimized(source: str, target: Target) -> tuple[Any, Any]:
    """Parse and optimize an LLVM module. Return it with the target machine that can compile it."""
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, jit=True
    )
    module = binding.parse_assembly(source, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    return module, machine


@functools.cache
def compile_module(source: str, target: Target) -> int:
    """Compile an LLVM module, and return the address of its function ``kernel``.

    Each module has its own engine, so that one kernel is never linked to a function of another.
    """
    engine = binding.create_mcjit_compiler(*optimized(source, target))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("kernel")
