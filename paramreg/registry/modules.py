"""Walks a module tree to find its parameters and buffers."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from paramreg import torch_private
from paramreg.registry.names import join
from paramreg.registry.roles import TABLES, layer_roles, parametrized_roles, part_roles

_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class Scope(nn.Module):
    """A module that holds declared parameters. No tags are inferred for them."""


class TensorPlace(NamedTuple):
    """A parameter or buffer under one of its ``state_dict`` keys."""

    key: str
    tensor: Tensor
    computed: bool
    classes: frozenset[str]
    roles: tuple[str, ...] = ()
    sparse: bool = False


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any DDP, ``torch.compile`` and checkpoint wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    for child in _WRAPPED_CHILDREN:
        if child in torch_private.child_dict(module):
            return unwrap(module.get_submodule(child))
    return module


def class_names(module: nn.Module, around: frozenset[str] = frozenset()) -> frozenset[str]:
    """Return the names of the module's class and its bases, together with ``around``."""
    return _class_names(type(module).__mro__, around)


@functools.lru_cache(maxsize=1024)
def _class_names(classes: tuple[type, ...], around: frozenset[str]) -> frozenset[str]:
    return around.union(kind.__name__ for kind in classes)


def tensor_places(
    module: nn.Module,
    path: str = "",
    around: frozenset[str] = frozenset(),
    inherited: tuple[str, ...] = (),
) -> Iterator[TensorPlace]:
    """Yield every parameter and persistent buffer under each key, in ``state_dict`` order.

    ``inherited`` holds the tags, such as "head", that an enclosing module gives to all its
    parameters.
    """
    module = unwrap(module)
    classes, infers = class_names(module, around), not isinstance(module, Scope)
    sparse = isinstance(module, TABLES) and module.sparse
    for leaf, param in torch_private.parameter_dict(module).items():
        if param is not None:
            roles = (*layer_roles(module, leaf, param), *inherited) if infers else ()
            yield TensorPlace(join(path, leaf), param, False, classes, roles, sparse)
    transient = torch_private.non_persistent_buffers(module)
    for leaf, buffer in torch_private.buffer_dict(module).items():
        if buffer is not None and leaf not in transient:
            yield TensorPlace(join(path, leaf), buffer, True, classes)
    for name, child in torch_private.child_dict(module).items():
        if child is None:
            continue
        roles = (*inherited, *part_roles(module, path, name))
        inner = tensor_places(child, join(path, name), classes, roles)
        if name == "parametrizations":
            own = parametrized_roles(module, child) if infers else {}
            inner = (
                p._replace(roles=own[id(p.tensor)] + roles) if id(p.tensor) in own else p
                for p in inner
            )
        yield from inner
