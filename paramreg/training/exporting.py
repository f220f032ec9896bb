"""Export a model as a ``torch.export`` program that loads without paramreg."""

import contextlib
import copy
import dataclasses
import inspect
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import attrs
import torch
from torch import Tensor, nn
from torch.export import Dim

from paramreg import torch_private
from paramreg.errors import CheckpointError, ConfigError, list_names
from paramreg.training.inputs.loading import map_tensors

_WHAT_TO_DO = "Change the forward pass, or give the task an export method of its own."
# Tuples and not unions, which the strict tracer cannot evaluate.
_LEAVES = (Tensor, int, float, str, torch.SymInt, torch.SymFloat)
_SEQUENCES = (tuple, list)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def export_program(model: nn.Module, examples: Sequence[tuple[Any, ...]], path: Path) -> None:
    """Save ``model`` as a ``torch.export`` program, and check that it gives the model's outputs.

    Args:
        model: A module in eval mode.
        examples: Tuples of arguments for ``model``, with different batch sizes. The first one is
            traced. Each of its dimensions stays dynamic unless it has size 1 or the model fixes it.
            The saved program is loaded back and compared with the model on all of them.
        path: The ``.pt2`` file to write.
    """
    export_calls(model, [Call(args, {}) for args in examples], path)


def export_calls(
    model: nn.Module,
    calls: Sequence[Call],
    path: Path,
    autocast: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> None:
    """Like ``export_program``, with keyword arguments, and with the run's autocast built in."""
    module, failures = _with_plain_interface(model, calls[0], autocast), []
    # The strict tracer handles less Python, but it keeps ``len(batch)`` dynamic.
    for strict in (False, True):
        try:
            program = _trace(module, Call(*_as_plain(calls[0])), strict)
        except Exception as error:  # the tracers raise many kinds, and so does the model's code
            failures.append((f"torch.export cannot trace {type(model).__name__}", error))
            continue
        # torch derives guards on the input shapes from the example inputs. Some of these reject a
        # batch of one sample that the graph computes correctly, so try without them too.
        for example_inputs in (program.example_inputs, None):
            program.example_inputs = example_inputs
            with path.open("wb") as file:
                torch.export.save(program, file)
            try:
                with warnings.catch_warnings():  # torch 2.11 warns about its own reading
                    warnings.filterwarnings("ignore", "The given buffer is not writable")
                    loaded = torch.export.load(path).module()
                return _compare(loaded, model, calls, autocast)
            except CheckpointError:
                raise
            except Exception as error:
                problem = "works for one batch size only, as when the model loops over its samples"
                failures.append(
                    (f"The program traced from {type(model).__name__} {problem}", error)
                )
    problem, cause = failures[0]
    summary = str(cause).strip().partition("\n")[0]
    raise ConfigError(f"{problem} ({summary:.300}). {_WHAT_TO_DO}") from cause


def _trace(module: nn.Module, call: Call, strict: bool) -> torch.export.ExportedProgram:
    # Copies, since the program stores its example inputs, and a view would bring its whole base.
    args, kwargs = map_tensors(torch.clone, call)
    shapes = cast(Any, torch.export.ShapesCollection())
    for leaf in torch_private.pytree().tree_leaves((args, kwargs)):
        if isinstance(leaf, Tensor):
            shapes[leaf] = [Dim.AUTO if size > 1 else Dim.STATIC for size in leaf.shape]
    # After a failure, torch prints the partial graph. The error says enough.
    with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)


@torch.no_grad()
def _compare(program: nn.Module, model: nn.Module, calls: Sequence[Call], autocast: Any) -> None:
    for call in calls:
        args, kwargs = map_tensors(torch.clone, call)
        torch.manual_seed(0)
        with autocast():
            expected = _as_plain(model(*args, **kwargs))
            is_half = torch.is_autocast_enabled(
                next(model.parameters(), torch.empty(0)).device.type
            )
        args, kwargs = _as_plain(map_tensors(torch.clone, call))
        torch.manual_seed(0)
        found = program(*args, **kwargs)
        is_half |= any(param.element_size() < 4 for param in model.parameters())
        tolerance = 2e-2 if is_half else 1e-4
        leaves = (torch_private.pytree().tree_leaves(x) for x in (found, expected))
        for ours, theirs in zip(*leaves, strict=True):
            if not isinstance(theirs, Tensor):
                continue
            try:
                torch.testing.assert_close(
                    ours, theirs, rtol=tolerance, atol=tolerance / 10, equal_nan=True
                )
            except AssertionError as error:
                raise CheckpointError(
                    "The exported program's outputs differ from the run's, so it was not kept "
                    f"({' '.join(str(error).split())}). {_WHAT_TO_DO}"
                ) from error


def _with_plain_interface(model: nn.Module, example: Call, autocast: Any) -> nn.Module:
    """Wrap a model to take and return only built-in containers, which load in any program."""
    positional, keywords = example

    class Exported(nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = _like(positional, args), _like(keywords, kwargs)
            with autocast():
                return _as_plain(self.model(*args, **kwargs))  # type: ignore[operator]

    # torch.export cannot match dynamic shapes to ``**kwargs``, so declare each argument.
    names = ["self", *(f"input_{index}" for index in range(len(positional))), *keywords]
    Exported.forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    module = Exported()
    module.model = model
    return module


def _field_names(value: Any) -> list[str]:
    if attrs.has(type(value)):
        return [field.name for field in attrs.fields(type(value))]
    is_dataclass = dataclasses.is_dataclass(type(value))
    return [field.name for field in dataclasses.fields(value)] if is_dataclass else []


def _as_plain(value: Any) -> Any:
    """Convert named tuples to tuples and records to dicts. Other objects become None."""
    if isinstance(value, _LEAVES):
        return value
    if isinstance(value, Mapping):
        return {key: _as_plain(item) for key, item in value.items()}
    if isinstance(value, _SEQUENCES):
        items = [_as_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return {name: _as_plain(getattr(value, name)) for name in _field_names(value)} or None


def _like(example: Any, plain: Any) -> Any:
    """Undo ``_as_plain``, taking the types from ``example``."""
    if plain is None:
        return example
    if not isinstance(plain, (dict, *_SEQUENCES)):
        return plain
    if isinstance(example, _SEQUENCES):
        items = [_like(*pair) for pair in zip(example, plain, strict=True)]
        return type(example)(*items) if hasattr(example, "_fields") else type(example)(items)
    assert isinstance(plain, dict)
    if type(example) is dict:
        return {key: _like(example[key], item) for key, item in plain.items()}
    record = copy.copy(example)
    for key, item in plain.items():
        if isinstance(example, Mapping):
            record[key] = _like(example[key], item)
        else:
            object.__setattr__(record, key, _like(getattr(example, key), item))
    return record


@contextlib.contextmanager
def recording_calls(model: nn.Module) -> Iterator[dict[str, Call]]:
    """Record the first call of the model, or of each submodule that is called from outside it."""
    calls: dict[str, Call] = {}
    names, depth = {module: name for name, module in model.named_modules()}, 0

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal depth
        if not depth and names[module] not in calls:
            calls[names[module]] = map_tensors(lambda t: t.detach().clone(), Call(args, kwargs))
        depth += 1

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(
                    module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
                )
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield calls


def export_recorded(
    model: nn.Module, batches: Sequence[dict[str, Call]], folder: Path, autocast: Any
) -> None:
    """Write ``model.pt2``, and ``model.NAME.pt2`` for each submodule that the task calls itself."""
    names = list(dict.fromkeys(name for calls in batches for name in calls))
    if not names:
        raise ConfigError(
            "The task uses the model's parameters without calling the model, so there is no "
            "forward pass to export. Move that code into the model's forward."
        )
    for name in names:
        path = folder / ".".join(filter(None, ["model", name, "pt2"]))
        own = [calls[name] for calls in batches if name in calls]
        export_calls(model.get_submodule(name), own, path, autocast)
    exported = {param for name in names for param in model.get_submodule(name).parameters()}
    if missing := [name for name, param in model.named_parameters() if param not in exported]:
        warnings.warn(
            f"The task calls only parts of the model, so the export lacks {list_names(missing)}. "
            "If predictions need those, use them in the model's forward, and call that.",
            stacklevel=2,
        )
