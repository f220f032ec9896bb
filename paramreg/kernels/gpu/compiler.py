"""Compiles generated source and launches it, on a GPU or in Triton's interpreter."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import linecache
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from paramreg.kernels.gpu import primitives
from paramreg.kernels.gpu.source import KernelSource

OPTIONS: dict[str, Any] = {
    "enable_fp_fusion": False,  # a fused multiply-add rounds differently from the other backends
    "sanitize_overflow": False,  # the hashes rely on int32 wrapping around
}
if torch.version.hip is None:
    OPTIONS["enable_reflect_ftz"] = False  # otherwise libdevice flushes denormals to zero


def launch(
    source: KernelSource, programs: int, arguments: Sequence[Any], device: torch.device
) -> None:
    """Launch that many programs on the device's current stream. On a CPU, interpret them."""
    if device.type == "cpu":
        # Masked lanes beyond the end of a tensor divide zero by zero.
        with np.errstate(all="ignore"), _without_overflow_checks():
            interpreted(source.text)[programs,](*arguments)
    else:
        with torch.cuda.device(device):
            compiled(source.text)[programs,](*arguments, num_warps=source.warps, **OPTIONS)


@functools.cache
def compiled(source: str) -> Any:
    """Return a kernel that Triton compiles at its first launch on a device, and caches on disk.

    No argument is specialised, so every launch uses the binary that passed the self-test.
    """
    helpers = _helpers(has_ptx=torch.version.hip is None)
    names = {name: _callable_on_gpu(function) for name, function in helpers.items()}
    function = _define(source, names | {"libdevice": libdevice})
    every_argument = list(range(function.__code__.co_argcount))
    return triton.JITFunction(function, do_not_specialize=every_argument)


@functools.cache
def interpreted(source: str) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    library = {"atan2": np.arctan2} | {f.__name__: f for f in (np.exp, np.log, np.log1p, np.tanh)}
    names = _helpers(has_ptx=False) | {
        # The interpreter runs these reductions in numpy, and any other in a slow Python loop.
        "add": tl.standard._sum_combine,
        "larger": tl.standard._elementwise_max,
        "smaller": tl.standard._elementwise_min,
        "either": tl.standard._elementwise_max,
        # It cannot call the GPU's maths library.
        "libdevice": SimpleNamespace(**{k: _on_interpreted(f) for k, f in library.items()}),
        "range": _interpreted_range,
    }
    return InterpretedFunction(_define(source, names))


def _helpers(has_ptx: bool) -> dict[str, Any]:
    """Return the functions that generated source may call, by name."""
    in_ptx = {f.__name__: f if has_ptx else primitives.unchanged for f in primitives.PTX_FUNCTIONS}
    return {function.__name__: function for function in primitives.FUNCTIONS} | in_ptx


@contextlib.contextmanager
def _without_overflow_checks() -> Iterator[None]:
    """Turn off the interpreter's slow integer overflow checks, since it ignores launch options."""
    from triton.runtime.interpreter import interpreter_builder as builder

    usual = builder.options
    builder.options = dataclasses.replace(usual, sanitize_overflow=False)
    try:
        yield
    finally:
        builder.options = usual


def _on_interpreted(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """Wrap a numpy function so that it takes the interpreter's tensors."""
    from triton.runtime.interpreter import TensorHandle

    def call(*arguments: Any) -> Any:
        arguments = tl.broadcast(*arguments) if len(arguments) == 2 else arguments
        result, kind = function(*(x.handle.data for x in arguments)), arguments[0].type
        return tl.tensor(TensorHandle(result, kind.scalar), kind)

    return call


def _interpreted_range(*bounds: Any) -> range:
    """Replaces ``range``, because numpy 2.4 rejects how Triton 3.6 converts tensors to integers."""
    return range(*(x if isinstance(x, int) else x.handle.data.item() for x in bounds))


@functools.cache
def _callable_on_gpu(function: Callable[..., Any]) -> Any:
    """JIT-compile a helper without its type annotations, which Triton would reject."""
    tree = ast.parse(inspect.getsource(function))
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return triton.JITFunction(_define(ast.unparse(tree), {}, function.__name__))


def _define(source: str, names: dict[str, Any], name: str = "paramreg_kernel") -> Any:
    """Execute source text, and add it to ``linecache``, where Triton looks for it."""
    file = f"<paramreg kernel {hashlib.sha256(source.encode()).hexdigest()[:32]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, **names}
    exec(compile(source, file, "exec"), scope)
    return scope[name]
