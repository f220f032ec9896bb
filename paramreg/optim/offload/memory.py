"""Which parameters use host memory, and the check that the host has enough of it."""

import contextlib
import math
import os
from pathlib import Path

from paramreg.errors import ConfigError
from paramreg.registry import ParamInfo
from paramreg.registry.tensors import can_offload
from paramreg.rules.base import wants_offload

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def is_offloaded(info: ParamInfo) -> bool:
    """Whether the parameter's rule asks for offloading, and the parameter is on an accelerator."""
    return wants_offload(info.optimizer) and can_offload(info.param)


def host_memory() -> float:
    """Return the bytes of memory that this machine, or its container, has."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_host_memory(needed: float, contents: str) -> None:
    """Raise if this rank's share of the host's memory cannot hold this many bytes."""
    if needed and needed > (share := host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        raise ConfigError(
            f"The offloaded {contents} take {format_bytes(needed)} of host memory, and this "
            f"process has {format_bytes(share)}. Use state_bits=8 and master='extra8', or "
            "offload fewer parameters."
        )


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
