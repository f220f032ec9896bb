"""What one optimizer keeps for all its offloaded parameters: buffers, streams and gradients."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paramreg.optim import sharding
from paramreg.optim.entries import OptimizerEntries, OptimizerEntry
from paramreg.optim.offload.gradients import GradientCopies, HostGradient
from paramreg.optim.offload.memory import require_host_memory
from paramreg.optim.offload.staging import Staging
from paramreg.registry.tensors import local
from paramreg.shards import is_sharded


class Offloading:
    """Allocates nothing until an offloaded parameter needs it."""

    def __init__(self, entries: OptimizerEntries) -> None:
        self._entries = entries
        self._stagings: dict[torch.device, Staging] = {}
        self._gradients: dict[OptimizerEntry, HostGradient] = {}

    def _trained(self) -> list[OptimizerEntry]:
        return [entry for entry in self._entries.offloaded() if entry.info.trainable]

    def covers_all(self) -> bool:
        """Whether every trained parameter is offloaded."""
        return all(entry.is_offloaded for entry in self._entries if entry.info.trainable)

    def staging(self, device: torch.device) -> Staging:
        if device not in self._stagings:
            params = (local(entry.info.param) for entry in self._trained())
            weight_bytes = sum(param.nbytes for param in params if param.device == device)
            self._stagings[device] = Staging(device, weight_bytes)
        return self._stagings[device]

    def pending_gradient(self, entry: OptimizerEntry) -> Tensor | None:
        """Return the gradient that has been accumulated on the host since the last step."""
        gradient = self._gradients.get(entry)
        return gradient.values if gradient is not None and gradient.is_pending else None

    def pending_names(self) -> list[str]:
        """Return the names of the parameters that have a pending gradient on the host."""
        return [entry.info.name for entry, each in self._gradients.items() if each.is_pending]

    def host_gradient(self, entry: OptimizerEntry) -> HostGradient:
        if not self._gradients:
            self._require_memory_for_gradients()
        if entry not in self._gradients:
            self._gradients[entry] = HostGradient()
        return self._gradients[entry]

    def _require_memory_for_gradients(self) -> None:
        trained = self._trained()
        state = (v for entry in trained for v in entry.state.values() if isinstance(v, Tensor))
        params = (entry.info.param for entry in trained)  # a sparse table's scratch is as large
        needed = sum(local(tensor).nbytes for tensor in state)
        needed += sum(local(p).numel() * (p.grad_dtype or p.dtype).itemsize for p in params)
        require_host_memory(needed, "state, masters and gradients")

    def move_gradient(self, entry: OptimizerEntry, copies: GradientCopies) -> None:
        """Start to add a dense ``p.grad`` to the gradient on the host, and free it."""
        param = entry.info.param
        if param.grad is not None and param.grad.layout is torch.strided:
            host, grad = self.host_gradient(entry), sharding.local_gradient(param, param.grad)
            copies.start(grad, host.memory_for(grad), adds=host.is_pending)
            host.is_pending, param.grad = True, None

    def moving_gradients(self) -> contextlib.AbstractContextManager[None]:
        """Within this block, a gradient leaves the device as soon as autograd has completed it."""
        entries = list(filter(_may_leave_device, self._trained()))
        return self._moving_gradients_of(entries) if entries else contextlib.nullcontext()

    @contextlib.contextmanager
    def _moving_gradients_of(self, entries: list[OptimizerEntry]) -> Iterator[None]:
        lock = threading.Lock()  # autograd runs the hooks on a thread for each device

        @torch.no_grad()
        def move(entry: OptimizerEntry, param: Tensor) -> None:
            with lock:
                self.move_gradient(entry, copies[param.device])

        with contextlib.ExitStack() as stack:
            copies = {
                device: stack.enter_context(GradientCopies(self.staging(device)))
                for device in {entry.info.param.device for entry in entries}
            }
            for entry in entries:
                self.host_gradient(entry)  # if the host is too small, raise before the pass begins
                hook = functools.partial(move, entry)
                stack.enter_context(entry.info.param.register_post_accumulate_grad_hook(hook))
            yield

    def drop_gradients(self) -> None:
        for gradient in self._gradients.values():
            gradient.is_pending = False

    def drop_gradient(self, entry: OptimizerEntry) -> None:
        if entry in self._gradients:
            self._gradients[entry].is_pending = False

    def follow_entries(self) -> None:
        """Free what is no longer offloaded. A pending gradient goes back to ``p.grad``."""
        if self._gradients or self._stagings:
            trained = self._trained()
            for entry in self._gradients.keys() - trained:
                self._gradients.pop(entry).return_to(entry.info.param)
            for device in self._stagings.keys() - {entry.info.param.device for entry in trained}:
                del self._stagings[device]


def _may_leave_device(entry: OptimizerEntry) -> bool:
    """A gradient stays in ``p.grad`` if an all-reduce or another optimizer may still need it.

    FSDP2 calls a parameter's hooks after it has reduced the gradient over the parameter's mesh.
    """
    param: Any = entry.info.param
    world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    is_reduced = world_size == (param.device_mesh.size() if is_sharded(param) else 1)
    return is_reduced and sum(a.owner.is_alive for a in entry.info.declaration.assignments) == 1
