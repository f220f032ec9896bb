"""Machine code: for fixed helpers through numba, and for generated kernels through its LLVM."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features

# Code lives as long as its engine. The cache is not enough: two threads may compile one source.
_engines: list[Any] = []


def compile_function(function: Callable[..., None]) -> Any:
    """Compile a function of int64 arguments to C, through the disk cache if that works.

    Keep the result for as long as its ``address`` is used.
    """
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    # Python's checks on division would stop loops from vectorising.
    compiler = functools.partial(numba.cfunc, signature, error_model="numpy")
    try:
        return compiler(cache=True)(function)
    except Exception:  # nowhere to write, or a damaged entry, which can raise almost anything
        with contextlib.suppress(Exception):
            numba.core.caching.FunctionCache(function).flush()  # so that the next process mends it
        return compiler()(function)


@functools.cache
def compile_module(source: str) -> int:
    """Vectorise and compile an LLVM module, and return the address of its function ``kernel``.

    Each has an engine of its own, so that no kernel can be linked to a part of another.
    """
    features = cpu_features()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=numba.config.CPU_NAME or binding.get_host_cpu_name(),
        features=features,
        opt=3,
        jit=True,
    )
    module = binding.parse_assembly(source, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("kernel")


@functools.cache
def cpu_features() -> str:
    """The instructions that kernels may use: the host's, or those of ``$NUMBA_CPU_FEATURES``."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    chosen = numba.config.CPU_FEATURES
    return get_host_cpu_features() if chosen is None else chosen
