"""The server that workers are forked from. It imports no torch, so the command line can start it first."""

import multiprocessing
import signal
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver

CONTEXT = multiprocessing.get_context("forkserver")


def start() -> None:
    """Have the server import torch and TorchRL, once for all workers, while this process goes on."""
    CONTEXT.set_forkserver_preload(["toolkit.parallel.preload"])
    # A closed terminal must leave the children alone until the run has saved. They inherit this mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def launching() -> Iterator[None]:
    """Processes started inside, TorchRL's too, are forked from the server and do not run `__main__`.

    What they need travels by cloudpickle, so scripts need no main guard and notebooks work.
    """
    method, main = multiprocessing.get_start_method(allow_none=True), sys.modules["__main__"]
    multiprocessing.set_start_method("forkserver", force=True)
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        start()
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)
