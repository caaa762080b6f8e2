"""The server that workers are forked from. It imports no torch, so the command line can start it first."""

import inspect
import multiprocessing
import signal
import sys
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from multiprocessing import forkserver

from toolkit.errors import require_posix

require_posix()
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
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        with _script_hidden():
            start()
            yield
    finally:
        multiprocessing.set_start_method(method, force=True)


def unguarded_script_hidden() -> AbstractContextManager[None]:
    """For an env that starts processes. Under `spawn`, which TorchRL sets, each would rerun the script."""
    with suppress(OSError, TypeError):
        if "__main__" not in inspect.getsource(sys.modules["__main__"]):
            return _script_hidden()
    return nullcontext()


@contextmanager
def _script_hidden() -> Iterator[None]:
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
