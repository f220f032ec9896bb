"""Find the first module whose output is not finite, by running a batch with hooks."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paramreg import torch_private
from paramreg.model import ModelHelper
from paramreg.registry.names import join
from paramreg.registry.tensors import local


class BadOutput(NamedTuple):
    """A module call whose output was not finite."""

    module: str  # "" is the model itself
    had_bad_input: bool
    previous: str | None  # the module that gave the last finite output before it
    is_only_minus_infinity: bool

    def describe(self) -> str:
        if not self.module:
            text = "The model's output is not finite, but no module in it gave such an output."
        else:
            text = f"The first module whose output is not finite is {self.module!r}."
        if not self.had_bad_input:
            return text
        if self.previous is None:
            return f"{text} Its input was not finite either, so look at the data."
        return f"{text} Its input was not finite either: look at the code after {self.previous!r}."


class OutputWatcher:
    """Checks the output of every module call in ``watching``.

    Attributes:
        first_bad: The first call whose output was not finite, if there was one.
    """

    def __init__(self) -> None:
        self.first_bad: BadOutput | None = None
        self._last_finite: str | None = None

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in model.named_modules():
                if isinstance(module, ModelHelper):
                    stack.enter_context(_WatchingScopes(self, name, module))
                if not isinstance(module, torch.jit.ScriptModule):  # those refuse hooks
                    self._add_hooks(name, module, stack)
            yield

    def _add_hooks(self, name: str, module: nn.Module, stack: contextlib.ExitStack) -> None:
        bad_inputs: list[bool] = []  # checked before the call, which may overwrite its input

        def before(module: nn.Module, args: tuple, kwargs: dict) -> None:
            bad_inputs.append(_has_bad_input(args, kwargs))

        def after(module: nn.Module, args: tuple, output: Any) -> None:
            self.check(name, output, bad_inputs.pop())

        stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(after))

    def check(self, name: str, output: Any, had_bad_input: bool) -> None:
        low, high = _extremes(output)
        if (low, high) == (math.inf, -math.inf):  # it holds no floats
            return
        if math.isfinite(low) and math.isfinite(high):
            # Masks hold -inf on purpose. If a finite output follows, it did no harm.
            if self.first_bad is None or self.first_bad.is_only_minus_infinity:
                self.first_bad, self._last_finite = None, name
        elif self.first_bad is None:
            self.first_bad = BadOutput(name, had_bad_input, self._last_finite, high < math.inf)


class _WatchingScopes(TorchFunctionMode):
    """A ``ModelHelper``'s layers are function calls, which module hooks do not see.

    Each operation is attributed to the layer whose parameter it uses, or else to the current scope.
    """

    def __init__(self, watcher: OutputWatcher, name: str, helper: ModelHelper) -> None:
        super().__init__()
        self._watcher, self._name, self._helper = watcher, name, helper
        self._layers = {
            id(param): key.rpartition(".")[0] for key, param in helper.named_parameters()
        }

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        floats = _floats((args, kwargs))
        layers = (self._layers[id(tensor)] for tensor in floats if id(tensor) in self._layers)
        layer = next(layers, None) or self._helper._threads.cursor.frame.scope
        if not layer or not floats or "empty" in getattr(func, "__name__", ""):
            return func(*args, **kwargs)
        had_bad_input = _has_bad_input(args, kwargs)
        output = func(*args, **kwargs)
        self._watcher.check(join(self._name, layer), output, had_bad_input)
        return output


def _has_bad_input(args: tuple, kwargs: dict) -> bool:
    """Whether a call's input is not finite. Later arguments may be masks, so -inf is fine there."""
    return not is_finite(args[:1]) or _extremes((args, kwargs))[1] == math.inf


def is_finite(value: Any) -> bool:
    """Whether every float in a tensor or a container is finite, as far as this rank holds it."""
    low, high = _extremes(value)
    return low > -math.inf and high < math.inf


def _floats(value: Any) -> list[Tensor]:
    tensors = (
        leaf for leaf in torch_private.pytree().tree_leaves(value) if isinstance(leaf, Tensor)
    )
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]


def _extremes(value: Any) -> tuple[float, float]:
    """Return the lowest and the highest float in a container. NaN counts as +inf."""
    low, high = math.inf, -math.inf
    for tensor in _floats(value):
        values = local(tensor.detach())
        if values.layout != torch.strided:
            values = (values.coalesce() if values.is_sparse else values).values()
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        values = values.bfloat16() if values.itemsize == 1 else values  # float8 has no aminmax
        if values.numel() and not values.is_meta:
            least, most = map(float, torch.aminmax(values))  # unlike isfinite, allocates nothing
            low, high = min(low, least), math.inf if math.isnan(most) else max(high, most)
    return low, high
