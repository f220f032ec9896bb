"""Start ranks by forking, which spares each of them the imports."""

import atexit
import gc
import importlib
import os
import signal
import socket
import tempfile
import traceback
from pathlib import Path

import torch.distributed as dist

for slow in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.nn", "numba"):
    importlib.import_module(slow)


def fork_ranks(size, function, *args):
    """Return the process ids, by rank. As after ``mp.spawn``, each has made its own group."""
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    descriptor, meeting = tempfile.mkstemp()  # torch removes it after a clean end alone
    os.close(descriptor)
    atexit.register(Path(meeting).unlink, missing_ok=True)
    gc.freeze()  # or each collection in a child would copy all the pages of the imports
    children = []
    for rank in range(size):
        if child := os.fork():
            children.append(child)
            continue
        try:
            dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
            function(*args)
            dist.barrier()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    gc.unfreeze()
    return children


def wait_for(children):
    """Return the first status that is not 0, having ended the others as a launcher would."""
    left, failure = set(children), 0
    while left:
        child, status = os.wait()
        left.discard(child)
        if status and not failure:
            failure = os.waitstatus_to_exitcode(status)
            for other in left:
                os.kill(other, signal.SIGKILL)
    return failure
