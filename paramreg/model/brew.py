"""Layers as functions: each creates its parameters in the scope ``name``, and applies them.

Every layer that has parameters takes ``weight_init`` and, with a bias, ``bias_init``; also ``tags``
to add, an ``optimizer`` and a ``dtype``. Names and shapes are those of the ``torch.nn`` layers.
Products are computed in the weight's dtype, and norms return the dtype that they were given.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypedDict, Unpack

import torch
from torch import Tensor
from torch.nn import functional as F

from paramreg.errors import ConfigError
from paramreg.model.helper import ModelHelper
from paramreg.model.padding import padding_row, without_padding, zeroing
from paramreg.model.scopes import Entered
from paramreg.model.sparse_lookup import lookup_bags, lookup_rows
from paramreg.registry import ParamInfo, caffe2
from paramreg.registry.init import Constant, Initializer, Normal, Uniform
from paramreg.rules import Rule

__all__ = [
    "batch_norm",
    "block",
    "causal_attention",
    "conv",
    "dropout",
    "embedding",
    "embedding_bag",
    "fc",
    "layer_norm",
    "lstm_cell",
]

_ZEROS, _ONES, _STANDARD_NORMAL = Constant(0.0), Constant(1.0), Normal()


class Options(TypedDict, total=False):
    """What every layer passes on to the parameters that it creates."""

    weight_init: Initializer | None
    bias_init: Initializer | None
    tags: str | Iterable[str]
    optimizer: Rule | None
    dtype: torch.dtype | None


_OPTIONS = tuple(Options.__annotations__)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"brew has no {name!r}. {caffe2.layer_advice(name, __all__)}")


def _check_options(layer: Callable[..., Any], name: str, options: Options) -> None:
    for option in options:
        if option not in _OPTIONS:
            keywords = [*(layer.__kwdefaults__ or ()), *_OPTIONS]
            advice = caffe2.keyword_advice(option, keywords)
            raise ConfigError(f"The layer {name!r} takes no {option!r}. {advice}")


def _param(
    model: ModelHelper,
    layer: str,
    leaf: str,
    shape: Sequence[int],
    roles: tuple[str, ...],
    options: Options,
    default: Initializer | None = None,
) -> Tensor:
    chosen = options.get("bias_init") if "bias" in roles else options.get("weight_init")
    tags, optimizer, dtype = options.get("tags", ()), options.get("optimizer"), options.get("dtype")
    return model._param(layer, leaf, shape, chosen or default, roles, tags, optimizer, dtype)


def _like(x: Tensor, weight: Tensor) -> Tensor:
    """Cast ``x`` to the weight's dtype, unless autocast will cast both."""
    if x.dtype == weight.dtype:
        return x
    device = x.device.type
    autocasts = device != "meta" and torch.is_autocast_enabled(device) and x.is_floating_point()
    return x if autocasts and torch.float64 not in (x.dtype, weight.dtype) else x.to(weight.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(_like(x, weight), weight, None if bias is None else _like(bias, weight))


def fc(
    model: ModelHelper,
    x: Tensor,
    name: str,
    dim_out: int,
    *,
    bias: bool = True,
    **options: Unpack[Options],
) -> Tensor:
    """A linear layer over the last dimension, like ``nn.Linear``. The ``bias`` starts at zero."""
    _check_options(fc, name, options)
    weight = _param(model, name, "weight", (dim_out, x.shape[-1]), ("weight",), options)
    shift = _param(model, name, "bias", (dim_out,), ("bias",), options) if bias else None
    return _linear(x, weight, shift)


def conv(
    model: ModelHelper,
    x: Tensor,
    name: str,
    channels_out: int,
    kernel: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    bias: bool = True,
    **options: Unpack[Options],
) -> Tensor:
    """Convolve ``[batch, channels, ...]`` over its one, two or three further dimensions."""
    _check_options(conv, name, options)
    rank = x.ndim - 2
    sizes = (kernel,) * rank if isinstance(kernel, int) else tuple(kernel)
    if not 1 <= rank <= 3 or len(sizes) != rank or x.shape[1] % groups or channels_out % groups:
        raise ConfigError(
            f"conv {name!r} needs an input of [batch, channels] and 1 to 3 more dimensions, a "
            f"kernel size for each, and channels that {groups} groups divide. Got shape "
            f"{tuple(x.shape)}, kernel {kernel} and {channels_out} output channels."
        )
    shape = (channels_out, x.shape[1] // groups, *sizes)
    roles = ("weight", "kernel") if rank == 1 else ("weight",)
    weight = _param(model, name, "weight", shape, roles, options)
    shift = None
    if bias:
        shift = _like(_param(model, name, "bias", (channels_out,), ("bias",), options), weight)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    return convolve(_like(x, weight), weight, shift, stride, padding, dilation, groups)


def _sparse_record(model: ModelHelper, table: Tensor) -> ParamInfo | None:
    """Mark the table's record as sparse and return it. Return None under ``functional_call``."""
    info = model._store.records.by_tensor.get(id(table))
    if info is None or info.param is not table:
        return None
    info.sparse = True
    return info


def _table(
    model: ModelHelper, name: str, shape: tuple[int, int], padding: int | None, options: Options
) -> Tensor:
    if padding is not None and not torch.compiler.is_compiling():
        initializer = options.get("weight_init") or _STANDARD_NORMAL
        options["weight_init"] = zeroing(padding, name, initializer)
    return _param(model, name, "weight", shape, ("embedding",), options, _STANDARD_NORMAL)


def embedding(
    model: ModelHelper,
    indices: Tensor,
    name: str,
    rows: int,
    dim: int,
    *,
    sparse: bool = False,
    padding_idx: int | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Look up rows of ``weight``. With ``sparse``, a step touches only the rows that were used.

    The row ``padding_idx`` starts as zeros and gets no gradient.
    """
    _check_options(embedding, name, options)
    padding = padding_row(name, padding_idx, rows)
    table = _table(model, name, (rows, dim), padding, options)
    info = _sparse_record(model, table) if sparse else None
    if info is None:
        return F.embedding(indices, table, padding)
    if padding is None or indices.is_meta:
        return lookup_rows(info, indices)
    with torch.no_grad():
        filler = lookup_rows(info, indices.new_full((1,), padding))[0]
    is_real = indices != padding
    padded = filler.expand(*indices.shape, dim)
    return padded.masked_scatter(is_real[..., None], lookup_rows(info, indices[is_real]))


def embedding_bag(
    model: ModelHelper,
    indices: Tensor,
    offsets: Tensor | None,
    name: str,
    rows: int,
    dim: int,
    *,
    mode: str = "sum",
    per_sample_weights: Tensor | None = None,
    sparse: bool = True,
    padding_idx: int | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """The ``"sum"`` or ``"mean"`` of the rows of ``weight`` in each bag; an empty bag gives zeros.

    ``offsets`` holds where each bag starts, or is None for two-dimensional ``indices``. A weighted
    mean is the weighted sum divided by the size of the bag. ``padding_idx`` is left out of bags.
    """
    _check_options(embedding_bag, name, options)
    if mode not in ("sum", "mean"):
        raise ConfigError(f"embedding_bag {name!r}: mode must be 'sum' or 'mean', got {mode!r}.")
    padding = padding_row(name, padding_idx, rows)
    table = _table(model, name, (rows, dim), padding, options)
    if padding is not None and not indices.is_meta:
        indices, offsets, per_sample_weights = without_padding(
            name, padding, indices, offsets, per_sample_weights
        )
    info = _sparse_record(model, table) if sparse else None
    if info is not None:
        return lookup_bags(info, indices, offsets, mode, per_sample_weights)
    if per_sample_weights is None:
        return F.embedding_bag(indices, table, offsets, mode=mode)
    weights = per_sample_weights.to(table.dtype)
    sums = F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)
    if mode == "sum":
        return sums
    if offsets is None:
        return sums / indices.shape[1]
    sizes = torch.diff(offsets, append=offsets.new_full((1,), indices.shape[0]))
    return sums / sizes.clamp(min=1)[:, None]


def _scale_and_shift(
    model: ModelHelper, name: str, size: int, bias: bool, options: Options
) -> tuple[Tensor, Tensor | None]:
    scale = _param(model, name, "weight", (size,), ("norm",), options, _ONES)
    return scale, _param(model, name, "bias", (size,), ("norm", "bias"), options) if bias else None


def _as(dtype: torch.dtype, *tensors: Tensor | None) -> list[Tensor]:
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in tensors]  # type: ignore[misc]


def layer_norm(
    model: ModelHelper,
    x: Tensor,
    name: str,
    *,
    bias: bool = True,
    eps: float = 1e-5,
    **options: Unpack[Options],
) -> Tensor:
    """Normalise the last dimension, then scale by ``weight`` and shift by ``bias``."""
    _check_options(layer_norm, name, options)
    scale, shift = _scale_and_shift(model, name, x.shape[-1], bias, options)
    if x.dtype == scale.dtype == (scale if shift is None else shift).dtype:
        return F.layer_norm(x, scale.shape, scale, shift, eps)
    wide, scale, shift = _as(torch.promote_types(x.dtype, scale.dtype), x, scale, shift)
    return _as(x.dtype, F.layer_norm(wide, scale.shape, scale, shift, eps))[0]


def batch_norm(
    model: ModelHelper,
    x: Tensor,
    name: str,
    *,
    bias: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **options: Unpack[Options],
) -> Tensor:
    """Normalise each channel of ``[batch, channels, ...]``.

    ``running_mean`` and ``running_var`` are computed values in at least float32, averaged over
    ranks. They are updated in training mode and used in evaluation mode.
    """
    _check_options(batch_norm, name, options)
    channels = x.shape[1]
    scale, shift = _scale_and_shift(model, name, channels, bias, options)
    dtype = torch.promote_types(scale.dtype, torch.float32)
    statistics: Options = {"tags": ("computed", "averaged"), "dtype": dtype}
    mean = _param(model, name, "running_mean", (channels,), (), statistics, _ZEROS)
    variance = _param(model, name, "running_var", (channels,), (), statistics, _ONES)
    if model._threads.cursor.frame.backward_pass != -1:
        momentum = 0.0  # recomputing: the forward pass has already counted this batch
    wide, scale, shift = _as(mean.dtype, x, scale, shift)
    normed = F.batch_norm(wide, mean, variance, scale, shift, model.training, momentum, eps)
    return _as(x.dtype, normed)[0]


def block(
    model: ModelHelper, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call ``function`` in the scope ``name``, which ``train.recompute`` can then name."""
    cursor = model._threads.cursor
    with Entered(cursor, cursor.frame.within(name, False)):
        if cursor.frame.scope in model._store.recomputed and torch.is_grad_enabled():
            return model.checkpoint(function, *args, **kwargs)
        return function(*args, **kwargs)


def dropout(model: ModelHelper, x: Tensor, p: float = 0.5) -> Tensor:
    """Zero each element with probability ``p`` while the model is in training mode."""
    return F.dropout(x, p, model.training) if p else x


def causal_attention(
    model: ModelHelper,
    x: Tensor,
    name: str,
    heads: int,
    *,
    bias: bool = True,
    dropout: float = 0.0,
    scale: float | None = None,
    out_init: Initializer | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Self-attention over ``[..., time, width]`` in which no position sees a later one.

    It creates the ``fc`` layers ``qkv`` and ``out``; ``out_init`` is for the second one's weight.
    ``scale`` multiplies the attention logits, and defaults to ``1 / sqrt(head size)``.
    """
    _check_options(causal_attention, name, options)
    width = x.shape[-1]
    if x.ndim < 2 or heads < 1 or width % heads:
        raise ConfigError(
            f"causal_attention {name!r} needs [..., time, width] with a width that {heads} heads "
            f"divide, got shape {tuple(x.shape)}."
        )
    with model.scope(name):
        parts = fc(model, x, "qkv", 3 * width, bias=bias, **options).split(width, -1)
        query, key, value = [part.unflatten(-1, (heads, -1)).transpose(-2, -3) for part in parts]
        dropout = dropout if model.training else 0.0
        mixed = F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale
        )
        if out_init is not None:
            options["weight_init"] = out_init
        return fc(model, mixed.transpose(-2, -3).flatten(-2), "out", width, bias=bias, **options)


def lstm_cell(
    model: ModelHelper,
    x: Tensor,
    state: tuple[Tensor, Tensor] | None,
    name: str,
    hidden: int,
    *,
    bias: bool = True,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]:
    """One time step from ``state``, which is None at the start, to the next ``(output, cell)``.

    Steps that use one name share ``weight_ih``, ``weight_hh`` and ``bias``, in torch's gate order.
    """
    _check_options(lstm_cell, name, options)
    bound = 1 / math.sqrt(max(hidden, 1))
    uniform, gates = Uniform(-bound, bound), 4 * hidden
    from_input = _param(
        model, name, "weight_ih", (gates, x.shape[-1]), ("weight",), options, uniform
    )
    from_output = _param(model, name, "weight_hh", (gates, hidden), ("weight",), options, uniform)
    shift = _param(model, name, "bias", (gates,), ("bias",), options) if bias else None
    total = _linear(x, from_input, shift)
    output, cell = state or (total.new_zeros(*x.shape[:-1], hidden),) * 2
    input_gate, forget_gate, candidate, output_gate = (
        total + _linear(output, from_output, None)
    ).chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell
