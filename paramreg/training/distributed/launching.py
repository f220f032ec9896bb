"""Start several ranks on this machine, through torch's own launcher."""

import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator, Sequence

import torch

from paramreg.errors import ConfigError, TrainingError


def launch(nproc: int, argv: Sequence[str], *, module: str = "paramreg") -> int:
    """Run ``python -m module *argv`` on ``nproc`` ranks, and return the job's exit status.

    When one rank fails, the others are terminated. A signal is passed on to all of them.
    """
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    if nproc < 1:
        raise ConfigError(f"The number of ranks must be at least 1, got {nproc}.")
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=nproc,
        run_id="paramreg",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        rdzv_configs={"is_host": True},
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    try:
        with _launcher_environment(nproc):
            elastic_launch(config, sys.executable)("-u", "-m", module, *argv)
    except SignalException as stopped:
        return 128 + stopped.sigval
    except ChildFailedError as failed:
        statuses = {rank: failure.exitcode for rank, failure in failed.failures.items()}
        # The launcher itself sends SIGTERM to the surviving ranks, so that is not the cause.
        for rank, status in statuses.items():
            if status < 0 and (status != -signal.SIGTERM or max(statuses.values()) < 0):
                name = signal.Signals(-status).name
                raise TrainingError(f"Rank {rank} was killed by {name}.") from None
        return max(statuses.values())
    return 0


@contextlib.contextmanager
def _launcher_environment(nproc: int) -> Iterator[None]:
    """Set the ranks' default environment. Afterwards, restore this process's and its handlers."""
    environment = dict(os.environ)
    names = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    handlers = {number: signal.getsignal(number) for number in numbers}
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # The ranks report their own errors, and the launcher's long log would bury them.
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(disabled)
        os.environ.clear()
        os.environ.update(environment)
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
