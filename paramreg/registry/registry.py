"""The registry: a module's records, or a selection of them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paramreg import torch_private
from paramreg.errors import ConfigError, RegistryError, list_names, suggest
from paramreg.registry.attachment import attach, attached, unpickled_declarations
from paramreg.registry.casting import cast_records
from paramreg.registry.info import AssignedInfo, ParamInfo
from paramreg.registry.modules import unwrap
from paramreg.registry.names import dotted
from paramreg.registry.records import Records
from paramreg.registry.replicas import watch_for_ddp
from paramreg.registry.selectors import Selector


class UnknownNameError(RegistryError, KeyError):
    """No record has this name."""

    def __str__(self) -> str:
        return self.args[0]


class Registry:
    """One ``ParamInfo`` for each parameter and persistent buffer of a module.

    Get one from ``ModelHelper.registry`` or ``Registry.from_module``.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._refreshed_at = records.version

    @staticmethod
    def from_module(module: nn.Module) -> "Registry":
        """Return the registry of any module. Later calls update and return the same registry.

        Tags are inferred from the types of the modules. Keys that hold the same tensor are tied,
        and buffers are computed values.
        """
        if not isinstance(module, nn.Module):
            raise RegistryError(
                f"Expected an nn.Module or a Registry, got {type(module).__name__}. "
                "Pass the model itself, not its parameters()."
            )
        module = unwrap(module)
        registry, held = attached(module), []
        own_parameters = torch_private.parameter_dict
        # A shallow copy of a module inherits the attribute, but may hold other tensors.
        if registry is None or own_parameters(registry._records.module) is not own_parameters(
            module
        ):
            for inner in reversed(list(module.modules())):
                held.append(unpickled_declarations(inner))
                if held[-1] is not None and inner is not module:
                    attach(inner, own := Registry(Records(inner)))
                    own._records.sync()
            registry = Registry(Records(module))
        attach(module, registry)
        registry._records.sync(may_untie=True)
        return registry

    def __iter__(self) -> Iterator[ParamInfo]:
        return iter(list(self._members()))

    def __len__(self) -> int:
        return len(self._members())

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str | Tensor) and self._find(name) is not None

    def __getitem__(self, name: str | Tensor) -> ParamInfo:
        """Return the record with this name or alias, or that of this tensor object."""
        info = self._find(name)
        if info is not None:
            return info
        if isinstance(name, Tensor):
            raise UnknownNameError(
                f"This tensor of shape {tuple(name.shape)} is not in the registry. "
                "Pass the parameter itself, not a view or a copy."
            )
        known = (alias for info in self for alias in info.names)
        raise UnknownNameError(f"No parameter is named {name!r}. {suggest(dotted(name), known)}")

    def __repr__(self) -> str:
        return f"Registry([{list_names(info.name for info in self)}])"

    def _members(self) -> Any:
        return self._records.by_tensor.values()

    def _find(self, name: str | Tensor) -> ParamInfo | None:
        if isinstance(name, Tensor):
            if id(name) not in self._records.by_tensor:
                self._records.sync()
            info = self._records.by_tensor.get(id(name))
            return info if info is not None and info.param is name else None
        by_key = self._records.by_key
        info = by_key.get(name) or by_key.get(dotted(name))
        return info or next((i for i in self._members() if dotted(name) in i.scope_aliases), None)

    def select(self, selector: Selector | None = None, /, **fields: Any) -> "Registry":
        """Return a view of the records that match. It may be empty."""
        if selector is not None and fields:
            raise ConfigError("select takes a Selector or its fields, not both.")
        return _Selection(self, selector or Selector.from_fields(fields))

    def cast(
        self,
        dtype: torch.dtype,
        grad_dtype: torch.dtype = torch.float32,
        *,
        master: str | Mapping[ParamInfo, str] = "float32",
        **selector: Any,
    ) -> None:
        """Cast floating-point parameters to half precision in place, keeping master weights.

        Casting to float32 restores the values from the masters. Computed values keep their dtype,
        except the statistics of torch's batch norms, which must have the dtype of their layer. If
        the rules use a smaller ``master`` format, pass it here too: that avoids holding all the
        float32 masters at once.
        """
        self._records.sync()
        wanted = Selector.from_fields(selector)
        chosen = list(self.select(wanted))
        if selector and not chosen:
            raise ConfigError(f"cast: {wanted!r} matches no parameter. {wanted.hint(list(self))}")
        cast_records(chosen, self._records.by_key, dtype, grad_dtype, master)
        self._records.version += 1
        watch_for_ddp(self._records)

    @property
    def version(self) -> int:
        """A counter that increases when parameters are found added, removed, replaced or cast."""
        return self._records.version

    def refresh(self) -> bool:
        """Update the records for replaced, added or removed parameters. A broken tie raises.

        Returns whether anything has changed since the last call.
        """
        self._records.sync()
        changed, self._refreshed_at = self._refreshed_at != self.version, self.version
        return changed

    def seal(self) -> None:
        """Make it an error to declare more parameters, since no optimizer would train them."""
        self._records.sync()
        require_shapes(self)
        for records in (self._records, *self._records.nested()):
            records.sealed = True
        watch_for_ddp(self._records)


class _Selection(Registry):
    """The records of a parent registry that match a selector.

    Each record is tested only once, so tags that are added later do not change the selection.
    """

    def __init__(self, parent: Registry, selector: Selector) -> None:
        super().__init__(parent._records)
        self._parent, self._selector = parent, selector
        self._verdicts: dict[ParamInfo, bool] = {}
        self._choose()

    def _choose(self) -> None:
        known, matches = self._verdicts, self._selector.matches
        self._verdicts = {i: known[i] if i in known else bool(matches(i)) for i in self._parent}
        self._chosen = {info: None for info, verdict in self._verdicts.items() if verdict}
        self._chosen_at = self.version

    def _members(self) -> Any:
        if self._chosen_at != self.version:
            self._choose()
        return self._chosen

    def _find(self, name: str | Tensor) -> ParamInfo | None:
        info = self._parent._find(name)
        return info if info in self._members() else None


class AssignedRegistry(Registry):
    """A registry as one optimizer sees it. ``assigned`` holds that optimizer's records."""

    def __init__(self, parent: Registry, assigned: dict[ParamInfo, AssignedInfo]) -> None:
        super().__init__(parent._records)
        self.parent: Registry = parent.parent if isinstance(parent, AssignedRegistry) else parent
        self.assigned = assigned

    def _members(self) -> Any:
        return [self.assigned.get(info, info) for info in self.parent._members()]

    def _find(self, name: str | Tensor) -> ParamInfo | None:
        info = self.parent._find(name)
        return info and self.assigned.get(info, info)


def require_shapes(registry: Registry) -> None:
    """Raise if a lazy module has not run yet, so that its parameters have no shapes."""
    lazy = [info.name for info in registry if nn.parameter.is_lazy(info.param)]
    if lazy:
        raise RegistryError(f"{list_names(lazy)} have no shape yet. Run the model once first.")


def root_module(registry: Registry) -> nn.Module:
    """Return the module whose parameters the registry names."""
    return registry._records.module


def registry_of(model: nn.Module | Registry) -> Registry:
    """Return the up-to-date registry of a module, or update a registry and return it."""
    if not isinstance(model, Registry):
        return Registry.from_module(model)
    model._records.sync()
    return model
