"""A launch group whose parameters are on a device, and whose state is on the host."""

import functools
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from paramreg.kernels.kernel import gradient_norm
from paramreg.kernels.launcher import Launcher, SparseGradient
from paramreg.kernels.stages import Stages
from paramreg.optim.launch_group import GroupKey, LaunchGroup, Member
from paramreg.optim.offload.gradients import GradientCopies
from paramreg.optim.offload.offloading import Offloading
from paramreg.optim.offload.streaming import StreamingLauncher
from paramreg.optim.offload.tables import TouchedRowsLauncher
from paramreg.registry.tensors import empty_on_host


class OffloadedGroup(LaunchGroup):
    """Reads all gradients on the host if some are there. If not, they travel with the weights."""

    def __init__(
        self,
        key: GroupKey,
        members: Sequence[Member],
        backend: str,
        seed: int,
        offloading: Offloading,
    ) -> None:
        super().__init__(key, members, "torch" if backend == "torch" else "numba", seed)
        self._offloading, self._staging = offloading, offloading.staging(self.params[0].device)
        self._has_plain_gradients = self._gradients_are_on_host = False

    def take_gradients(self, chosen: Sequence[int] | None = None) -> None:
        entries = self.entries if chosen is None else [self.entries[i] for i in chosen]
        pending = [e for e in entries if self._offloading.pending_gradient(e) is not None]
        self._gradients_are_on_host = bool(pending)
        if not pending:
            super().take_gradients(chosen)
            return
        with GradientCopies(self._staging) as copies:
            for entry in pending:  # a plain backward pass may have left more in `p.grad`
                self._offloading.move_gradient(entry, copies)
        super().take_gradients(chosen)
        self._copy_gradients_to_host()

    def _copy_gradients_to_host(self) -> None:
        """Give the launchers host gradients only. ``p.grad`` stays, as others may need it."""
        self._gradients_are_on_host = True
        self.launchers = list(map(self._with_host_gradients, self.launchers))

    def _gradients_of(self, index: int) -> tuple[Tensor | None, SparseGradient | None]:
        dense, rows = super()._gradients_of(index)
        if rows is not None:
            rows = SparseGradient._make(x.cpu() if isinstance(x, Tensor) else x for x in rows)
        pending = self._offloading.pending_gradient(self.entries[index])
        return dense if pending is None else pending, rows

    def drop_gradient(self, index: int) -> None:
        super().drop_gradient(index)
        self._offloading.drop_gradient(self.entries[index])

    def new_temporary(self, index: int, dtype: torch.dtype | None) -> Tensor:
        return torch.empty(self.operands[index].param.shape, dtype=dtype, device="cpu")

    def _launcher(self, grad_dtype: torch.dtype | None) -> Launcher:
        key = self.stages, grad_dtype, self._gradients_are_on_host
        if key not in self._known_launchers:
            make, dtype = self._launcher_type(grad_dtype), self.program.storage.compute_dtype
            if grad_dtype is None:
                self._known_launchers[key] = TouchedRowsLauncher(
                    self.stages, self.operands, dtype, make_launcher=make, scratch=self._scratch
                )
            else:
                self._known_launchers[key] = StreamingLauncher(
                    self.stages,
                    self.operands,
                    grad_dtype,
                    make_launcher=make,
                    staging=self._staging,
                    streams_gradients=not self._gradients_are_on_host,
                )
        return self._known_launchers[key]

    @functools.cached_property
    def _scratch(self) -> list[Tensor]:
        return [empty_on_host(each.param) for each in self.operands]

    def _norm_launchers(self) -> list[Launcher]:
        """Return launchers that read whole gradients on the host, exactly as a CPU run does.

        Gradients on the device are copied first, and the update then uses those copies.
        """
        if not self._gradients_are_on_host:
            self._copy_gradients_to_host()
        return [
            self._norm_launcher(each) if isinstance(each, StreamingLauncher) else each
            for each in self.launchers
        ]

    def _with_host_gradients(self, launcher: Launcher) -> Launcher:
        if not isinstance(launcher, StreamingLauncher):
            return launcher
        grads = list(launcher.grads)
        with GradientCopies(self._staging) as copies:
            for index, (entry, grad) in enumerate(zip(self.entries, launcher.grads, strict=True)):
                if grad is not None and self._offloading.pending_gradient(entry) is None:
                    grads[index] = self._offloading.host_gradient(entry).memory_for(grad)
                    copies.start(grad, grads[index], adds=False)
        launcher.release_gradients()
        launcher = self._launcher(launcher.grad_dtype)
        launcher.take_gradients(grads)
        return launcher

    def _norm_launcher(self, launcher: Launcher) -> Launcher:
        """The norm's kernel reads only gradients, so they stand in for the parameters too."""
        absent = torch.empty(0, device="cpu")
        operands = [
            attrs.evolve(each, param=absent if grad is None else grad, buffers={})
            for each, grad in zip(self.operands, launcher.grads, strict=True)
        ]
        stages = Stages((gradient_norm(self.program.storage.compute_dtype),), totals=1, buffers=1)
        made = self._launcher_type(launcher.grad_dtype)(stages, operands, launcher.grad_dtype)
        made.take_gradients(launcher.grads)
        return made
