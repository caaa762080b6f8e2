"""Keeping what an env's code does to the process away from the run, and from whoever started it."""

import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from toolkit.errors import WorkerFailed, notice
from toolkit.parallel.watchdog import beat, watchdog

SECONDS_TO_CLOSE = 10.0
_START_FOLDERS: list[str] = []


@contextmanager
def env_code(name: str, timeout: float) -> Iterator[None]:
    """Inside, a hang or `sys.exit()` is a failure, and what is printed goes to standard error."""
    results, sys.stdout = sys.stdout, sys.stderr
    try:
        with watchdog(name, timeout):
            yield
    except SystemExit as stop:
        raise WorkerFailed(f"{name} called sys.exit({stop.code!r}).") from stop
    finally:
        sys.stdout = results


class PrintsAside:
    """A standard output that sends what one thread prints to standard error."""

    def __init__(self, thread: threading.Thread) -> None:
        self._thread, self.results = thread, sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr if threading.current_thread() is self._thread else self.results, name)


def close_all(closers: Iterable[Callable[[], object]]) -> None:
    """An env that fails to close, or hangs, costs a warning and not the run."""
    for close in closers:
        try:
            with env_code("An env", SECONDS_TO_CLOSE):
                beat()
                close()
        except Exception as error:
            if "has hung" in str(error):
                return notice(
                    f"warning: an env did not close in {SECONDS_TO_CLOSE:g} s."
                )  # nor would the rest
            notice(f"warning: an env did not close: {error!r}.")


@contextmanager
def process_kept(device: torch.device | None = None) -> Iterator[None]:
    """Afterwards the working folder and the global generators are as they were."""
    with generators_kept(device):
        _START_FOLDERS.append(os.getcwd())
        try:
            yield
        finally:
            with suppress(OSError):
                os.chdir(_START_FOLDERS.pop())


@contextmanager
def generators_kept(device: torch.device | None = None) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng(devices=[device] if device and device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def remember_start_folder() -> None:
    """In a worker: the present folder is the one that `return_to_start_folder` goes back to."""
    _START_FOLDERS.append(os.getcwd())


def return_to_start_folder() -> None:
    """Call before an env or a worker is made, so that relative paths mean what they meant at the start."""
    for home in _START_FOLDERS[:1]:
        with suppress(OSError):
            os.chdir(home)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
