"""Walking a module tree, and reading each tensor's role from the module that holds it."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from paramreg.registry.names import join

_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_TORCH_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_PROJECTIONS = (nn.Linear, nn.modules.conv._ConvNd)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_NORM_CLASS = re.compile(r"(Norm|norm|Normalization)(?![a-z])")
_BIAS_NAME = re.compile(r"(^|_)bias($|_)")
_TABLE_NAME = re.compile(r"(^|_)(emb|embed|embeddings?|tokens?)$")


class Scope(nn.Module):
    """Holds declared parameters. Their tags are the declared ones: none is inferred."""


class TensorPlace(NamedTuple):
    """One place in a module tree that holds a tensor."""

    key: str
    tensor: Tensor
    computed: bool
    classes: frozenset[str]
    roles: tuple[str, ...] = ()
    sparse: bool = False


def unwrap(module: nn.Module) -> nn.Module:
    """See through DDP, ``torch.compile`` and checkpoint wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    for child in _WRAPPED_CHILDREN:
        if child in module._modules:
            return unwrap(module.get_submodule(child))
    return module


def class_names(module: nn.Module, around: frozenset[str] = frozenset()) -> frozenset[str]:
    """The names of a module's class and its bases, added to those of the modules around it."""
    return _class_names(type(module).__mro__, around)


@functools.lru_cache(maxsize=1024)
def _class_names(classes: tuple[type, ...], around: frozenset[str]) -> frozenset[str]:
    return around.union(kind.__name__ for kind in classes)


def tensor_places(
    module: nn.Module, path: str = "", around: frozenset[str] = frozenset()
) -> Iterator[TensorPlace]:
    """Every parameter and persistent buffer, under each of its keys, in ``state_dict`` order."""
    module = unwrap(module)
    classes = class_names(module, around)
    sparse = isinstance(module, _TABLES) and module.sparse
    for leaf, param in module._parameters.items():
        if param is not None:
            yield TensorPlace(
                join(path, leaf), param, False, classes, _roles(module, leaf, param), sparse
            )
    transient = getattr(module, "_non_persistent_buffers_set", ())
    for leaf, buffer in module._buffers.items():
        if buffer is not None and leaf not in transient:
            yield TensorPlace(join(path, leaf), buffer, True, classes)
    for name, child in module._modules.items():
        if child is None:
            continue
        inner = tensor_places(child, join(path, name), classes)
        if name == "parametrizations":
            inner = _with_roles_of(module, child, inner)
        yield from inner


def _with_roles_of(
    module: nn.Module, holder: nn.Module, inner: Iterator[TensorPlace]
) -> Iterator[TensorPlace]:
    """A parametrized tensor is stored two levels down, but keeps the role it had."""
    roles = {
        id(original): _roles(module, leaf, original)
        for leaf, steps in holder.named_children()
        if isinstance(steps, ParametrizationList)
        for original in steps.parameters(recurse=False)
    }
    return (place._replace(roles=roles.get(id(place.tensor), place.roles)) for place in inner)


def _roles(module: nn.Module, leaf: str, param: Tensor) -> tuple[str, ...]:
    if isinstance(module, Scope):
        return ()
    is_bias = bool(_BIAS_NAME.search(leaf))
    if nn.parameter.is_lazy(param):
        return ()
    is_matrix = sum(size > 1 for size in param.shape) > 1
    # Other libraries' norms share no base class, only a habit of naming.
    if isinstance(module, _TORCH_NORMS) or (_named_like_a_norm(module) and not is_matrix):
        return ("norm", "bias") if is_bias or leaf == "beta" else ("norm",)
    if is_bias:
        return ("bias",)
    if param.ndim < 2:
        return ()
    if isinstance(module, _PROJECTIONS):
        return ("weight",) if leaf != "weight_g" else ()
    named_like_a_table = type(module).__name__.endswith(("Embedding", "Embeddings"))
    if isinstance(module, _TABLES) or named_like_a_table or _TABLE_NAME.search(leaf):
        return ("embedding",)
    return ("weight",) if is_matrix or "weight" in leaf else ()


def _named_like_a_norm(module: nn.Module) -> bool:
    is_other_layer = isinstance(module, _PROJECTIONS + _TABLES)
    return not is_other_layer and any(map(_NORM_CLASS.search, class_names(module)))
