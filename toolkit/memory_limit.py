"""How much memory this process may have."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil

from toolkit.errors import InputError


def usable_memory() -> int:
    """In bytes: the least of the machine's, a container's limit, and what `ulimit -v` leaves."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):  # the file says "max" where there is no limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(max(0, addresses - psutil.Process().memory_info().vms))
    return min(limits)


def require_memory(needed: int, what: str, fix: str) -> None:
    """Refuse at the start what would get the process killed later."""
    if needed > (total := usable_memory()):
        raise InputError(
            f"{what} would need about {needed / 2**30:,.1f} GiB, and this machine has "
            f"{total / 2**30:,.1f} GiB. {fix}."
        )
