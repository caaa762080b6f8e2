"""Ending a wait on an env that has hung in the main thread."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from toolkit.parallel.processes import WorkerFailed


@contextmanager
def watchdog(name: str, timeout: float) -> Iterator[Callable[[], object]]:
    """Yields a function to call at each step. `timeout` seconds without a call raise in the hung code.

    It stands aside in other threads, and if something else already uses the alarm signal.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield lambda: None
        return

    def ring(*_: object) -> None:
        raise WorkerFailed.hung(name, timeout)

    def beat() -> object:
        return signal.setitimer(signal.ITIMER_REAL, min(timeout, 1e8))

    signal.signal(signal.SIGALRM, ring)
    try:
        beat()
        yield beat
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
