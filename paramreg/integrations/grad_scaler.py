"""Working with ``torch.amp.GradScaler``."""

from typing import Any

from paramreg.errors import ConfigError, list_names


class GradScalerSupport:
    """A base class that learns when a ``GradScaler`` is about to step the optimizer."""

    @property
    def _step_supports_amp_scaling(self: Any) -> bool:
        """``GradScaler.step`` reads this first. False makes it unscale and skip by itself."""
        if waiting := [info.name for info in self._entries.infos if info.row_gradients]:
            raise ConfigError(
                f"GradScaler cannot see the sparse gradients of {list_names(waiting)}. "
                "Use loss_scale='dynamic' instead, or sparse=False."
            )
        if on_host := self._stepper.offloading.pending_names():
            raise ConfigError(
                f"GradScaler cannot see the gradients of {list_names(on_host)}, which "
                "optimizer.backward has moved to the host. Use loss_scale='dynamic' instead, or "
                "call scaler.scale(loss).backward()."
            )
        # The scaler skips a step by not calling the optimizer. If it does call, the real outcome
        # replaces this one.
        self._stepper.report_skipped()
        return False
