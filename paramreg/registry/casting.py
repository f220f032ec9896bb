"""Changes the dtype of parameters in place, keeping their full precision in masters."""

from collections.abc import Mapping

import torch

from paramreg import torch_private
from paramreg.errors import ConfigError, RegistryError, list_names
from paramreg.kernels.layout import master_format
from paramreg.registry.info import ParamInfo
from paramreg.registry.tensors import HALF_DTYPES, is_sharded, set_grad_dtype
from paramreg.rules import Rule

_DTYPES = (*HALF_DTYPES, torch.float32)


def cast_records(
    records: list[ParamInfo],
    by_key: Mapping[str, ParamInfo],
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    master: str | Mapping[ParamInfo, str],
) -> None:
    """Cast the floating-point parameters among ``records``, each with its own master format."""
    if dtype not in _DTYPES:
        raise ConfigError(f"cast: dtype must be one of {_DTYPES}, got {dtype!r}.")
    if grad_dtype not in (dtype, torch.float32):
        raise ConfigError(f"cast: grad_dtype must be {dtype} or torch.float32, got {grad_dtype!r}.")
    formats = dict.fromkeys(records, master) if isinstance(master, str) else master
    for name in {formats.get(info, "float32") for info in records} if dtype in HALF_DTYPES else ():
        master_format(Rule(master=name), dtype)  # type: ignore[arg-type]
    records = [info for info in records if not info.computed and info.param.is_floating_point()]
    sharded = [info.name for info in records if is_sharded(info.param)]
    if sharded:
        raise RegistryError(f"{list_names(sharded)} are sharded. Cast before fully_shard.")
    for info in records:
        info.value.cast(dtype, formats.get(info, "float32"))
        set_grad_dtype(info.param, grad_dtype)
        for statistic in _statistics(info, by_key):
            statistic.param.data = statistic.param.data.to(dtype)
    if dtype in HALF_DTYPES and records:
        for info in by_key.values():
            if info.trainable and not is_sharded(info.param):
                _keep_float32_gradients(info.param, grad_dtype == torch.float32)


def _keep_float32_gradients(param: torch.Tensor, wanted: bool) -> None:
    """Add or remove a hook that keeps the gradient in float32.

    ``model.bfloat16()`` casts gradients too. The hook undoes that in the next backward pass.
    """
    hooks = torch_private.post_accumulate_grad_hooks(param)
    for key in [key for key, hook in hooks.items() if hook is _widen]:
        del hooks[key]
    if wanted and (param.dtype not in HALF_DTYPES or param.grad_dtype == torch.float32):
        param.register_post_accumulate_grad_hook(_widen)


def _widen(param: torch.Tensor) -> None:
    if param.grad is not None and param.grad.dtype in HALF_DTYPES:
        set_grad_dtype(param, torch.float32)


def _statistics(info: ParamInfo, by_key: Mapping[str, ParamInfo]) -> list[ParamInfo]:
    """Return the running statistics of the norm layer whose weight this is.

    torch's kernels require the statistics to have the dtype of the weight.
    """
    keys = [
        key.removesuffix("weight") + statistic
        for key, classes in info.keys.items()
        if "_NormBase" in classes and key.endswith("weight")
        for statistic in ("running_mean", "running_var")
    ]
    return [by_key[key] for key in keys if key in by_key]
