"""Creates parameters and adds modules under their full names."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paramreg import torch_private
from paramreg.errors import RegistryError, suggest
from paramreg.kernels.layout import master_format
from paramreg.model.dry_run import DryRun, protect
from paramreg.model.padding import WithZeroRow
from paramreg.model.scopes import Frame
from paramreg.model.values import ExternalReader, draw
from paramreg.registry import ParamInfo, Registry, init
from paramreg.registry.modules import Scope, TensorPlace, class_names, tensor_places, unwrap
from paramreg.registry.names import join
from paramreg.registry.records import Records
from paramreg.registry.tensors import HALF_DTYPES
from paramreg.rules import Rule

# Held while a parameter is declared. The forward pass of a sealed model never takes it.
LOCK = threading.RLock()


class Request(NamedTuple):
    """One call of ``create_param``. ``written`` is the name before sharing was applied."""

    name: str
    written: str
    shape: tuple[int, ...]
    initializer: init.Initializer | None
    roles: tuple[str, ...]
    tags: tuple[str, ...]
    optimizer: Rule | None
    dtype: torch.dtype | None
    trainable: bool


class Store:
    """The parameters and registry of a ``ModelHelper``, shared with those made from it."""

    recomputed: frozenset[str] = frozenset()  # the scopes that ``brew.block`` checkpoints

    def __init__(self, root: Scope) -> None:
        self.records = Records(root)
        self.registry = Registry(self.records)
        # An empty tensor that .to() also converts. Later parameters take its device and dtype.
        self.template: Tensor | None = None
        self.training = True
        self.growing = False
        # For each parameter, the rules of the use_optimizer blocks around its declaration, or None
        # if its rule was passed explicitly.
        self._on_offer: dict[str, list[Rule] | None] = {}

    def declare(self, request: Request, frame: Frame, seed: int, build: DryRun | None) -> None:
        """Create the parameter, or check the request against the existing one."""
        info = self.records.by_key.get(request.name)
        if info is None and find(self.records.module, request.name) is not None:
            self.records.sync()
            info = self.records.by_key.get(request.name)
        if info is None:
            info = self._create(request, frame, seed, build)
        else:
            self._check_existing(info, request, frame)
        self._note_use(info, request.name, request.written, build)

    def _note_use(self, info: ParamInfo, name: str, written: str, build: DryRun | None) -> None:
        if written != name:
            info.scope_aliases[written] = None
        if written != name or (build is not None and name in build.requested):
            info.declare_tags(["shared"])
        if build is not None:
            build.requested.add(name)

    def _create(self, request: Request, frame: Frame, seed: int, build: DryRun | None) -> ParamInfo:
        name, computed = request.name, "computed" in request.tags
        self._check_new(name)
        is_external = isinstance(request.initializer, init.External)
        tags = (*request.tags, "external") if is_external else request.tags
        rule = request.optimizer
        if rule is None and not computed:
            rule = frame.rule_for(name, tags + request.roles)

        dtype = request.dtype or self.dtype
        if not (computed or dtype.is_floating_point or dtype.is_complex):
            raise RegistryError(f"{name!r} is {dtype}, which cannot be trained. Tag it 'computed'.")
        value, unfilled = self._initial_value(request, dtype, seed, build)
        owner, leaf = self._create_scopes(name)
        if computed:
            owner.register_buffer(leaf, value.to(dtype))
            protect(owner, leaf)
        else:
            owner.register_parameter(leaf, nn.Parameter(value.to(dtype), request.trainable))
        info = self.records.enter(
            TensorPlace(name, getattr(owner, leaf), computed, self._enclosing_classes(name))
        )
        if dtype in HALF_DTYPES and not computed:
            info.param.grad_dtype = torch.float32
            info.value.adopt(value)
            if rule is not None:
                info.value.convert(master_format(rule, dtype))
        info.declare_roles(request.roles)
        info.declare_tags(tags)
        info.unfilled = unfilled
        if isinstance(request.initializer, WithZeroRow):
            info.declaration.padding_row = request.initializer.row
        self._give_rule(info, rule, frame, explicit=request.optimizer is not None)
        return info

    @property
    def dtype(self) -> torch.dtype:
        return torch.get_default_dtype() if self.template is None else self.template.dtype

    def _device(self, build: DryRun | None) -> torch.device:
        default = torch.get_default_device()
        if self.template is not None and self.template.device.type != "cpu":
            return self.template.device
        return build.device if build is not None and build.device is not None else default

    def _initial_value(
        self, request: Request, dtype: torch.dtype, seed: int, build: DryRun | None
    ) -> tuple[Tensor, bool]:
        """Return the initial value, in float32 for a half dtype, and whether it is unfilled."""
        name, shape, device = request.name, request.shape, self._device(build)
        dtype = torch.float32 if dtype in HALF_DTYPES else dtype
        initializer = request.initializer or init.default_initializer(shape, dtype)
        if device.type == "meta":
            waits = isinstance(initializer, init.External) and initializer.source is None
            return torch.empty(shape, dtype=dtype, device=device), waits
        if not isinstance(initializer, init.External):
            return draw(initializer, seed, name, shape, dtype).to(device), False
        reader = ExternalReader() if build is None else build.reader
        fetched = reader.fetch(initializer, name, shape)
        if build is None:
            reader.report()
        value = torch.zeros(shape, dtype=dtype, device=device)
        return (value, True) if fetched is None else (value.copy_(fetched), False)

    def _check_existing(self, info: ParamInfo, request: Request, frame: Frame) -> None:
        name = request.name
        if request.dtype not in (None, info.param.dtype):
            raise RegistryError(
                f"{name!r} is {info.param.dtype}, but is now asked for as {request.dtype}. "
                "Give the dtype once, and convert the tensor where it is used."
            )
        if not (request.trainable or info.computed or info.declared_frozen):
            raise RegistryError(
                f"{name!r} was created trainable, but is now requested with trainable=False. "
                "Give trainable where the parameter is first created."
            )
        if "computed" in request.tags and not info.computed:
            raise RegistryError(f"{name!r} is a trained parameter, so it cannot become 'computed'.")
        if not info.computed:
            roles = () if "embedding" in info.declared_tags else request.roles
            self._check_rule(info, request, frame, (*info.declared_tags, *request.tags, *roles))
        info.declare_roles(request.roles)
        info.declare_tags(request.tags)

    def _check_rule(
        self, info: ParamInfo, request: Request, frame: Frame, tags: tuple[str, ...]
    ) -> None:
        held, rule = info.declared_optimizer, request.optimizer
        if rule is None:
            # An enclosing use_optimizer that was overridden at the creation stays overridden.
            on_offer = self._on_offer.get(info.name)
            if held is not None and on_offer is None:
                return
            rule = frame.rule_for(info.name, tags)
            if held is not None and on_offer is not None and rule in on_offer:
                return
        if held is None:
            self._give_rule(info, rule, frame, explicit=request.optimizer is not None)
        elif rule not in (None, held):
            other = "it" if request.written == info.name else f"its alias {request.written!r}"
            raise RegistryError(
                f"{info.name!r} is declared with {held!r}, and {other} with {rule!r}. "
                "One parameter has one rule: give it once."
            )

    def _give_rule(self, info: ParamInfo, rule: Rule | None, frame: Frame, explicit: bool) -> None:
        if rule is not None:
            info.declared_optimizer = rule
            offered = [offer for rules in frame.rules for offer in rules.values()]
            self._on_offer[info.name] = None if explicit else offered

    def adopt(
        self, name: str, written: str, module: nn.Module, frame: Frame, build: DryRun | None
    ) -> None:
        """Add the module, or check it against the one that already has this name."""
        mounted = find(self.records.module, name)
        if not isinstance(mounted, nn.Module) or type(mounted) is Scope:
            self._add_module(name, module, frame)
        elif mounted is not module and _signature(mounted) != _signature(module):
            raise RegistryError(
                f"{name!r} is already a {type(mounted).__name__}, and this "
                f"{type(module).__name__} is not of the same form. Give it another name."
            )
        for place in tensor_places(module):
            if info := self.records.by_key.get(join(name, place.key)):
                self._note_use(info, join(name, place.key), join(written, place.key), build)

    def _add_module(self, name: str, module: nn.Module, frame: Frame) -> None:
        self._check_new(name)
        rules = {
            info: frame.rule_for(join(name, info.name), info.declared_tags)
            for info in Registry.from_module(module)
            if not info.computed and info.declared_optimizer is None
        }
        owner, leaf = self._create_scopes(name)
        owner.add_module(leaf, module)
        if not self.training:
            module.eval()
        for place in tensor_places(module, name, self._enclosing_classes(name)):
            self.records.enter(place)
        for inner, rule in rules.items():
            self._give_rule(self.records.by_key[join(name, inner.name)], rule, frame, False)
        protect(module)

    def discard(self, names: list[str]) -> None:
        """Remove parameters whose creation failed."""
        for name in names:
            scope, _, leaf = name.rpartition(".")
            delattr(self.records.module.get_submodule(scope), leaf)
        self.records.sync()

    def _check_new(self, name: str) -> None:
        if self.records.sealed:
            raise RegistryError(
                f"The model is sealed and has no {name!r}: nothing would train a new parameter. "
                f"{suggest(name, self.records.by_key)} If it is new, have build() reach it, or "
                "create it inside `with model.grow():`."
            )
        parts = name.split(".")
        if not all(parts):
            raise RegistryError(f"The name {name!r} is empty, or has an empty component.")
        owner = self.records.module
        for depth, part in enumerate(parts):
            if part in torch_private.child_dict(owner) and depth < len(parts) - 1:
                owner = owner.get_submodule(part)
            elif part in torch_private.child_dict(owner):
                raise RegistryError(f"{name!r} is already a scope. Try {name + '.weight'!r}.")
            elif part in torch_private.parameter_dict(owner) or part in torch_private.buffer_dict(
                owner
            ):
                taken = ".".join(parts[: depth + 1])
                raise RegistryError(f"Cannot create {name!r}: {taken!r} is already a parameter.")
            elif hasattr(owner, part):
                raise RegistryError(
                    f"Cannot create {name!r}: {part!r} is reserved, as an attribute of "
                    f"{'nn.Module' if hasattr(_BLANK, part) else type(owner).__name__}. "
                    "Choose another name."
                )
            else:
                owner = _BLANK

    def _create_scopes(self, name: str) -> tuple[nn.Module, str]:
        *path, leaf = name.split(".")
        owner = self.records.module
        for part in path:
            if part not in torch_private.child_dict(owner):
                owner.add_module(part, Scope())
            owner = owner.get_submodule(part)
        return owner, leaf

    def _enclosing_classes(self, name: str) -> frozenset[str]:
        owner = self.records.module
        classes = class_names(owner)
        for part in name.split(".")[:-1]:
            owner = owner.get_submodule(part)
            classes = class_names(owner, classes)
        return classes


_BLANK = Scope()


def _signature(module: nn.Module) -> tuple[type, list[tuple[str, torch.Size]]]:
    return type(unwrap(module)), [
        (place.key, place.tensor.shape) for place in tensor_places(module)
    ]


def find(root: nn.Module, name: str) -> Tensor | nn.Module | None:
    """Return the tensor or module now under this name. FSDP2 and ``functional_call`` swap them."""
    found: object = root
    for part in name.split("."):
        if not isinstance(found, nn.Module):
            return None
        if part in (children := torch_private.child_dict(found)):
            found = children[part]
        elif part in (parameters := torch_private.parameter_dict(found)):
            found = parameters[part]
        else:  # a buffer, a parametrized tensor, or something behind a wrapper
            found = getattr(found, part, None)
    return found if isinstance(found, (Tensor, nn.Module)) else None
