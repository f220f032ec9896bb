"""Turning source into a kernel, and launching it: on a GPU, or in Triton's interpreter."""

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
from paramreg.kernels.gpu.writer import Source

OPTIONS: dict[str, Any] = {
    "enable_fp_fusion": False,  # a fused multiply-add rounds differently from the other backends
    "sanitize_overflow": False,  # words wrap around on purpose
}
if torch.version.hip is None:
    OPTIONS["enable_reflect_ftz"] = False  # or NVIDIA's maths library flushes denormal numbers


def launch(source: Source, programs: int, arguments: Sequence[Any], device: torch.device) -> None:
    """Queue that many programs on the device's current stream. On a CPU, interpret them."""
    if device.type == "cpu":
        # Lanes beyond a tensor's end divide zero by zero.
        with np.errstate(all="ignore"), _without_overflow_checks():
            interpreted(source.text)[programs,](*arguments)
    else:
        with torch.cuda.device(device):
            compiled(source.text)[programs,](*arguments, num_warps=source.warps, **OPTIONS)


@functools.cache
def compiled(source: str) -> Any:
    """A kernel that Triton compiles at its first launch on a device, and keeps on disk.

    No argument is specialised, so the one binary that was checked serves every later launch.
    """
    names = {function.__name__: _callable_on_gpu(function) for function in primitives.FUNCTIONS}
    function = _define(source, names | {"libdevice": libdevice})
    every_argument = list(range(function.__code__.co_argcount))
    return triton.JITFunction(function, do_not_specialize=every_argument)


@functools.cache
def interpreted(source: str) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    library = {"atan2": np.arctan2} | {f.__name__: f for f in (np.exp, np.log, np.log1p, np.tanh)}
    names: dict[str, Any] = {function.__name__: function for function in primitives.FUNCTIONS}
    names |= {
        # The interpreter hands these reductions to numpy, and does any other element by element.
        "add": tl.standard._sum_combine,
        "larger": tl.standard._elementwise_max,
        "smaller": tl.standard._elementwise_min,
        # It cannot call the GPU's maths library.
        "libdevice": SimpleNamespace(**{k: _on_interpreted(f) for k, f in library.items()}),
        "range": _interpreted_range,
    }
    return InterpretedFunction(_define(source, names))


@contextlib.contextmanager
def _without_overflow_checks() -> Iterator[None]:
    """The interpreter ignores a launch's options, and these checks slow every integer operation."""
    from triton.runtime.interpreter import interpreter_builder as builder

    usual = builder.options
    builder.options = dataclasses.replace(usual, sanitize_overflow=False)
    try:
        yield
    finally:
        builder.options = usual


def _on_interpreted(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """A numpy function, for the interpreter's tensors."""
    from triton.runtime.interpreter import TensorHandle

    def call(*arguments: Any) -> Any:
        arguments = tl.broadcast(*arguments) if len(arguments) == 2 else arguments
        result, kind = function(*(x.handle.data for x in arguments)), arguments[0].type
        return tl.tensor(TensorHandle(result, kind.scalar), kind)

    return call


def _interpreted_range(*bounds: Any) -> range:
    """``range``. Triton 3.6 turns its tensors into bounds in a way that numpy 2.4 refuses."""
    return range(*(x if isinstance(x, int) else x.handle.data.item() for x in bounds))


@functools.cache
def _callable_on_gpu(function: Callable[..., Any]) -> Any:
    """Triton evaluates the annotations of arguments, and refuses Python's types there."""
    tree = ast.parse(inspect.getsource(function))
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return triton.JITFunction(_define(ast.unparse(tree), {}, function.__name__))


def _define(source: str, names: dict[str, Any], name: str = "paramreg_kernel") -> Any:
    """Triton reads a function's text through ``inspect``, which looks in ``linecache``."""
    file = f"<paramreg kernel {hashlib.sha256(source.encode()).hexdigest()[:32]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, **names}
    exec(compile(source, file, "exec"), scope)
    return scope[name]
