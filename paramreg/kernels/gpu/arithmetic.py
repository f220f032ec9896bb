"""The Triton expression for each element-wise operation, and for dtype conversions."""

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
    "neg": "{} * -1.0",  # Triton computes -x as 0 - x, which never gives -0.0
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
    "to_float": "{}.to({compute_dtype})",
    "to_int": "{}.to(tl.int32)",
}
# In float32, `/` and `tl.sqrt` compile to approximations, so we ask for correct rounding.
_FLOAT32_OPERATIONS = _OPERATIONS | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}


def type_name(dtype: torch.dtype) -> str:
    """Return Triton's name for a dtype. bfloat16 is loaded and stored as uint16."""
    return "tl.uint16" if dtype == torch.bfloat16 else str(dtype).replace("torch.", "tl.")


def operation(op: str, compute_dtype: torch.dtype, *arguments: str) -> str:
    templates = _FLOAT32_OPERATIONS if compute_dtype == torch.float32 else _OPERATIONS
    return templates[op].format(*arguments, compute_dtype=type_name(compute_dtype))


def is_comparison(node: Expr) -> bool:
    return node.op in _COMPARISONS


def as_condition(comparison: str) -> str:
    """Wrap a comparison of scalars, which the interpreter would otherwise broadcast as a number."""
    return f"tl.where({comparison}, True, False)"


def constant(value: float, compute_dtype: torch.dtype) -> str:
    """Return an exact float constant. Triton rounds a bare literal to float32, and -0.0 to 0.0."""
    if value == 0 and math.copysign(1, value) < 0:
        return operation("neg", compute_dtype, constant(0.0, compute_dtype))
    return f"tl.full((), float('{value!r}'), {type_name(compute_dtype)})"


def widened(stored: str, dtype: torch.dtype, compute_dtype: torch.dtype) -> str:
    """Convert a loaded value of this dtype to int32 or to the compute dtype."""
    if dtype == torch.bfloat16:
        stored, dtype = f"widen_bfloat16({stored})", torch.float32
    wide = compute_dtype if dtype.is_floating_point else torch.int32
    return stored if dtype == wide else f"{stored}.to({type_name(wide)})"


def narrowed(value: str, dtype: torch.dtype) -> str:
    """Convert an int32 or a float to this dtype, to store it."""
    if dtype == torch.bfloat16:
        return f"narrow_bfloat16({value})"
    return value if dtype.itemsize >= 4 else f"{value}.to({type_name(dtype)})"
