"""Joining the Ray cluster at `RAY_ADDRESS`, or starting one that keeps to this machine."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Ray reads these when it is imported. The second keeps a Ray that is started here on loopback.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
if "RAY_ADDRESS" not in os.environ:
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import ray as ray


@contextmanager
def joining(cpus: int) -> Iterator[dict[str, Any]]:
    """The options of a `ray.init` that is called inside. `cpus` are for a Ray that is started here."""
    local = {"address": "local", "include_dashboard": False, "num_cpus": cpus}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    yield {"logging_level": "warning"} | ({} if "RAY_ADDRESS" in os.environ else local)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would exit without a save
