"""Changes to the gradient, the step or the result of any rule, fused into its kernels."""

from paramreg.rules.modifier import Modifier, snake_name

__all__ = ["Modifier"]

MODIFIERS: dict[str, type[Modifier]] = {
    snake_name(globals()[name]): globals()[name] for name in __all__ if name != "Modifier"
}
