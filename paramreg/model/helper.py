"""A module whose forward function declares the parameters that it uses."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from paramreg import torch_private
from paramreg.errors import ConfigError, RegistryError
from paramreg.model.dry_run import DryRun
from paramreg.model.scopes import Entered, PerThread
from paramreg.model.store import LOCK, Request, Store, find
from paramreg.model.values import as_initializer
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.attachment import attach
from paramreg.registry.init import Initializer
from paramreg.registry.modules import Scope
from paramreg.registry.names import as_tags, dotted, is_within, join
from paramreg.registry.policies import check_rule
from paramreg.registry.tensors import HALF_DTYPES, set_grad_dtype
from paramreg.rules import Rule

M = TypeVar("M", bound=nn.Module)


class ModelHelper(Scope):
    """An ``nn.Module`` made from ``forward(model, *inputs)``, which runs on every call.

    Args:
        forward: The function. A subclass may override the method instead.
        seed: A parameter's initial value depends only on this and on its name. By default it is
            drawn from torch's global generator.
        param_model: Another helper, whose parameters and registry this one shares.
    """

    def __init__(
        self,
        forward: Callable[..., Any] | None = None,
        *,
        seed: int | None = None,
        param_model: "ModelHelper | None" = None,
    ) -> None:
        super().__init__()
        if not (forward is None or callable(forward)) or isinstance(forward, nn.Module):
            raise ConfigError(
                f"ModelHelper takes a function forward(model, *inputs), got {type(forward)}. "
                "An nn.Module needs no helper, or can be adopted by one."
            )
        if not isinstance(param_model, ModelHelper | None):
            raise ConfigError(f"param_model must be a ModelHelper, got {type(param_model)}.")
        if seed is None:
            seed = param_model._seed if param_model else int(torch.randint(2**62, (), device="cpu"))
        self._seed: int = _as_integers("seed", seed)[0]
        self._function = forward
        self._threads = PerThread()
        self._store: Store = param_model._store if param_model else Store(self)
        attach(self, self._store.registry)
        if param_model:
            for holder in ("_parameters", "_buffers", "_modules"):
                vars(self)[holder] = vars(param_model)[holder]

    @property
    def registry(self) -> Registry:
        """The records of the model's parameters."""
        return self._store.registry

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._function is None:
            raise ConfigError("This ModelHelper cannot be called: it was given no forward.")
        return self._function(self, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch_private.backward_pass_id() == -1:
            return super().__call__(*args, **kwargs)
        # Checkpointing the whole model is safe, because the call enters its scopes again.
        cursor = self._threads.cursor
        with Entered(cursor, cursor.frame._replace(backward_pass=torch_private.backward_pass_id())):
            return super().__call__(*args, **kwargs)

    def build(self, *example_inputs: Any, **keyword_inputs: Any) -> Self:
        """Create all parameters in a dry run, then seal the model so that no more can be added.

        The dry run leaves computed values and the random state unchanged.
        """
        tensors = [
            x
            for x in torch_private.pytree().tree_leaves((example_inputs, keyword_inputs))
            if isinstance(x, Tensor)
        ]
        dry_run = DryRun(next((x.device for x in tensors if x.device.type != "cpu"), None))
        dry_run.remember(self)
        cursor = self._threads.cursor
        outer, cursor.dry_run = cursor.dry_run, dry_run
        try:
            with dry_run.restoring():
                if self._function or type(self).forward is not ModelHelper.forward:
                    self(*example_inputs, **keyword_inputs)
        finally:
            cursor.dry_run = outer
            self._store.discard(list(dry_run.reader.mismatches))
            dry_run.reader.report()
        if dry_run.device is not None:
            self._store.template = torch.empty(0, dtype=self._store.dtype, device=dry_run.device)
        if not self._store.growing:
            self.registry.seal()
        return self

    @contextlib.contextmanager
    def grow(self) -> Iterator[None]:
        """Allow a sealed model to create parameters inside a ``with`` block."""
        store = self._store
        was_growing, store.growing, store.records.sealed = store.growing, True, False
        try:
            yield
        finally:
            store.growing, store.records.sealed = was_growing, not was_growing

    def scope(self, name: str, reset: bool = False) -> Entered:
        """Prefix the names created in a block. With ``reset``, ignore the enclosing scopes."""
        cursor = self._threads.cursor
        frame = cursor.frame.within(name, reset)
        if frame.scope in self._store.recomputed:
            raise ConfigError(
                f"train.recompute names the scope {frame.scope!r}, but a `with` block cannot be "
                f"run again. Move its body into a function, and call brew.block(model, {name!r}, "
                "function, *args).",
                key="train.recompute",
            )
        return Entered(cursor, frame)

    def share(self, targets: Mapping[str, str]) -> Entered:
        """In a block, let each alias scope use the parameters of its target.

        Both are relative to the current scope, which ``""`` stands for.
        """
        cursor = self._threads.cursor
        return Entered(cursor, cursor.frame.sharing(targets))

    def use_optimizer(self, rules: Rule | Mapping[str, Rule]) -> Entered:
        """Declare the rule of the parameters created in a block.

        Give one rule, or a mapping from tags to rules in which ``"default"`` covers the other
        parameters.
        """
        cursor = self._threads.cursor
        if torch.compiler.is_compiling():
            # Compiled code creates no parameters, and a checkpointed frame may hold only constants.
            return Entered(cursor, cursor.frame)
        return Entered(cursor, cursor.frame.using(rules))

    def create_param(
        self,
        name: str,
        shape: Sequence[int],
        initializer: Initializer | None = None,
        *,
        tags: str | Iterable[str] = (),
        optimizer: Rule | None = None,
        dtype: torch.dtype | None = None,
        absolute: bool = False,
        trainable: bool = True,
    ) -> Tensor:
        """Return the parameter with this name in the current scope, creating it the first time.

        The tag ``computed`` makes it a buffer. With a half ``dtype`` it has a float32 master and
        float32 gradients. An ``absolute`` name ignores scopes and sharing. With ``trainable=False``
        the parameter is created frozen, and a policy may unfreeze it.
        """
        return self._param(
            "", name, shape, initializer, (), tags, optimizer, dtype, absolute, trainable
        )

    def _param(
        self,
        layer: str,
        name: str,
        shape: Sequence[int],
        initializer: Initializer | None,
        roles: tuple[str, ...],
        tags: str | Iterable[str],
        optimizer: Rule | None,
        dtype: torch.dtype | None,
        absolute: bool = False,
        trainable: bool = True,
    ) -> Tensor:
        cursor, store, leaf = self._threads.cursor, self._store, dotted(name)
        scope = "" if absolute else join(cursor.frame.scope, dotted(layer))
        name = join(cursor.frame.resolve(scope), leaf)
        tensor = find(self, name)
        if torch.compiler.is_compiling():
            if not isinstance(tensor, Tensor):
                raise RegistryError(f"There is no {name!r}. Call build() before torch.compile.")
            return tensor

        self._check_not_recomputing()
        is_plain = store.records.sealed and not tags and isinstance(shape, tuple)
        if is_plain and isinstance(tensor, Tensor) and tensor.shape == shape:
            return tensor  # nearly every call ends here
        written, shape, tags = join(scope, leaf), _as_integers(name, shape), as_tags(tags)
        if isinstance(tensor, Tensor) and tensor.shape != shape:
            alias = f" (as {written!r})" if written != name else ""
            raise RegistryError(
                f"{name!r} has shape {tuple(tensor.shape)}, but is now asked for{alias} with shape "
                f"{shape}. Ask for the shape it has, or give this one another name."
            )
        if isinstance(tensor, Tensor) and store.records.sealed:
            info = store.records.by_key.get(name) if tags else None
            if info is not None and not info.declared_tags.issuperset(tags):
                info.declare_tags(tag for tag in tags if tag != "computed")
            return tensor

        _check_arguments(name, leaf, shape, tags, optimizer, dtype)
        if not isinstance(trainable, bool):
            raise ConfigError(f"trainable must be True or False for {name!r}, got {trainable!r}.")
        initializer = as_initializer(name, initializer)
        request = Request(
            name, written, shape, initializer, roles, tags, optimizer, dtype, trainable
        )
        with LOCK, torch.inference_mode(False), torch.no_grad():
            store.declare(request, cursor.frame, self._seed, cursor.dry_run)
        return find(self, name)  # type: ignore[return-value]

    def _check_not_recomputing(self) -> None:
        if torch_private.backward_pass_id() not in (-1, self._threads.cursor.frame.backward_pass):
            raise RegistryError(
                "A parameter was asked for during backward, outside the scopes of the forward "
                "pass, which would give wrong gradients. Use model.checkpoint(function, *args) "
                "in place of torch.utils.checkpoint."
            )

    def adopt(self, name: str, module: M) -> M:
        """Add a module to the current scope and return it. Its parameters join the registry.

        If a module was already added under this name, that one is returned.
        """
        cursor, store = self._threads.cursor, self._store
        written = join(cursor.frame.scope, dotted(name))
        name = cursor.frame.resolve(written)
        mounted = find(self, name)
        if torch.compiler.is_compiling() and mounted is not None:
            return mounted  # type: ignore[return-value]
        self._check_not_recomputing()
        if not isinstance(module, nn.Module) or module is self:
            raise RegistryError(f"adopt: {name!r} must be another nn.Module, got {type(module)}.")
        if self.training != store.training:  # a helper that shares the module has set its mode
            self.train(self.training)
        is_module = isinstance(mounted, nn.Module) and type(mounted) is not Scope
        if not (is_module and store.records.sealed):
            with LOCK:
                store.adopt(name, written, module, cursor.frame, cursor.dry_run)
            mounted = find(self, name)
        return mounted  # type: ignore[return-value]

    def checkpoint(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call ``function`` without keeping its activations, and recompute them in this scope."""
        frame = self._threads.cursor.frame

        def in_scope(_: Any, *args: Any) -> Any:
            backward_pass = (
                -1 if torch.compiler.is_compiling() else torch_private.backward_pass_id()
            )
            with Entered(self._threads.cursor, frame._replace(backward_pass=backward_pass)):
                return function(*args, **kwargs)

        # torch saves the random state only of devices that it finds among positional arguments.
        return torch.utils.checkpoint.checkpoint(in_scope, kwargs, *args, use_reentrant=False)

    def get_params(self, scope: str | None = None) -> list[ParamInfo]:
        """Return the parameters, frozen or not, in the current scope or an absolute one."""
        return [info for info in self._records_in(scope) if not info.computed]

    def get_computed_params(self, scope: str | None = None) -> list[ParamInfo]:
        """Return the computed values in the current scope or an absolute one."""
        return [info for info in self._records_in(scope) if info.computed]

    def get_all_params(self, scope: str | None = None) -> list[ParamInfo]:
        """Return ``get_params`` followed by ``get_computed_params``."""
        return self.get_params(scope) + self.get_computed_params(scope)

    def get_param_info(self, name_or_tensor: str | Tensor) -> ParamInfo:
        """Return the record of a tensor or of a full name."""
        return self.registry[name_or_tensor]

    def _records_in(self, scope: str | None) -> list[ParamInfo]:
        scope = self._threads.cursor.frame.scope if scope is None else dotted(scope)
        return [info for info in self.registry if any(is_within(key, scope) for key in info.keys)]

    def train(self, mode: bool = True) -> Self:
        self._store.training = mode
        return super().train(mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for info in self.registry:
            info.row_gradients.clear()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        store = self._store
        super()._apply(fn, recurse)
        store.template = fn(torch.empty(0) if store.template is None else store.template)
        with contextlib.suppress(RegistryError):  # a broken tie is reported at the next step
            store.records.sync()
        for param in self.parameters():  # torch has converted the gradients like their parameters
            if param.grad is not None and param.grad_dtype not in (None, param.grad.dtype):
                is_half = param.dtype in HALF_DTYPES
                set_grad_dtype(param, param.grad_dtype if is_half else param.dtype)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        for key, info in self._store.records.by_key.items():
            if getattr(state_dict.get(prefix + key), "shape", None) == info.shape:
                info.unfilled, info.declaration.is_loaded = False, True


def _as_integers(what: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    except TypeError:
        raise ConfigError(f"Expected integers for {what!r}, got {value!r}.") from None


def _check_arguments(
    name: str, leaf: str, shape: tuple[int, ...], tags: tuple[str, ...], rule: Any, dtype: Any
) -> None:
    if not leaf:
        raise RegistryError(f"A parameter in the scope {name!r} has an empty name.")
    if any(size < 0 for size in shape):
        raise ConfigError(f"The shape of {name!r} has a negative size: {shape}.")
    if not isinstance(dtype, torch.dtype | None):
        raise ConfigError(f"The dtype of {name!r} must be a torch.dtype, got {dtype!r}.")
    if rule is not None:
        check_rule(rule, f"The optimizer of {name!r}")
        if "computed" in tags:
            raise ConfigError(f"{name!r} is computed, so it takes no optimizer.")
