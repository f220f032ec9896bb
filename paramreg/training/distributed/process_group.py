"""Create the default process group from a launcher's variables, and destroy it at exit."""

import atexit
import datetime
import gc
import importlib
import sys
import time
import uuid

import attrs
import torch
import torch.distributed as dist

from paramreg import torch_private


@attrs.define(eq=False)
class DefaultGroup:
    """The default process group, where paramreg has created it. It lasts until the process exits.

    Attributes:
        store: A key-value store that all ranks share.
        device: This rank's device.
        runs: How many runs have used the group. A script may start another after one has failed.
        has_failed: Whether a run has raised here, so that the ranks may be out of step.
    """

    store: "dist.Store"
    device: torch.device
    runs: int = 0
    has_failed: bool = False

    @classmethod
    def create(cls, device: torch.device, timeout: datetime.timedelta) -> "DefaultGroup":
        """Initialize the default group. CPU tensors use gloo, whatever the device is."""
        # This module binds the current default group in its functions' default arguments. If DDP
        # or FSDP imported it later, it would keep the group alive after ``destroy``.
        importlib.import_module("torch.distributed.nn.functional")
        shared, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        name = attempt_name(dist.PrefixStore("paramreg", shared), rank, size, timeout)
        store = dist.PrefixStore(name, shared)
        backend = "gloo"
        if device.type != "cpu":
            backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        group = cls(store, device)
        # Waiting until exit lets a failing rank print its error before the others notice.
        atexit.register(group.destroy)
        return group

    def destroy(self) -> None:
        """Destroy all process groups before the interpreter shuts down.

        A gloo thread takes the GIL to free its last tensors, and aborts the process if Python is
        already shutting down. Those threads stop only when their group is garbage collected.
        """
        if not dist.is_initialized():
            return
        has_raised = self.has_failed or hasattr(sys, "last_value")  # set for an uncaught error
        if has_raised and self.device.type != "cpu":
            # Destroying an NCCL group is a collective, which the other ranks may never join.
            torch_private.abort_process_groups()
        else:
            dist.destroy_process_group()
        gc.collect()


def attempt_name(store: "dist.Store", rank: int, size: int, timeout: datetime.timedelta) -> str:
    """Return a name that the running ranks share, and that no earlier attempt at the job used.

    A launcher's store survives restarts of the job, and each machine counts restarts separately.
    So rank 0 picks a random name. Every other rank posts a new token, and rank 0 answers that
    token with the name until the rank confirms it.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"token/{rank}", token)
        name = store.get(f"answer/{token}").decode()
        store.set(f"confirmed/{name}/{rank}", "1")
        return name
    waiting, deadline = list(range(1, size)), time.monotonic() + timeout.total_seconds()
    while waiting := [
        other for other in waiting if not store.check([f"confirmed/{token}/{other}"])
    ]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Rank {waiting[0]} has not joined the job.")
        for other in waiting:
            if store.check([f"token/{other}"]):
                store.set(f"answer/{store.get(f'token/{other}').decode()}", token)
        time.sleep(0.01)
    return token
