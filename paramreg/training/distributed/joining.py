"""Start the default process group from a launcher's variables, and end it at exit."""

import atexit
import datetime
import gc
import importlib
import sys
import time
import uuid

import torch
import torch.distributed as dist

failed = False  # whether a run has raised, so that the other ranks may not follow this one


def start_process_group(device: torch.device, timeout: datetime.timedelta) -> "dist.Store":
    """Start the group, and return its store. Tensors on the CPU always travel by gloo."""
    # This module keeps the default group of the moment in its functions' default arguments.
    # Imported later, as DDP and FSDP do, it would keep the group alive after ``_leave``.
    importlib.import_module("torch.distributed.nn.functional")
    shared, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    name = attempt_name(dist.PrefixStore("paramreg", shared), rank, size, timeout)
    store = dist.PrefixStore(name, shared)
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    # Leaving only at exit lets a failing rank print its error before the others notice.
    atexit.register(_leave, device)
    return store


def attempt_name(store: "dist.Store", rank: int, size: int, timeout: datetime.timedelta) -> str:
    """Return a name that the ranks now running share, and that no earlier attempt had.

    A launcher's store outlives its restarts of the job, and each machine counts those for itself.
    So rank 0 makes up a name, and answers each rank's fresh token until that rank confirms.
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


def _leave(device: torch.device) -> None:
    """End the process groups while the interpreter is still up.

    A gloo thread takes the GIL to let go of its last tensors, and aborts the process if Python is
    shutting down by then. The threads are joined only when the last reference to their group goes.
    """
    if not dist.is_initialized():
        return
    has_raised = failed or hasattr(sys, "last_value")  # Python sets that for an uncaught error
    if has_raised and device.type != "cpu":
        dist.distributed_c10d._abort_process_group()  # to destroy an NCCL group is a collective
    else:
        dist.destroy_process_group()
    gc.collect()
