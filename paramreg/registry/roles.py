"""Infers a parameter's tags from the module that holds it and from naming conventions.

Layers from other libraries have no common base classes, so they are recognised by name.
"""

import functools
import re

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from paramreg import torch_private

TABLES = (nn.Embedding, nn.EmbeddingBag)

_LAYER_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)

_NORM_CLASS = re.compile(r"(Norm|norm|Normalization|GRN)(?![a-z])")
_ONLY_A_NORM_CLASS = re.compile(r"(Layer|RMS|Group)Norm\w*$")
_CONVOLUTION_CLASS = re.compile(r"Conv(olution)?(\d[dD])?(Layer)?$")
_TABLE_CLASS = re.compile(r"Embeddings?$")
# Most of transformers' classes of experts say how they are stored, but only since its version 5.
_TRANSPOSED_EXPERTS = ("GptOssExperts", "Llama4TextExperts")

_BIAS_NAME = re.compile(r"(^|_)bias(es)?($|_)")
_GAIN_NAME = re.compile(r"^weight(_\w+)?_g$")
_TABLE_NAME = re.compile(r"(^|_)(emb|embed|embeddings?|tokens?)_?\d*$")
_POSITION_NAME = re.compile(r"(^|_)(pos|position|positional|rel)(_|$)")
_STATE_SPACE_NAME = re.compile(r"^(A_logs?|log_A\w*|A_imag|D)$")

_HEAD_NAME = re.compile(
    r"(^|(?<!conv)_)(heads?|classif(ier)?)$"
    r"|^(embed_out|head_dist|last_linear|lm_loss|pred_layer|qa_outputs|score|vocab_projector)$"
)
_HEAD_NAME_IF_LAST = ("decoder", "fc", "output", "output_layer", "output_projection", "proj_out")
_ROUTER_NAME = re.compile(r"(^|_)router(_|$)")
_GATE_NAME = re.compile(r"(^|_)(gate|gating)$")


def layer_roles(module: nn.Module, leaf: str, param: Tensor) -> tuple[str, ...]:
    """Return the tags of the parameter that ``module`` holds under the name ``leaf``."""
    if nn.parameter.is_lazy(param):
        return ()
    is_bias = bool(_BIAS_NAME.search(leaf))
    is_matrix = sum(size > 1 for size in param.shape) > 1
    if _is_a_norm(module, is_matrix):
        return ("norm", "bias") if is_bias or leaf == "beta" else ("norm",)
    if is_bias:
        return ("bias",)
    if _GAIN_NAME.search(leaf):
        return ()
    if _is_projection(module):
        return _weight_roles(module, param) if param.ndim > 1 else ()
    if _TABLE_NAME.search(leaf) and param.ndim:
        return ("embedding",)
    if param.ndim < 2 or _STATE_SPACE_NAME.search(leaf):
        return ()
    is_table = isinstance(module, TABLES) or _TABLE_CLASS.search(type(module).__name__)
    if is_table or _POSITION_NAME.search(leaf):
        return ("embedding",)
    return _weight_roles(module, param) if is_matrix or "weight" in leaf else ()


def _weight_roles(module: nn.Module, param: Tensor) -> tuple[str, ...]:
    if param.ndim != 3:
        return ("weight",)
    kind: type = type(module)
    if torch_private.is_convolution(module) or _is_named(kind, _CONVOLUTION_CLASS):
        return "weight", "kernel"
    if vars(module).get("is_transposed") is True or kind.__name__ in _TRANSPOSED_EXPERTS:
        return "weight", "transposed"
    return ("weight",)


def _is_a_norm(module: nn.Module, for_a_matrix: bool) -> bool:
    """Whether this is a norm layer. The matrix of a ``WeightNormLinear`` does not count as one."""
    if isinstance(module, _LAYER_NORMS) or torch_private.is_batch_or_instance_norm(module):
        return True
    if _is_projection(module) or isinstance(module, TABLES):
        return False
    kind: type = type(module)
    return _is_named(kind, _ONLY_A_NORM_CLASS if for_a_matrix else _NORM_CLASS)


@functools.lru_cache(maxsize=1024)
def _is_named(kind: type, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(base.__name__) for base in kind.__mro__)


def parametrized_roles(module: nn.Module, holder: nn.Module) -> dict[int, tuple[str, ...]]:
    """Return the tags of the original tensors behind a module's parametrizations, by ``id``."""
    roles: dict[int, tuple[str, ...]] = {}
    for leaf, steps in holder.named_children():
        if isinstance(steps, ParametrizationList):
            for name, original in steps.named_parameters(recurse=False):
                is_gain = name == "original0" and type(steps[0]).__name__ == "_WeightNorm"
                roles[id(original)] = () if is_gain else layer_roles(module, leaf, original)
    return roles


def part_roles(parent: nn.Module, path: str, name: str) -> tuple[str, ...]:
    """Return the tags for all parameters in the child ``name`` of the module at ``path``."""
    if _ROUTER_NAME.search(name):
        return ("router",)
    if _GATE_NAME.search(name) and any(
        "experts" in other for other in torch_private.child_dict(parent)
    ):
        return ("router",)
    is_head = _HEAD_NAME.search(name) or (name in _HEAD_NAME_IF_LAST and _is_last(parent, name))
    # Inside a numbered block, "head" means an attention head.
    return ("head",) if is_head and not any(map(str.isdigit, path.split("."))) else ()


def _is_projection(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or torch_private.is_convolution(module)


def _is_last(parent: nn.Module, name: str) -> bool:
    """Whether the child is a linear layer, and no later child has parameters."""
    children = list(torch_private.child_dict(parent).values())[
        list(torch_private.child_dict(parent)).index(name) :
    ]
    later = (param for child in children[1:] if child is not None for param in child.parameters())
    return isinstance(children[0], nn.Linear) and next(later, None) is None
