"""The Triton expression for each element-wise operation, and for changes of dtype."""

import math

import torch

from paramreg.rules.expression import Expr

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|"}
_COMPARISONS = {"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"}
_OPERATIONS = {
    **{kind + op: f"{{}} {sign} {{}}" for op, sign in _SYMBOLS.items() for kind in ("", "int_")},
    **{op: f"libdevice.{op}({{}})" for op in ("exp", "log", "log1p", "tanh")},
    **_COMPARISONS,
    "atan2": "libdevice.atan2({}, {})",
    "div": "{} / {}",
    "neg": "{} * -1.0",  # Triton's own minus is 0 - x, which never gives -0.0
    "not": "~{}",
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt({})",
    "where": "tl.where({}, {}, {})",
    "int_xor": "{} ^ {}",
    "int_shl": "{} << {}",
    "int_shr": "({}.to(tl.uint32) >> {}.to(tl.uint32)).to(tl.int32)",
    "int_min": "tl.minimum({}, {})",
    "int_max": "tl.maximum({}, {})",
    "bits": "{}.to(tl.int32, bitcast=True)",
    "from_bits": "{}.to(tl.float32, bitcast=True)",
    "to_float": "{}.to({real})",
    "to_int": "{}.to(tl.int32)",
}
# In float32, the plain forms of these are the hardware's approximations.
_FLOAT32_OPERATIONS = _OPERATIONS | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}


def type_name(dtype: torch.dtype) -> str:
    """Triton's type for memory of this dtype. bfloat16 is handled as its bits."""
    return "tl.uint16" if dtype == torch.bfloat16 else str(dtype).replace("torch.", "tl.")


def operation(op: str, real: torch.dtype, *arguments: str) -> str:
    templates = _FLOAT32_OPERATIONS if real == torch.float32 else _OPERATIONS
    return templates[op].format(*arguments, real=type_name(real))


def is_comparison(node: Expr) -> bool:
    return node.op in _COMPARISONS


def as_condition(comparison: str) -> str:
    """A comparison of scalars. The interpreter takes a bare one for a number, beside a tile."""
    return f"tl.where({comparison}, True, False)"


def constant(value: float, real: torch.dtype) -> str:
    """A real of exactly this value. Triton rounds a bare literal to float32, and -0.0 to 0.0."""
    if value == 0 and math.copysign(1, value) < 0:
        return operation("neg", real, constant(0.0, real))
    return f"tl.full((), float('{value!r}'), {type_name(real)})"


def widened(stored: str, dtype: torch.dtype, real: torch.dtype) -> str:
    """A value from memory of this dtype, as a word or a real."""
    if dtype == torch.bfloat16:
        stored, dtype = f"widen_bfloat16({stored})", torch.float32
    wide = real if dtype.is_floating_point else torch.int32
    return stored if dtype == wide else f"{stored}.to({type_name(wide)})"


def narrowed(value: str, dtype: torch.dtype) -> str:
    """A word or a real, as memory of this dtype holds it."""
    if dtype == torch.bfloat16:
        return f"narrow_bfloat16({value})"
    return value if dtype.itemsize >= 4 else f"{value}.to({type_name(dtype)})"
